"""The last decision: keep the repaired mask, or restore the base's."""

import torch
from torch import Tensor

from fapr_fast import ops
from fapr_fast.repair.calibration import Calibrated

FAMILIES = ("never", "logistic", "tree", "forest", "boosting")
DESCRIPTORS = 10
TREES = 32
DEPTH = 3


class Rollback(Calibrated):
    """Scores the ten descriptors with a linear term plus a sum of complete binary trees.

    Every family of classifier fits that one form, so the buffers never change shape and any state
    dict loads into a new model. Node `i` of a tree has the children `2i + 1` and `2i + 2`.
    """

    weight: Tensor
    bias: Tensor
    feature: Tensor
    split: Tensor
    leaf: Tensor
    threshold: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.family = "never"
        self.register_buffer("weight", torch.zeros(DESCRIPTORS))
        self.register_buffer("bias", torch.zeros(()))
        self.register_buffer("feature", torch.zeros(TREES, 2**DEPTH - 1, dtype=torch.int64))
        self.register_buffer("split", torch.zeros(TREES, 2**DEPTH - 1))
        self.register_buffer("leaf", torch.zeros(TREES, 2**DEPTH))
        self.register_buffer("threshold", torch.zeros(()))

    def forward(self, before: Tensor, after: Tensor) -> Tensor | None:
        """(N,) bool, True where `before` is to be restored; None if that never happens."""
        if self.family == "never":
            return None
        return self.score(ops.descriptors(before.detach(), after.detach())) > self.threshold

    def score(self, descriptors: Tensor) -> Tensor:
        """(N, 10) -> (N,). The higher, the likelier that the repair did harm."""
        goes_right = (descriptors[:, self.feature] > self.split).long()
        node = torch.zeros_like(goes_right[..., :1])
        for _ in range(DEPTH):
            node = 2 * node + 1 + goes_right.gather(2, node)
        leaves = self.leaf.expand(descriptors.shape[0], -1, -1).gather(2, node - (2**DEPTH - 1))
        return (descriptors * self.weight).sum(1) + self.bias + leaves.float().sum((1, 2))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(FAMILIES.index(self.family))

    def set_extra_state(self, state: Tensor) -> None:
        if not 0 <= int(state) < len(FAMILIES):
            raise ValueError(f"unknown rollback family {int(state)}")
        self.family = FAMILIES[int(state)]

    def extra_repr(self) -> str:
        return self.family
