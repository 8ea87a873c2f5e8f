"""The splits of a training run: those that came with the cases, those of the base's record, and drawn ones."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fapr_fast.data import Case, assign_splits
from fapr_fast.data.case import SPLITS, Split, listing
from fapr_fast.data.splits import VALIDATION_GROUPS


def with_splits(
    cases: Iterable[Case], seed: int, recorded: Mapping[str, Split], validation_groups: int = VALIDATION_GROUPS
) -> list[Case]:
    """Give each case without a split its group's, or else the one `recorded` for the base, or else a drawn one."""
    cases = list(cases)
    given = {case.group for case in cases if case.split}
    adopted: dict[str, Split] = {}
    for case in cases:
        if case.group not in given and (split := recorded.get(case.name)):
            # A group is held out only if the base held out all of it.
            adopted[case.group] = min(split, adopted.get(case.group, split), key=SPLITS.index)
    cases = [replace(case, split=adopted.get(case.group, case.split)) for case in cases]
    return assign_splits(cases, seed, validation_groups)


def require_unseen_by_base(cases: Iterable[Case], recorded: Mapping[str, Split]) -> None:
    """Refuse to judge a repair on scans that shaped its base. Training it on scans that the base held out is fine."""
    seen = [
        f"{case.name} is {case.split} here and was {recorded[case.name]} there"
        for case in cases
        if case.split and SPLITS.index(recorded.get(case.name, case.split)) < SPLITS.index(case.split)
    ]
    if seen:
        raise ValueError(
            f"the splits contradict the base's training.json: {listing(seen, '; ', limit=3)}. Leave the splits empty "
            "to take the base's, or, if these are other scans, give them other names in a CSV's `case` column"
        )


def describe_draw(given: Sequence[Case], settled: Sequence[Case], recorded: Mapping[str, Split]) -> str:
    """Where the cases that came without a split went; empty if there were none."""
    new = [case for original, case in zip(given, settled, strict=True) if not original.split]
    sources = {
        "Splits from the base's training.json": [case for case in new if case.name in recorded],
        "Drawn splits": [case for case in new if case.name not in recorded],
    }
    return "\n".join(f"{source}: {_sizes(cases)}" for source, cases in sources.items() if cases)


def _sizes(cases: Sequence[Case]) -> str:
    counts, groups = Counter(case.split for case in cases), len({case.group for case in cases if case.split == "val"})
    return f"{counts['train']} train, {counts['val']} validation (groups: {groups}), {counts['test']} test"
