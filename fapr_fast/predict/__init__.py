"""Masks for any number of scans, with a table and a page that say which to distrust."""

from fapr_fast.predict.job import in_split, predict
from fapr_fast.predict.summary import Summary

__all__ = ["Summary", "in_split", "predict"]
