"""Which of a table's columns hold the images, masks, splits and patients."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fapr_fast.data import arrays, images
from fapr_fast.data.case import listing, name_key, split_named
from fapr_fast.data.names import IMAGE_WORDS, MASK_WORDS, PREDICTION_WORDS, phrase_words

ROLES = ("image", "mask", "prediction", "case", "split", "group", "spacing")
NO_VALUE = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
FILE_ENDING = "|".join(re.escape(suffix) for suffix in sorted({*images.SUFFIXES, *arrays.SUFFIXES}))

_PLAIN = re.compile(rf"({'|'.join(ROLES)})(?:s|[ _-]?(?:path|file|filename))?")
_PATIENT = re.compile(
    r"(patient|subject|participant|person|pat)s?|pid|mrn"
    r"|(.* )?(patient|subject|participant|person|pat|pt) ?(u?id|idx|index|no|nr|num|number|name|code|key|hash)s?( .*)?"
)
_SPLIT_WORDS = {"split", "fold", "kfold", "partition", "subset", "holdout"}
_SPLIT_HEADINGS = re.compile(r"set|(is |in )?(train|training|test|val|validation)( set)?")


def plain_role(heading: str) -> str | None:
    """The role that a heading such as `Image` or `mask_path` names outright."""
    match = _PLAIN.fullmatch(name_key(heading))
    return match and match[1]


def roles_of(cells: Mapping[str, Sequence[str]], given: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """Each role's headings, from `given`, else from a plain heading, else from what the columns hold.

    `cells` are the columns under their headings. Only masks can have several.
    """
    filled = {heading: [cell for cell in column if cell.lower() not in NO_VALUE] for heading, column in cells.items()}
    roles: dict[str, list[str]] = {}
    for role, wanted in given.items():
        if role not in ROLES:
            raise ValueError(f"--column maps one of {listing(ROLES, limit=len(ROLES))}, not {role!r}")
        roles[role] = [heading for heading in cells if name_key(heading) in {name_key(name) for name in wanted}]
        if len(roles[role]) != len(set(wanted) - {""}) or (roles[role][1:] and role != "mask"):
            raise ValueError(
                f"--column {role}= takes one of its headings, {listing(cells, limit=30)}: not {listing(wanted)}"
            )
    free = [heading for heading in cells if not any(heading in headings for headings in roles.values())]
    found: dict[str, list[str]] = defaultdict(list)
    for heading in sorted(free, key=lambda heading: name_key(heading) not in ROLES):
        if (plain := plain_role(heading)) and plain not in given and name_key((found[plain] or [""])[0]) != plain:
            found[plain] += [heading] if filled[heading] or plain not in ("split", "group") else []
    settled = {*given, *(role for role in found if found[role])}
    for heading in free:
        if not plain_role(heading) and (held := _role_held(heading, filled[heading])) and held not in settled:
            found[held].append(heading)
    for role, headings in found.items():
        if headings[1:] and role != "mask":
            choices = " or ".join(f"--column '{role}={heading}'" for heading in headings)
            raise ValueError(f"several columns could give the {role}: add {choices}")
        roles[role] = headings

    if not roles.get("image"):
        likely = next((heading for heading in free if len(set(filled[heading])) == len(cells[heading])), "HEADING")
        raise ValueError(
            f"it has no column named `image`, but {listing(cells, limit=30)}: say which names the scans, as in "
            f"--column 'image={likely}'"
        )
    inferred = [heading for heading in found["split"] if not plain_role(heading)]
    if odd := [cell for heading in inferred for cell in filled[heading] if not split_named(cell)]:
        raise ValueError(
            f"the column {inferred[0]!r} seems to give splits, but {odd[0]!r} is none of train, val and test: write "
            "those in it, or add --column split= to have the splits drawn"
        )
    if "group" not in given and roles.get("group"):
        for heading in free:
            links = set(zip(cells[heading], cells[roles["group"][0]], strict=True))
            patients = [patient for patient, _ in links if patient.lower() not in NO_VALUE]
            if _role_held(heading, filled[heading]) == "group" and len(set(patients)) < len(patients):
                raise ValueError(
                    f"one {heading!r} lies in several groups, which could leak between splits: add "
                    f"--column 'group={heading}', or --column 'group={roles['group'][0]}' to keep those"
                )
    return {role: headings for role, headings in roles.items() if headings}


def _role_held(heading: str, filled: Sequence[str]) -> str | None:
    words = phrase_words(heading)
    phrase, distinct = " ".join(words), set(filled)
    if not filled:
        return None
    if all(re.search(f"({FILE_ENDING})$", cell, re.IGNORECASE) for cell in filled):
        if PREDICTION_WORDS.union(["predicted"]).intersection(words):
            return "prediction"
        if MASK_WORDS.union(["segmentation"]).intersection(words):
            return "mask"
        return (
            "image" if IMAGE_WORDS.union(["file", "filename", "filepath", "path", "name"]).issuperset(words) else None
        )
    names_splits = any(split_named(cell) in ("train", "test") and len(cell) > 2 for cell in distinct)
    if names_splits or _SPLIT_WORDS.intersection(words) or _SPLIT_HEADINGS.fullmatch(phrase):
        return "split"
    return "group" if _PATIENT.fullmatch(phrase) or (phrase == "case id" and len(distinct) < len(filled)) else None
