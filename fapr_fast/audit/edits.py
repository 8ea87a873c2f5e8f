"""Does a feature cause failures? Edit it out, and compare with the same edit made somewhere else."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import scipy
import torch
from torch import Tensor

from fapr_fast.audit.evidence import Evidence
from fapr_fast.data import Case, load_image, load_truth
from fapr_fast.metrics import HARD_DICE, MIN_GROUPS, Interval, dice, paired_interval


class EditEffect(NamedTuple):
    """Means of Dice(scan) - Dice(edited scan): below 0, the edit helps."""

    cases: int
    edit: Interval
    sham: Interval
    beyond_sham: Interval
    evidence: Evidence


def fill_from_around(image: Tensor, region: Tensor) -> Tensor:
    """Give each pixel of the (1, H, W) region the value of the nearest pixel outside it."""
    rows, columns = scipy.ndimage.distance_transform_edt(region[0], return_distances=False, return_indices=True)
    return image[:, torch.from_numpy(rows), torch.from_numpy(columns)]


@torch.no_grad()
def controlled_edit(
    segment: Callable[[Tensor], Tensor],
    cases: Iterable[Case],
    region_of: Callable[[Case], Tensor | None],
    edit: Callable[[Tensor, Tensor], Tensor] = fill_from_around,
    shams: int = 4,
    seed: int = 0,
) -> dict[str, EditEffect]:
    """The effect of `edit(image, region)` on "all" cases, and on the "correct" ones and the "errors" apart.

    `segment` maps (N, C, H, W) images to masks. `region_of` gives a case's (1, H, W) region, or None to leave it out.
    """
    if shams < 1:
        raise ValueError(f"an edit needs at least one sham, not {shams}")
    generator, rows, groups = np.random.default_rng(seed), [], []
    for case in cases:
        marked = region_of(case)
        if marked is None or not (region := marked >= 0.5).any():
            continue
        image, truth = load_image(case), load_truth(case)
        try:
            regions = [region, *sham_regions(region, truth, shams, generator)]
        except ValueError as error:
            raise ValueError(f"{case.name}: {error}") from None
        images = torch.stack([image, *(edit(image.clone(), place) for place in regions)])
        scores = dice(segment(images).cpu(), truth.expand(len(images), -1, -1)).double()
        rows.append((scores[0].item(), (scores[0] - scores[1]).item(), (scores[0] - scores[2:]).mean().item()))
        groups.append(case.group)
    if not rows:
        raise ValueError("no case has a region to edit")
    original, real, sham = np.array(rows).T

    def effect(inside: np.ndarray) -> EditEffect:
        own = np.array(groups)[inside]
        *both, beyond = (paired_interval(values[inside], own, seed) for values in (real, sham, real - sham))
        shown = len(set(own)) >= MIN_GROUPS and not beyond.low <= 0 <= beyond.high
        evidence = Evidence.INTERVENTION if shown else Evidence.OBSERVATION
        return EditEffect(len(own), both[0], both[1], beyond, evidence)

    parts = {"all": np.full(len(rows), True), "correct": original >= HARD_DICE, "errors": original < HARD_DICE}
    return {name: effect(inside) for name, inside in parts.items() if inside.any()}


def sham_regions(region: Tensor, truth: Tensor, count: int, generator: np.random.Generator) -> list[Tensor]:
    """Copies of `region` moved clear of it, that cover as nearly as possible as much of the lesion."""
    if region.shape != truth.shape:
        raise ValueError(f"the region is {tuple(region.shape)}, and the scan's mask {tuple(truth.shape)}")
    box = scipy.ndimage.find_objects(region[0].byte().numpy())[0]
    patch = region[0][box].double().numpy()
    on_region, on_lesion = (
        scipy.signal.correlate(mask[0].double().numpy(), patch, "valid").round() for mask in (region, truth)
    )
    if on_region.all():
        raise ValueError("the region is too large to place a sham beside it")
    mismatch = np.where(on_region, np.inf, abs(on_lesion - on_lesion[box[0].start, box[1].start]))
    corners = generator.choice(np.argwhere(mismatch <= mismatch.min() + 0.05 * patch.sum()), count)
    return [region.roll((row - box[0].start, column - box[1].start), (1, 2)) for row, column in corners.tolist()]
