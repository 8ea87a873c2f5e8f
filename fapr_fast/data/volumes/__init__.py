"""NIfTI and NRRD files: one picture or a stack of frames, with a place in space."""

from fapr_fast.data.volumes.reading import SUFFIXES, header, layout, pixels, spacings, stored_values

__all__ = ["SUFFIXES", "header", "layout", "pixels", "spacings", "stored_values"]
