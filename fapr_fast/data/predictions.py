"""Pairing another tool's masks or probabilities with cases."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fapr_fast.data.arrays import is_array
from fapr_fast.data.case import SPLIT_SPELLINGS, Case, listing
from fapr_fast.data.files import alike, fixed_folder, is_pattern, matching, pattern_of, patterns_in, visible_files
from fapr_fast.data.images import is_image
from fapr_fast.data.names import (
    PREDICTION_WORDS,
    Name,
    Words,
    owners,
    phrase_words,
    scan_names,
    stem_of,
    stem_words,
    suffix_of,
)
from fapr_fast.data.plausible import plausible_predictions
from fapr_fast.data.sampling import Look, looks

# Subfolders of `fapr predict`'s output that hold no masks.
PROBABILITY_FOLDER, OVERLAY_FOLDER, INCOMPLETE_FOLDER = "probabilities", "overlays", "incomplete"


def is_output(folder: Path) -> bool:
    """Whether `fapr predict` wrote this folder."""
    with suppress(OSError), (folder / "summary.csv").open("rb") as table:
        return table.readline(64).startswith(b"case,confidence,change,")
    return False


def with_predictions(cases: Iterable[Case], folder: str | Path, split: str | None = None) -> list[Case]:
    """Pair each case with the file in `folder` that bears its name or its image's, or with None.

    `folder` may be a pattern, with `{id}` for the image's stem or `{case}` for the case's name. Where cases of several
    splits share a stem, `split` says whose the files are.
    """
    given = Path(folder).absolute()
    folder = fixed_folder(given) if is_pattern(given) else given
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder of predictions at {folder}")
    files = (
        matching(folder, str(given)) if is_pattern(given) else {path: stem_of(path) for path in visible_files(folder)}
    )
    files = {
        path: name
        for path, name in files.items()
        if (is_array(path) or is_image(path))
        and path.relative_to(folder).parts[0] not in (PROBABILITY_FOLDER, OVERLAY_FOLDER, INCOMPLETE_FOLDER)
    }
    real_folder = functools.cache(Path.resolve)

    def real(path: Path) -> Path:
        return real_folder(path.parent) / path.name

    cases = [replace(case, prediction=None, predicted_mask=None) for case in cases]
    scans, references = {real(case.image) for case in cases}, {real(mask) for case in cases for mask in case.masks}
    inside = set(map(real, files))
    others = {path: name for path, name in files.items() if real(path) not in scans and real(path) not in references}
    by = "{case}" if "{case}" in given.name or is_output(folder) else "{id}" if "{id}" in given.name else ""
    paired = paired_with(cases, folder, others, by, split)
    # Reference masks bear their cases' names too, and are paired only from a folder that holds nothing else.
    if not any(case.prediction for case in paired) and inside.isdisjoint(scans):
        words = [{word for path in paths for word in stem_words(stem_of(path))} for paths in (others, references)]
        if not PREDICTION_WORDS & words[0] - words[1]:
            paired = paired_with(cases, folder, files, by, split)
    unused = list(others) or [path for path in files if real(path) not in scans]
    if cases[1:] and unused and not any(case.prediction for case in paired):
        raise ValueError(
            f"no case has a prediction in {folder}, which holds {patterns_in(list(files), folder)}. Name each after "
            f"its scan, such as {cases[0].image.name}, or give '{folder / pattern_of(alike(unused)[0], folder)}' "
            "with the part that they share as {id}"
        )
    return with_peers(paired)


def with_peers(cases: list[Case]) -> list[Case]:
    """Tell each case the other cases' predictions in its prediction's folder, and check what they show together."""
    in_folder = defaultdict(list)
    for case in cases:
        if case.prediction:
            in_folder[case.prediction.parent].append(case.prediction)
    peers = {folder: frozenset(paths) for folder, paths in in_folder.items()}
    return plausible_predictions(
        [replace(case, peers=peers[case.prediction.parent]) if case.prediction else case for case in cases]
    )


def paired_with(
    cases: Sequence[Case], folder: Path, files: Mapping[Path, str], by: str = "", split: str | None = None
) -> list[Case]:
    """`files` come with the names to pair them by: `by` the cases' names, their images' stems, or either."""
    words = functools.cache(lambda parent, base: phrase_words(os.path.relpath(parent, base)))
    shared = os.path.commonpath({case.image.parent.absolute() for case in cases} or {folder})
    names: list[tuple[Name, Path | int]] = []  # a scan's file, with all its frames, or one case
    rows: dict[Path | int, list[int]] = defaultdict(list)
    for row, case in enumerate(cases):
        place = (*words(case.image.parent, shared), case.split or "")
        if by != "{id}" and case.name:
            rows[row].append(row)
            names.append((Name(case.file_stem, place), row))
        if case.image not in rows:
            loop = case.loop if by != "{id}" else ""
            stems = {loop, "" if by == "{case}" else stem_of(case.image)} - {""}
            names += [(name, case.image) for stem in stems for name in scan_names(stem, place)]
        rows[case.image].append(row)

    claims: dict[Path, tuple[Words, list[list[int]]]] = {}
    file_names = [Name(name, words(path.parent, folder)) for path, name in files.items()]
    for path, found in zip(files, owners(file_names, names), strict=True):
        if nearest := [match for match in found if match.distance == found[0].distance]:
            # A case's name outranks the stem that it shares with others, unless that is another scan's alone.
            named = {match.owner for match in nearest if isinstance(match.owner, int)}
            rivals = [rows[match.owner] for match in nearest if not named.intersection(rows[match.owner])]
            claims[path] = nearest[0].added, [[row] for row in named] + rivals

    def in_split(own: list[int]) -> bool:
        case = cases[own[0]]
        return (case.split or ("train" if case.development else None)) == SPLIT_SPELLINGS.get(str(split).lower(), "")

    all_in_split = all(any(map(in_split, rivals)) for _, rivals in claims.values())
    of_case: dict[int, list[Path]] = defaultdict(list)
    for path in _one_kind({path: added for path, (added, _) in claims.items()}, folder):
        rivals = list({tuple(own): own for own in claims[path][1] if in_split(own) or not all_in_split}.values())
        if len(rivals) > 1:
            who = listing(f"{cases[own[0]].name or 'the scan'} ({cases[own[0]].image})" for own in rivals)
            raise ValueError(
                f"{path} is ambiguous: it could be the prediction of {who}. Add --split if the predictions are of one "
                f"split, or give them as '{folder}/{{id}}{suffix_of(path)}' if they are named after the images, or as "
                f"'{folder}/{{case}}{suffix_of(path)}' if after the cases"
            )
        for row in rivals[0]:
            of_case[row].append(path)
    return [_with_best(case, of_case[row]) if row in of_case else case for row, case in enumerate(cases)]


def _one_kind(added: Mapping[Path, Words], folder: Path) -> list[Path]:
    """The predictions, without the overlays or reference masks that a tool saved beside them."""
    kinds: dict[Words, list[Path]] = defaultdict(list)
    for path, words in added.items():
        kinds[() if PREDICTION_WORDS.issuperset(words) else words].append(path)
    if len(kinds) > 1:
        look = looks([path for path in added if not is_array(path)])
        flat = {kind: paths for kind, paths in kinds.items() if any(look.get(p) is not Look.PICTURE for p in paths)}
        kinds = flat if flat and not any(added[path] for path in kinds.get((), ())) else kinds
    if len(kinds) > 1 and () not in kinds:
        choices = " or ".join(f"'{folder / pattern_of(paths, folder)}'" for paths in list(kinds.values())[:5])
        raise ValueError(f"{folder} holds several kinds of predictions: in its place, give {choices}")
    return kinds.get(()) or next(iter(kinds.values()), [])


def _with_best(case: Case, paths: list[Path]) -> Case:
    """nnU-Net saves both a mask and probabilities, which say more."""
    arrays, pictures = ([path for path in paths if is_array(path) == wanted] for wanted in (True, False))
    if len(arrays or pictures) > 1 or len({path.parent for path in paths}) > 1:
        raise ValueError(f"several predictions bear one case's name: {listing(paths)}. Choose by a pattern with {{id}}")
    beside = pictures[0] if arrays and len(pictures) == 1 else None
    return replace(case, prediction=(arrays or pictures)[0], predicted_mask=beside)
