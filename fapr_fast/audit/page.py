"""report.html: the summary, charts and pictures in one file."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from fapr_fast.audit import charts, gallery
from fapr_fast.audit.definition import failure_modes
from fapr_fast.audit.scores import Scores
from fapr_fast.audit.summary import Json, Questions
from fapr_fast.data import Case
from fapr_fast.data.drawing import PREDICTED_COLOUR, REFERENCE_COLOUR

LONGEST_TEXT = 120


def render(summary: Json, scores: Scores, systems: Mapping[str, Sequence[Case]], questions: Questions) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fapr_fast.audit"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "points": _points, "data_uri": _data_uri, "brief": _brief}
    units = scores.by_group() if questions.rule.unit == "group" else scores
    lesions, severity = units.where(~units.cases.normal), summary["severity"]
    roles = summary["lesions"]["confidence"]["roles"] if len(lesions) and summary["lesions"]["confidence"] else {}
    charted = scores.unseen if scores.unseen in roles else "all"
    return environment.get_template("report.html").render(
        summary,
        paired="after" in systems,
        distribution=charts.distribution(lesions, questions.rule) if len(lesions) else None,
        charted=charted,
        risk_by_coverage=charts.risk_by_coverage(roles[charted]["curve"]) if roles else None,
        loss_by_harm=charts.loss_by_harm(severity["rates"], severity["break_even"]),
        galleries=_galleries(scores, systems, questions),
        colours={"truth": REFERENCE_COLOUR, "prediction": PREDICTED_COLOUR},
    )


def _galleries(scores: Scores, systems: Mapping[str, Sequence[Case]], questions: Questions) -> dict[str, list[Any]]:
    modes = {name: failure_modes(table, questions.rule) for name, table in scores.systems.items()}

    def entry(row: int) -> dict[str, Any]:
        pictures = gallery.thumbnails([cases[row] for cases in systems.values()])
        views = [
            {"system": name, "picture": picture, "dice": table.dice[row], "mode": modes[name][row]}
            for (name, table), picture in zip(scores.systems.items(), pictures, strict=True)
        ]
        return {**scores.cases.loc[row], "views": views}

    chosen = gallery.choose(scores, questions.rule, questions.seed)
    return {title: [entry(row) for row in rows] for title, rows in chosen.items()}


def _number(value: float | None, spec: str = ",") -> str:
    return "\N{EN DASH}" if value is None else format(value, spec).replace("-", "\N{MINUS SIGN}")


def _points(value: float | None, spec: str = ".1f") -> str:
    return _number(None if value is None else 100 * value, spec)


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _brief(text: str) -> str:
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]}…"
