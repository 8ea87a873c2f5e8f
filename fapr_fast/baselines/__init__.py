"""The methods that FAPR is compared with, behind the same interface."""

from fapr_fast.baselines.causal_bridge_net import CausalBridgeNet
from fapr_fast.baselines.post_processing import FlipAverage, LargestComponent, Threshold
from fapr_fast.baselines.seg_refiner import SegRefiner
from fapr_fast.repair.method import Method

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (CausalBridgeNet, SegRefiner, Threshold, LargestComponent, FlipAverage)
}

__all__ = ["METHODS", "CausalBridgeNet", "FlipAverage", "LargestComponent", "SegRefiner", "Threshold"]
