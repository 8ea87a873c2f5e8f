"""A weak base that needs no training. The tests' subprocesses name it as `toy.py:base`."""

import torch
import torch.nn.functional as F
from torch import nn

import fapr_fast as fapr

SIZE = 32
TINY = {"architecture": {"widths": [16, 8, 8], "groups": 2, "head_width": 16, "router_width": 8}}
TINY_READER = {"side": 56, "depth": 1, "width": 64}
FROM_SCRATCH = {"pretrained": "", "epoch_scans": 0, "precision": "fp32"}


class Darkness(nn.Module):
    """Draws whatever is darker than the scan as a whole."""

    def __init__(self, margin):
        super().__init__()
        self.margin = nn.Parameter(torch.tensor(margin))
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Tanh()) for inputs in (1, 8, 8)
        )

    def forward(self, images):
        x = contrast = 8 * (images.mean((2, 3), keepdim=True) - images)
        for level in self.down:
            x = level(x)
        return 6 * (F.avg_pool2d(contrast, 3, 1, 1) - self.margin)


def base(margin=0.5, size=SIZE):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return fapr.attach(Darkness(margin), size=size, taps=["down.0", "down.1", "down.2"])


def model(**options):
    torch.manual_seed(0)
    return fapr.FAPR(base(**options), **TINY)


def reader_model(**options):
    torch.manual_seed(0)
    return fapr.FAPR(base(**options), reader=TINY_READER)
