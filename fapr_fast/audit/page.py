"""report.html: the summary, charts and pictures in one file."""

import base64
from collections.abc import Mapping
from typing import Any

import jinja2

from fapr_fast.audit import cells, gallery
from fapr_fast.audit.definition import failure_modes
from fapr_fast.audit.scores import Scores
from fapr_fast.audit.summary import Json, Questions
from fapr_fast.audit.systems import Systems
from fapr_fast.data import load_truth
from fapr_fast.data.drawing import PREDICTED_COLOUR, REFERENCE_COLOUR

Galleries = dict[str, list[dict[str, Any]]]


def render(summary: Json, tables: Mapping[str, cells.Table], figures: Mapping[str, bytes], galleries: Galleries) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fapr_fast.audit"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.do"],
    )
    environment.filters |= {"number": cells.number, "points": cells.points, "brief": cells.brief, "data_uri": _data_uri}
    environment.globals |= {"tables": tables, "figures": figures, "contents": {}}
    return environment.get_template("report.html").render(
        summary,
        paired="after" in summary["sources"]["masks"],
        galleries=galleries,
        colours={"truth": REFERENCE_COLOUR, "prediction": PREDICTED_COLOUR},
    )


def galleries(scores: Scores, systems: Systems, questions: Questions) -> Galleries:
    modes = {name: failure_modes(table, questions.rule) for name, table in scores.systems.items()}

    def entry(row: int) -> dict[str, Any]:
        case = systems.cases[row]
        pictures = [gallery.thumbnail(case, mask) for mask in systems.masks(row, load_truth(case))]
        views = [
            {"system": name, "picture": picture, "dice": table.dice[row], "mode": modes[name][row]}
            for (name, table), picture in zip(scores.systems.items(), pictures, strict=True)
        ]
        return {**scores.cases.loc[row], "views": views}

    chosen = gallery.choose(scores, questions.rule, questions.seed)
    return {title: [entry(row) for row in rows] for title, rows in chosen.items()}


def _data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
