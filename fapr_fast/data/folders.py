"""Data sets as they ship: which files in a folder are scans, and which masks belong to each."""

import functools
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fapr_fast.data.arrays import is_array
from fapr_fast.data.case import Case, listing, printable
from fapr_fast.data.files import alike, is_pattern, matching, pattern_of, patterns_in, visible_files
from fapr_fast.data.images import is_image
from fapr_fast.data.names import (
    IMAGE_WORDS,
    MASK_WORDS,
    PREDICTION_WORDS,
    ROLE_WORDS,
    VIEW_WORDS,
    Name,
    Words,
    owners,
    phrase_words,
    scan_names,
    split_in,
    stem_of,
    stem_words,
)
from fapr_fast.data.predictions import is_output, paired_with
from fapr_fast.data.sampling import Look, looks, one_truth

log = logging.getLogger(__name__)

_UP_TO_PATIENT = re.compile(r".*?(?<![a-z])(patient|subject|sub)[ _-]?\d+", re.IGNORECASE)


class Layout(NamedTuple):
    cases: list[Case]  # not yet named
    ids: dict[Path, str]  # what a pattern's `{id}` matched, or else the stem


def read_folder(
    root: Path, skip: Iterable[str | Path | None] = (), images: Sequence[str] = (), masks: Sequence[str] = ()
) -> Layout:
    """`skip` are folders or patterns of predictions, which are no scans or reference masks whatever they are called."""
    chosen_scans, chosen_masks = _chosen(root, images, "--images"), _chosen(root, masks, "--masks")
    files = [path for path in _files(root, skip, chosen_scans) if path not in chosen_masks]
    folder = _Folder(root, {path: stem_of(path) for path in files} | chosen_scans | chosen_masks)
    look = looks([path for path in files if not is_array(path)])
    second = set() if images else _views(folder, [path for path in look if look[path] is Look.PICTURE])
    look = {path: kind for path, kind in look.items() if path not in second}
    scans, others = _scans_and_masks(folder, look, chosen_scans)
    others = list(chosen_masks) or others
    pairs = folder.pair(others, scans)
    unpaired = [path for path in others if path not in pairs]
    tied = {path: found for path, found in pairs.items() if len(found.scans) > 1}
    # Spare masks beside a few chosen scans are harmless. These may be the scans' own, under names that do not show it.
    missed = len(unpaired) >= max(2, len(pairs)) and (len(scans) > len(pairs) or len(scans) == len(unpaired))
    if tied or (missed and (masks or not images)):
        raise ValueError(folder.refusal(scans, others, tied))
    if unpaired:
        log.warning("Left out, as masks that match no image: %s", listing(unpaired, limit=3))

    masks_of = _masks_of_scans(root, pairs, united=bool(masks))
    second |= {path for found in pairs.values() for path in found.second_pictures} - masks_of.keys()
    if second:
        log.warning("Left out, as second pictures of a scan: %s", patterns_in(sorted(second), root))
    in_several = len({path.parent for path in folder.ids}) > 1
    cases = [folder.case(scan, masks_of.get(scan, ()), in_several) for scan in scans if scan not in second]
    if not any(case.split == "val" for case in cases):  # validation cases have to come out of a train folder
        cases = [replace(case, split=None) if case.split == "train" else case for case in cases]
    taken = second.union(scans)
    if predicted := {path: stem_of(path) for path in files if path not in taken and folder.role(path) == "prediction"}:
        cases = paired_with(cases, root, predicted)
    return Layout(cases, folder.ids)


def _views(folder: "_Folder", pictures: list[Path]) -> set[Path]:
    """Overlays and the like, which show a scan that is there too."""
    views = {
        path for path in pictures if VIEW_WORDS.intersection(folder.words(path.parent) + stem_words(stem_of(path)))
    }
    return set(folder.pair(sorted(views), [path for path in pictures if path not in views]))


def _scans_and_masks(
    folder: "_Folder", look: Mapping[Path, Look], chosen: Collection[Path]
) -> tuple[list[Path], list[Path]]:
    """Contents decide first, and names where contents cannot. Scans are taken from `chosen`, if there are any."""
    named = {path: folder.role(path) for path in look}
    allowed = [path for path in look if path in chosen or not chosen]
    scans = {path for path in allowed if look[path] is Look.PICTURE and named[path] in ("", "image")}
    masks = [
        path
        for path in look
        if named[path] == "mask" or (look[path] is not Look.PICTURE and named[path] != "prediction")
    ]

    def may_be_scan(path: Path) -> bool:
        if named[path] in ("mask", "prediction"):
            return look[path] is Look.PICTURE and (named[path] == "mask" or not scans)
        return path not in scans and (look[path] is Look.DOUBTFUL or not scans)

    # A dark frame or a drawing looks like a mask, but belongs to no scan.
    if doubtful := list(filter(may_be_scan, allowed)):
        in_masks = _role(phrase_words(folder.root.name)) == "mask"
        if in_masks and not scans and not chosen and all(look[path] is Look.MASK for path in doubtful):
            raise ValueError(f"{folder.root} holds only masks. If they are the scans, add --images '*'")
        scans |= set(doubtful) - folder.pair(doubtful, sorted(scans)).keys()
    return [path for path in look if path in scans], [path for path in masks if path not in scans]


def _masks_of_scans(root: Path, pairs: Mapping[Path, "_Pair"], united: bool) -> dict[Path, tuple[Path, ...]]:
    kinds: dict[Path, dict[Words, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path, found in pairs.items():
        kinds[found.scans[0]][() if united else found.kind].append(path)
    if rivals := one_truth(list(kinds.values())):
        choices = " or ".join(f"--masks '{pattern_of(paths, root)}'" for paths in rivals)
        raise ValueError(
            f"scans in {root} have masks of several kinds. Say which are part of the reference: add {choices}, "
            "or several to unite them"
        )
    return {scan: tuple(sorted(path for paths in own.values() for path in paths)) for scan, own in kinds.items()}


def _chosen(root: Path, patterns: Sequence[str], option: str) -> dict[Path, str]:
    chosen: dict[Path, str] = {}
    for pattern in patterns:
        if not (found := {path: name for path, name in matching(root, pattern).items() if is_image(path)}):
            present = [path for path in visible_files(root) if is_image(path)]
            raise ValueError(
                f"{option} {pattern!r} matches no image in {root}, which holds {patterns_in(present, root)}"
            )
        chosen |= found
    return chosen


def _files(root: Path, skip: Iterable[str | Path | None], chosen: Collection[Path]) -> list[Path]:
    given = [Path(path).absolute() for path in skip if path is not None]
    matched = {found.resolve() for path in given if is_pattern(path) for found in matching(root, str(path))}
    below = [path.resolve() for path in given if not root.resolve().is_relative_to(path.resolve())]

    @functools.cache
    def skipped(folder: Path) -> bool:
        if folder == root or not folder.is_relative_to(root):
            return False
        return folder.resolve() in below or is_output(folder) or skipped(folder.parent)

    return [
        path
        for path in dict.fromkeys([*visible_files(root), *chosen])
        if (is_array(path) or is_image(path))
        and not skipped(path.parent)
        and not (matched and path.resolve() in matched)
    ]


class _Pair(NamedTuple):
    scans: list[Path]  # more than one is a tie
    kind: Words  # what sets the mask's path apart from its scan's
    second_pictures: list[Path]  # beside a scan whose name says that it is the image


class _Folder:
    """What the paths below `root` say."""

    def __init__(self, root: Path, ids: dict[Path, str]) -> None:
        self.root, self.ids = root, ids
        self.words = functools.cache(lambda folder: phrase_words(" ".join(self.parts(folder))))
        self.folder_role = functools.cache(
            lambda folder: next(filter(None, (_role(phrase_words(part)) for part in self.parts(folder)[::-1])), "")
        )

    def parts(self, folder: Path) -> Words:
        base = next(step for step in (self.root, *self.root.parents) if folder.is_relative_to(step))
        return folder.relative_to(base).parts

    def role(self, path: Path) -> str:
        """What a file's path says that it is: an image, a mask, a prediction, or nothing."""
        of_folder = self.folder_role(path.parent)
        return of_folder if of_folder in ("mask", "prediction") else _role(stem_words(stem_of(path))) or of_folder

    def case(self, scan: Path, masks: tuple[Path, ...], with_folder: bool) -> Case:
        words = self.words(scan.parent)
        split = None if "trainval" in words else split_in(words)
        development = split_in(word for word in words if split_in([word]) != "val") == "train"
        metadata = {"folder": printable("/".join(self.parts(scan.parent)) or ".")} if with_folder else {}
        patient = _UP_TO_PATIENT.match(printable("/".join((*self.parts(scan.parent), scan.name))))
        return Case("", scan, masks, split, patient[0] if patient else "", metadata=metadata, development=development)

    def pair(self, masks: Sequence[Path], scans: Sequence[Path]) -> dict[Path, _Pair]:
        if not masks:
            return {}
        names = [(name, path) for path in scans for name in scan_names(self.ids[path], self.words(path.parent))]
        files = [Name(self.ids[path], self.words(path.parent)) for path in masks]
        pairs, in_folder = {}, defaultdict(list)
        for scan in scans:
            in_folder[scan.parent].append(scan)
        for path, file, found in zip(masks, files, owners(files, names), strict=True):
            if not found:
                # `Segmentation.seg.nrrd` names no scan, so it goes with the only one beside it.
                if len(beside := in_folder[path.parent]) == 1 and ROLE_WORDS.issuperset(stem_words(file.stem)):
                    pairs[path] = _Pair(beside, stem_words(file.stem), [])
                continue
            nearest = list(dict.fromkeys(match.owner for match in found if match.distance == found[0].distance))
            plain = [scan for scan in nearest if set(self.words(scan.parent)) <= ROLE_WORDS.union(file.folder)]
            scan, added = (plain or nearest)[0], found[0].added
            # `mask_1` is a further lesion, but `rater_1` may be another opinion.
            kind = [word for word in added if not (word.isdigit() and MASK_WORDS & set(added))]
            kind += [word for word in file.folder if word not in self.words(scan.parent)]
            is_named = _role(stem_words(stem_of(scan))) == "image"
            second = [m.owner for m in found if is_named and m.owner.parent == scan.parent and m.owner != scan]
            pairs[path] = _Pair(plain or nearest, tuple(kind), second)
        return pairs

    def refusal(self, scans: Sequence[Path], masks: Sequence[Path], tied: Mapping[Path, _Pair]) -> str:
        cause = "many masks match no scan by name"
        images = pattern_of(alike(scans)[0], self.root) if scans else "PATTERN"
        if tied:
            mask, (rivals, *_) = next(iter(tied.items()))
            cause = f"{mask.name} fits {listing('/'.join((*self.parts(path.parent), path.name)) for path in rivals)}"
            images = pattern_of([found.scans[0] for found in tied.values()], self.root)
            if stem_of(rivals[0]).endswith("_0000"):
                cause += ", which look like channel files, and a scan must be one file"
                images = images.replace("{id}.", "{id}_0000.")
        return (
            f"cannot pair the files in {self.root}: {cause}. It holds the scans {patterns_in(scans, self.root)} and "
            f"the masks {patterns_in(masks, self.root)}. Say which are which, with {{id}} for what they share: "
            f"--images '{images}' --masks '{pattern_of(alike(masks)[0], self.root)}'"
        )


def _role(words: Words) -> str:
    if {"with", "and"} & set(words):  # "Dataset_BUSI_with_GT" and "images_and_masks" hold both kinds
        return ""
    kinds = {"prediction": PREDICTION_WORDS, "mask": MASK_WORDS, "image": IMAGE_WORDS}
    return next((role for role, known in kinds.items() if known.intersection(words)), "")
