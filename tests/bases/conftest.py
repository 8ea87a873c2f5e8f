import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Tiny(nn.Module):
    """An encoder with in-place ReLUs and a linear decoder. `finish` shapes its output."""

    def __init__(self, levels=3, classes=1, channels=3, finish=None):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8 if level else channels, 8, 3, 2, 1) for level in range(levels))
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(levels))
        self.dropout = nn.Dropout()
        self.heads = nn.ModuleList(nn.Conv2d(8, classes, 1) for _ in range(levels))
        self.finish = finish or (lambda logits, sides: logits)

    def forward(self, images):
        x, skips = images, []
        for conv, norm in zip(self.convs, self.norms, strict=True):
            skips.append(x := norm(conv(x)).relu_())
        sides = [head(self.dropout(skip)) for head, skip in zip(self.heads, skips, strict=True)]
        return self.finish(sum(F.interpolate(side, images.shape[2:], mode="bilinear") for side in sides), sides)


@pytest.fixture
def tiny():
    return Tiny


@pytest.fixture
def with_statistics():
    """Gives a network's BatchNorm layers values that are not the identity."""

    def randomise(network):
        for norm in network.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.running_mean.normal_(0, 0.2)
                norm.running_var.uniform_(0.5, 2)
                if norm.affine:
                    with torch.no_grad():
                        norm.weight.uniform_(0.5, 1.5)
                        norm.bias.normal_(0, 0.2)
        return network

    return randomise
