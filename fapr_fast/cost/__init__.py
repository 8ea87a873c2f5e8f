"""What a model costs: parameters, arithmetic, latency and peak memory."""

from fapr_fast.cost.comparison import compare
from fapr_fast.cost.flops import count_executed, count_macs
from fapr_fast.cost.footprint import measure_footprint
from fapr_fast.cost.measurement import Cost, measure
from fapr_fast.cost.report import Report

__all__ = ["Cost", "Report", "compare", "count_executed", "count_macs", "measure", "measure_footprint"]
