"""Drawing splits, and refusing ones that leak."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import scipy

from fapr_fast.data import duplicates
from fapr_fast.data.case import Case, Split, listing
from fapr_fast.data.frames import FILE_FAULTS
from fapr_fast.data.images import load_image
from fapr_fast.data.masks import load_truth
from fapr_fast.data.parallel import map_ahead
from fapr_fast.metrics import MIN_GROUPS

SHARES: dict[Split, float] = {"train": 0.7, "val": 0.1, "test": 0.2}
VALIDATION_GROUPS = 40
LEAST_TRAINING_GROUPS = 5

log = logging.getLogger(__name__)


def unlabelled_test(cases: Sequence[Case]) -> set[str]:
    """The names of the test cases, if they ship without masks, as nnU-Net's `imagesTs` do."""
    test = [case for case in cases if case.split == "test"]
    withheld = not any(case.masks or case.mends.unmasked_is_normal for case in test)
    return {case.name for case in test} if withheld and len(test) < len(cases) else set()


def _thumbnails(cases: Sequence[Case], with_masks: bool) -> list[np.ndarray]:
    """Reads every case, so that one error can name all the faulty ones."""
    unlabelled = unlabelled_test(cases)

    def read(case: Case) -> np.ndarray | Exception:
        try:
            if with_masks and case.name not in unlabelled:
                load_truth(case)
            return duplicates.thumbnail(load_image(case))
        except FILE_FAULTS as fault:
            return fault

    results = list(map_ahead(read, cases))
    if faults := [result for result in results if isinstance(result, Exception)]:
        reasons = listing(dict.fromkeys(map(str, faults)), "; ", limit=3)
        raise ValueError(f"{len(faults)} of {len(cases)} cases cannot be used (`fapr check` lists all): {reasons}")
    return [result for result in results if isinstance(result, np.ndarray)]


def assign_splits(cases: Iterable[Case], seed: int = 0, validation_groups: int = VALIDATION_GROUPS) -> list[Case]:
    """Give a split to each case without one. Groups and near-duplicates stay together; given splits stay.

    The shares are 70:10:20, but the validation of a small set grows towards `validation_groups`, at training's cost.
    """
    cases = list(cases)
    if all(case.split for case in cases):
        return cases
    ordered = sorted(cases, key=lambda case: case.name)  # so that the order of the rows does not matter
    thumbnails = dict(zip(cases, _thumbnails(cases, with_masks=False), strict=True))  # a loop is read in its order
    twins = duplicates.near_duplicates([thumbnails[case] for case in ordered])
    joined = scipy.cluster.hierarchy.DisjointSet(case.group for case in ordered)
    for members in sharing(ordered, twins.tolist()).values():
        for case in members:
            joined.merge(members[0].group, case.group)

    split_of: dict[Hashable, Split] = {}
    free = []
    for key, members in sharing(ordered, [joined[case.group] for case in ordered]).items():
        if given := [case.split for case in members if case.split]:
            split_of[key] = given[0]
        else:
            free.append((key, len(members)))
    random.Random(seed).shuffle(free)
    given_splits = {case.split for case in cases}
    split_of |= _deal(free, given_splits)
    if "val" not in given_splits:
        spare = [key for key, _ in free if split_of[key] == "train"]
        shortfall = _validation_shortfall(Counter(split_of.values()), len(spare), validation_groups)
        split_of |= dict.fromkeys(spare[:shortfall], "val")
    # A group that has a split already outranks a resemblance.
    of_group = {case.group: case.split for case in cases if case.split}
    return [
        replace(case, split=case.split or of_group.get(case.group) or split_of[joined[case.group]]) for case in cases
    ]


def _deal(units: list[tuple[Hashable, int]], given: set[Split | None]) -> dict[Hashable, Split]:
    """Hand each unit, largest first, to the split that is furthest below its share."""
    # A test or validation set that came with the data is a benchmark: nothing is added to it.
    counts = {split: 0 for split in SHARES if split == "train" or split not in given}
    dealt = {}
    for key, size in sorted(units, key=lambda unit: -unit[1]):
        dealt[key] = split = min(counts, key=lambda split: counts[split] / SHARES[split])
        counts[split] += size
    return dealt


def _validation_shortfall(groups: Counter[Split], spare: int, aim: int) -> int:
    """How many of the `spare` training groups to move: none, if validation would still be too small for a verdict."""
    wanted = min(aim, max(MIN_GROUPS, groups.total() // 3))
    moved = max(0, min(wanted - groups["val"], spare, groups["train"] - LEAST_TRAINING_GROUPS))
    return moved if groups["val"] + moved >= MIN_GROUPS else 0


def seen_by_base(recorded: Mapping[str, Split], cases: Iterable[Case]) -> dict[str, Split] | None:
    """The cases that shaped a base, from its record of splits. None where that is not known.

    A record that names none of `cases` counts as none, since these may be the same scans under other names.
    """
    if not any(case.name in recorded for case in cases):
        return None
    return {name: split for name, split in recorded.items() if split != "test"}


def sharing(cases: Iterable[Case], keys: Iterable[Hashable]) -> dict[Hashable, list[Case]]:
    members = defaultdict(list)
    for case, key in zip(cases, keys, strict=True):
        members[key].append(case)
    return members


def _across_splits(cases: Sequence[Case], keys: Iterable[Hashable]) -> dict[Hashable, str]:
    crossing = {}
    for key, members in sharing(cases, keys).items():
        first_in: dict[Split | None, Case] = {}
        for case in members:
            first_in.setdefault(case.split, case)
        first_in.pop(None, None)
        if len(first_in) > 1:
            crossing[key] = " and ".join(f"{case.name} ({split})" for split, case in first_in.items())
    return crossing


def group_leaks(cases: Sequence[Case]) -> list[str]:
    crossing = _across_splits(cases, (case.group for case in cases))
    return [f"group {group} holds {members}" for group, members in crossing.items()]


def twin_leaks(cases: Sequence[Case], twins: np.ndarray) -> list[str]:
    return list(_across_splits(cases, twins.tolist()).values())


def copy_leaks(cases: Sequence[Case], thumbnails: Sequence[np.ndarray]) -> list[str]:
    return [f"{pair} are copies of one image" for pair in twin_leaks(cases, duplicates.copies(thumbnails))]


def require_trainable(cases: Iterable[Case]) -> None:
    """Refuse cases that cannot be read or lack a mask, and groups or copies that lie in two splits."""
    cases = list(cases)
    if not cases:
        raise ValueError("there are no cases")
    _refuse(group_leaks(cases))
    thumbnails = _thumbnails(cases, with_masks=True)
    _refuse(copy_leaks(cases, thumbnails))
    # A resemblance can be chance, so it does not overrule the splits that were given.
    if alike := twin_leaks(cases, duplicates.near_duplicates(thumbnails)):
        log.warning("Scans in different splits look alike, which flatters the scores: %s", listing(alike, "; "))


def _refuse(leaks: list[str]) -> None:
    if leaks:
        raise ValueError(f"the splits leak: {listing(leaks, '; ')}. Put each in one split")
