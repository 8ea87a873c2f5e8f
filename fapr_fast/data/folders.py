"""Data sets as they ship: which files in a folder are scans, and which masks belong to each."""

import functools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fapr_fast.data.arrays import is_array
from fapr_fast.data.case import Case, listing, printable
from fapr_fast.data.files import alike, is_pattern, matching, pattern_of, visible_files
from fapr_fast.data.images import is_image, stem_of
from fapr_fast.data.names import (
    IMAGE_WORDS,
    MASK_WORDS,
    PREDICTION_WORDS,
    ROLE_WORDS,
    Name,
    Words,
    owners,
    phrase_words,
    scan_names,
    split_in,
    stem_words,
)
from fapr_fast.data.predictions import is_output, paired_with
from fapr_fast.data.sampling import Look, looks, one_truth

log = logging.getLogger(__name__)


class Layout(NamedTuple):
    cases: list[Case]  # not yet named
    unpaired_masks: list[Path]
    ids: dict[Path, str]  # what a pattern's `{id}` matched, or else the stem


def read_folder(
    root: Path, skip: Iterable[str | Path | None] = (), images: Sequence[str] = (), masks: Sequence[str] = ()
) -> Layout:
    """`skip` are folders or patterns of predictions, which are no scans or reference masks whatever they are called."""
    chosen_scans, chosen_masks = _chosen(root, images, "--images"), _chosen(root, masks, "--masks")
    files = [path for path in _files(root, skip, chosen_scans) if path not in chosen_masks]
    folder = _Folder(root, {path: stem_of(path) for path in files} | chosen_scans | chosen_masks)
    named = {path: folder.role(path) for path in files}
    look = looks([path for path in files if not is_array(path)])
    allowed = [path for path in look if path in chosen_scans or not images]
    scans = [path for path in allowed if look[path] is Look.PICTURE and named[path] in ("", "image")]
    predicted = [path for path in files if named[path] == "prediction"]
    others = [path for path in look if named[path] != "prediction" and (look[path] or named[path] == "mask")]
    pairs = folder.pair(others, scans)

    def is_scan_after_all(path: Path) -> bool:
        """Whether a file that belongs to no scan is one itself, such as a dark frame or a drawing."""
        if look[path] is Look.PICTURE and named[path] in ("mask", "prediction"):
            return not scans or named[path] == "mask"
        return named[path] in ("", "image") and (not scans or look[path] is Look.DOUBTFUL)

    if late := {path for path in allowed if path not in pairs and is_scan_after_all(path)}:
        if not scans and not images and folder.names_masks and all(look[path] is Look.MASK for path in late):
            raise ValueError(f"{root} holds only masks. If they are the scans, add --images '*'")
        scans = sorted({*scans, *late})
        others, predicted = ([path for path in paths if path not in late] for paths in (others, predicted))
        pairs = folder.pair(others, scans)
    if masks:
        others = list(chosen_masks)
        pairs = folder.pair(others, scans)
    unpaired = [path for path in others if path not in pairs]
    tied = {path: found for path, found in pairs.items() if len(found.scans) > 1}
    if tied or (len(unpaired) > max(1, len(pairs) - 1) and (masks or not images) and len(scans) > len(pairs)):
        raise ValueError(folder.refusal(scans, others, tied))

    of_scan: dict[Path, dict[Words, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path, found in pairs.items():
        of_scan[found.scans[0]][() if masks else found.kind].append(path)
    for kinds in of_scan.values():  # a picture of the mask drawn on its scan, such as labelme's `label_viz`
        if drawn := [kind for kind, paths in kinds.items() if len(kinds) > 1 and look[paths[0]] is Look.PICTURE]:
            for kind in drawn if len(drawn) < len(kinds) else ():
                del kinds[kind]
    if rivals := one_truth(list(of_scan.values())):
        choices = " or ".join(f"--masks '{pattern_of(paths, root)}'" for paths in rivals)
        raise ValueError(
            f"scans in {root} have masks of several kinds. Say which are part of the reference: add {choices}, "
            "or several to unite them"
        )
    if second := {path for found in pairs.values() for path in found.second_pictures} - of_scan.keys():
        log.warning("Left out, as second pictures of a scan: %s", pattern_of(second, root))

    several = len({path.parent for path in [*files, *chosen_masks]}) > 1
    cases = []
    for scan in (scan for scan in scans if scan not in second):
        words = folder.words(scan.parent)
        own = tuple(sorted(path for paths in of_scan.get(scan, {}).values() for path in paths))
        split = None if "trainval" in words else split_in(words)
        development = split_in(word for word in words if split_in([word]) != "val") == "train"
        metadata = {"folder": printable("/".join(folder.parts(scan.parent)) or ".")} if several else {}
        cases.append(Case("", scan, own, split, metadata=metadata, development=development))
    if not any(case.split == "val" for case in cases):  # validation cases have to come out of a train folder
        cases = [replace(case, split=None) if case.split == "train" else case for case in cases]
    if predicted:
        cases = paired_with(cases, root, {path: path.stem for path in predicted})
    return Layout(cases, unpaired, folder.ids)


def _chosen(root: Path, patterns: Sequence[str], option: str) -> dict[Path, str]:
    chosen: dict[Path, str] = {}
    for pattern in patterns:
        if not (found := {path: name for path, name in matching(root, pattern).items() if is_image(path)}):
            present = [path for path in visible_files(root) if is_image(path)]
            raise ValueError(f"{option} {pattern!r} matches no image in {root}, which holds {_counted(present, root)}")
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


def _counted(paths: Sequence[Path], root: Path) -> str:
    return listing((f"{pattern_of(group, root)} ({len(group)})" for group in alike(paths)), limit=6) or "none"


class _Pair(NamedTuple):
    scans: list[Path]  # more than one is a tie
    kind: Words  # what sets the mask's path apart from its scan's
    second_pictures: list[Path]  # beside a scan whose name says that it is the image


class _Folder:
    def __init__(self, root: Path, ids: dict[Path, str]) -> None:
        self.root, self.ids = root, ids
        self.names_masks = _role(phrase_words(root.name)) == "mask"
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
        return of_folder if of_folder in ("mask", "prediction") else _role(stem_words(path.stem)) or of_folder

    def pair(self, masks: Sequence[Path], scans: Sequence[Path]) -> dict[Path, _Pair]:
        names = [(name, path) for path in scans for name in scan_names(self.ids[path], self.words(path.parent))]
        files = [Name(stem_words(self.ids[path]), self.words(path.parent)) for path in masks]
        pairs = {}
        for path, file, found in zip(masks, files, owners(files, names) if masks else [], strict=True):
            if not found:
                continue
            nearest = list(dict.fromkeys(match.owner for match in found if match.distance == found[0].distance))
            plain = [scan for scan in nearest if set(self.words(scan.parent)) <= ROLE_WORDS.union(file.folder)]
            scan, added = (plain or nearest)[0], found[0].added
            # `mask_1` is a further lesion, but `rater_1` may be another opinion.
            kind = [word for word in added if not (word.isdigit() and MASK_WORDS & set(added))]
            kind += [word for word in file.folder if word not in self.words(scan.parent)]
            is_named = _role(stem_words(scan.stem)) == "image"
            second = [m.owner for m in found if is_named and m.owner.parent == scan.parent and m.owner != scan]
            pairs[path] = _Pair(plain or nearest, tuple(kind), second)
        return pairs

    def refusal(self, scans: Sequence[Path], masks: Sequence[Path], tied: Mapping[Path, _Pair]) -> str:
        cause = "most masks match no scan by name"
        images = pattern_of(alike(scans)[0], self.root)
        if tied:
            mask, (rivals, *_) = next(iter(tied.items()))
            cause = f"{mask.name} fits {listing('/'.join((*self.parts(path.parent), path.name)) for path in rivals)}"
            images = pattern_of([found.scans[0] for found in tied.values()], self.root)
            if rivals[0].stem.endswith("_0000"):
                cause += ", which look like channel files, and a scan must be one file"
                images = images.replace("{id}.", "{id}_0000.")
        return (
            f"cannot pair the files in {self.root}: {cause}. It holds the scans {_counted(scans, self.root)} and the "
            f"masks {_counted(masks, self.root)}. Say which are which, with the part that their names share as {{id}}: "
            f"--images '{images}' --masks '{pattern_of(alike(masks)[0], self.root)}'"
        )


def _role(words: Words) -> str:
    if {"with", "and"} & set(words):  # "Dataset_BUSI_with_GT" and "images_and_masks" hold both kinds
        return ""
    kinds = {"prediction": PREDICTION_WORDS, "mask": MASK_WORDS, "image": IMAGE_WORDS}
    return next((role for role, known in kinds.items() if known.intersection(words)), "")
