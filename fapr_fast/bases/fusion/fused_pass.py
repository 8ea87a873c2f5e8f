"""The fast way through a frozen network on a CPU: record it once, fuse it, check it, and then replay it."""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, fx

from fapr_fast.bases.fusion.arena import gather_steps
from fapr_fast.bases.fusion.hand_over import Work, handed_over
from fapr_fast.bases.fusion.recording import Forward, Recording, runnable
from fapr_fast.bases.fusion.rewrite import fuse
from fapr_fast.bases.runtimes import same_results
from fapr_fast.ops.backends import reference, warn_once
from fapr_fast.ops.frozen.parts import in_parts
from fapr_fast.ops.frozen.resample import channels_last
from fapr_fast.ops.precision import low_precision


def fused_pass(plain: Forward, shape: Sequence[int]) -> Forward:
    """A faster `plain` for images of one shape.

    The rewrite is first made with the kernels' plain definitions, where no coarse rounding can hide a fault, and tried
    on an image that its recording did not see.
    """
    noise = torch.randn(2, 1, *shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    with reference():
        trial, kept = (Recording(plain, image.clone()) for image in noise)
        if trial.reads_values or not _agrees(trial.graph, noise[1], kept.results):
            warn_once("the base runs its slower plain layers, because a fused replay of them could give other results")
            return plain
    if not (work := Work.of(trial.graph)).suits_openvino():
        fuse(kept.graph)
    elif forward := handed_over(kept.graph, work, noise[1], kept.results):
        return partial(_one_by_one, forward)
    else:
        with low_precision(False):  # a run's trial may have measured OpenVINO, and not our integers
            fuse(kept.graph)
    gather_steps(kept.graph)
    return partial(_one_by_one, runnable(kept.graph))


@torch.autocast("cpu", enabled=False)
def _one_by_one(forward: Forward, inputs: Tensor) -> Sequence[Tensor]:
    """A network may bake the batch size into a reshape, and one image's maps stay in cache."""
    return in_parts(lambda image: forward(channels_last(image)), inputs, 1)


def _agrees(graph: fx.Graph, image: Tensor, expected: Sequence[Tensor]) -> bool:
    try:
        fuse(graph)
        return same_results(_one_by_one(runnable(copy.deepcopy(graph)), image), expected)
    except (RuntimeError, ValueError, TypeError):
        return False
