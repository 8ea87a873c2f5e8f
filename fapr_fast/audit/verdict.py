"""The audit's answer, in a sentence."""

from typing import NamedTuple

from fapr_fast.audit.definition import ErrorRule
from fapr_fast.audit.scores import Scores
from fapr_fast.metrics import MIN_GROUPS, Interval, paired_interval

_TEST = "test "
_OPENINGS = {
    "better": "The masks are better after than before",
    "worse": "The masks are worse after than before",
    "unclear": "There is no clear change",
    "unchanged": "No Dice score changed",
    "too few": "There are too few groups to tell",
    "incomplete": "Missing predictions leave the answer open",
}


class Verdict(NamedTuple):
    conclusion: str  # a key of _OPENINGS; "described" for one set of masks; "no lesions"
    sentence: str
    caveats: list[str]
    cases: int
    groups: int
    dice: Interval | None  # the change, or the mean of a single set of masks


def verdict(scores: Scores, rule: ErrorRule, seed: int) -> Verdict:
    """On the first set of masks after. Any others get a sentence each, among the caveats."""
    first = _of_pair(scores.pair(), rule, seed)
    if len(scores.systems) <= 2 or not first.cases:
        return first
    said = {name: _of_pair(scores.pair(name), rule, seed).sentence for name in list(scores.systems)[1:]}
    sentence, *others = (f"For {scores.labels.get(key, key)}, {own[0].lower()}{own[1:]}" for key, own in said.items())
    return first._replace(sentence=sentence, caveats=others + first.caveats)


def _of_pair(scores: Scores, rule: ErrorRule, seed: int) -> Verdict:
    lesions = scores.where(~scores.cases.normal)
    caveats = _normal_scans(scores.where(scores.cases.normal), rule)
    if not len(lesions):
        return Verdict("no lesions", "No case has a lesion, so there is no lesion Dice to report.", caveats, 0, 0, None)
    judged, kind = _outside_development(lesions)
    population = f"{len(judged):,} {kind}{_plural('lesion ' + _unit(rule), len(judged))}"
    groups, dice = judged.cases.group.nunique(), _dice(judged, seed)
    before = 100 * judged.systems["before"].dice.mean()
    if "after" not in judged.systems:
        conclusion, errors = "described", rule.errors(judged.systems["before"]).sum()
        sentence = f"Mean Dice is {before:.1f} ({_bounds(dice, '')}) on {population}, with errors in {errors:,}."
    else:
        conclusion, after = _conclusion(judged, dice), 100 * judged.systems["after"].dice.mean()
        missing = judged.systems["before"].missing | judged.systems["after"].missing
        if missing.all():
            conclusion = "incomplete"
        elif missing.any():
            complete = judged.where(~missing)
            among_complete = _dice(complete, seed)
            conclusion = conclusion if _conclusion(complete, among_complete) == conclusion else "incomplete"
            caveats.append(f"On the {len(complete):,} with both predictions the change is {_points(among_complete)}.")
        sentence = (
            f"{_OPENINGS[conclusion]}: mean Dice goes from {before:.1f} to {after:.1f} on {population}, "
            f"a change of {_points(dice)}."
        )
    if kind == _TEST:
        caveats.append("The models behind these masks may have seen these scans: their training is not all on record.")
    for name, table in scores.systems.items():
        if count := table.missing.sum():
            caveats.insert(0, f'Missing predictions in "{name}": {count:,} of {len(scores):,}. Each scores 0.')
    return Verdict(conclusion, sentence, caveats, len(judged), groups, dice)


def _outside_development(scores: Scores) -> tuple[Scores, str]:
    development, judged = scores.cases.development, scores.outside_development()
    if development.all():
        return judged, "development "
    if scores.training_known:
        return judged, "held-out "
    return judged, _TEST if development.any() or scores.cases.split.any() else ""


def _dice(scores: Scores, seed: int) -> Interval:
    before, *after = (table.dice for table in scores.systems.values())
    return paired_interval(after[0] - before if after else before, scores.cases.group, seed)


def _conclusion(scores: Scores, change: Interval) -> str:
    if scores.systems["before"].dice.equals(scores.systems["after"].dice):
        return "unchanged"
    if scores.cases.group.nunique() < MIN_GROUPS:
        return "too few"
    return "better" if change.low > 0 else "worse" if change.high < 0 else "unclear"


def _normal_scans(normal: Scores, rule: ErrorRule) -> list[str]:
    if not len(normal):
        return []
    judged, kind = _outside_development(normal)
    drawn = [f"{(table.predicted_area > 0).sum():,}" for table in judged.systems.values()]
    population = f"{len(judged):,} {kind}{_plural('normal ' + _unit(rule), len(judged))}"
    return [
        f"A lesion is drawn on {drawn[0]} of {population}" + "".join(f" before, and {n} after" for n in drawn[1:]) + "."
    ]


def _unit(rule: ErrorRule) -> str:
    return "scan" if rule.unit == "image" else "group"


def _plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def _points(change: Interval) -> str:
    return f"{100 * change.estimate:+.2f} points ({_bounds(change, '+')})"


def _bounds(interval: Interval, sign: str) -> str:
    if interval.high == float("inf"):
        return "one group gives no interval"
    if sign:
        return f"95% interval {100 * max(interval.low, -1):+.2f} to {100 * min(interval.high, 1):+.2f}"
    return f"95% interval {100 * max(interval.low, 0):.1f} to {100 * min(interval.high, 1):.1f}"
