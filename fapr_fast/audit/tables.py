"""The summary as tables, each defined once for the page, CSV and LaTeX. Scores are in points."""

import math

from fapr_fast.audit.cells import Number, Row, Table, bounded, points
from fapr_fast.audit.definition import DISTANCE_UNITS
from fapr_fast.audit.summary import Json

METRICS = {
    "dice": "Dice",
    "iou": "IoU",
    "precision": "Precision",
    "recall": "Recall",
    "hd95": "HD95, pixels",
    "hd95_mm": "HD95, mm",
    "error": "Errors, %",
    "missed": "With a missed lesion, %",
    "invented": "With an invented lesion, %",
    "normal_error": "Errors on normal scans, %",
}
_STRATA = {
    "difficulty": "Chosen by the Dice before (hard includes very hard)",
    "size": "Chosen by no model: quartiles of lesion size, as a share of the image",
}


def tables_of(summary: Json) -> dict[str, Table]:
    """By file name. A table without rows is left out."""
    severity = [
        {
            "Masks": name,
            "Cases with a missed lesion, %": points(rates["severe"]),
            "Cases with an invented lesion, %": points(rates["minor"]),
        }
        for name, rates in summary["severity"]["rates"].items()
    ]
    tables = {"metrics": _metrics(summary), "normal_scans": _normal(summary["normal"]), "severity": Table(severity)}
    if lesions := summary["lesions"]:
        tables |= {
            "outcomes": Table([{"Lesion cases": role, **_stratum(row)} for role, row in lesions["roles"].items()]),
            "failures": _failures(lesions["systems"]),
            "confidence": _confidence(lesions["confidence"]["roles"] if lesions["confidence"] else {}),
            "strata": _strata(lesions["strata"]),
            "steps": _steps(lesions["steps"]),
            "findings": _findings(lesions["findings"]),
            "subgroups": _subgroups(lesions["subgroups"]),
            "pathway": _pathway(lesions["pathway"]),
            "recovery": _recovery(lesions),
            "priorities": _priorities(lesions["priorities"]),
        }
    return {name: table for name, table in tables.items() if table.rows}


def _metrics(summary: Json) -> Table:
    names, rows = summary["sources"]["masks"], list[Row]()
    before = {row["metric"]: row["mean"] for row in summary["metrics"] if row["masks"] == "before"}
    for row in summary["metrics"]:
        most, scale = (math.inf, 1) if row["metric"] in DISTANCE_UNITS else (1, 100)
        first, mean = (bounded(own, most=most, scale=scale) for own in (before[row["metric"]], row["mean"]))
        cells: Row = {"Metric": METRICS[row["metric"]]} | ({"Masks": names[row["masks"]]} if len(names) > 2 else {})
        cells["Cases"] = row["cases"]
        if row["change"]:
            change = bounded(row["change"], "+.2f", -most, most, scale)
            rows.append(cells | {"Before": first, "After": mean, "Change": change})
        elif len(names) == 1:
            rows.append(cells | {"Mean": mean})
    return Table(rows, blocks=len(names) > 2)


def _change(row: Json) -> Row:
    return {
        "Dice before": points(row["before"]),
        "Dice after": points(row["after"]),
        "Change": bounded(row["change"], "+.2f", -1),
        "Fixed": row["fixed"],
        "Broken": row["broken"],
    }


def _stratum(row: Json) -> Row:
    size = {"Cases": row["cases"], "Groups": row["groups"]}
    if "change" in row:
        return size | _change(row) | {"Still wrong": row["still_wrong"]}
    return size | {"Dice": bounded(row["dice"]), "Errors": row["errors"]}


def _strata(strata: Json) -> Table:
    rows = [
        {"Kind": _STRATA[kind], "Stratum": name, **_stratum(row)}
        for kind, members in strata.items()
        for name, row in members.items()
    ]
    return Table(rows, blocks=True)


def _failures(systems: Json) -> Table:
    modes = {mode for system in systems.values() for mode in system["failure_modes"]} - {"correct"}
    rows: list[Json] = [
        {"Masks": name, "Median HD95, pixels": Number(system["median_hd95"])}
        | ({"Median HD95, mm": Number(system["median_hd95_mm"], ".2f")} if system["with_spacing"] else {})
        | {"True lesions": system["lesions"], "Missed": system["missed"], "Invented": system["invented"]}
        | {f"Errors: {mode}": system["failure_modes"].get(mode, 0) for mode in sorted(modes)}
        for name, system in systems.items()
    ]
    return Table(rows)


def _confidence(roles: Json) -> Table:
    rows: list[Row] = [
        {
            "Cases": f"{role}: AUROC {Number(found['auroc'], '.2f')}, mean confidence "
            f"{points(found['mean_confidence'])}, mean Dice {points(found['mean_dice'])}",
            "Confidence of at least": points(kept["least_confidence"]),
            "Coverage, %": points(kept["coverage"], ".0f"),
            "Masks kept": kept["cases"],
            "Errors kept": kept["errors"],
            "Risk, %": points(kept["risk"]),
        }
        for role, found in roles.items()
        for kept in found["kept"]
    ]
    return Table(rows, blocks=True)


def _steps(roles: Json) -> Table:
    rows = [
        {"Lesion cases": role, "Step": step["step"], "Cases": step["cases"], "Changed": step["changed"]} | _change(step)
        for role, steps in roles.items()
        for step in steps
    ]
    return Table(rows, blocks=True)


def _rates(rates: Json) -> Row:
    ratio, low, high = rates["rate_ratio"].values()
    infinite = ratio is None and rates["errors"] and rates["other_cases"]
    bounds = low, math.inf if high is None and low is not None else high
    return {
        "Cases": rates["cases"],
        "Errors": rates["errors"],
        "Error rate, %": bounded(rates["error_given_feature"], ".0f"),
        "Share of errors, %": points(rates["feature_given_error"], ".0f"),
        "Rate ratio to the rest": Number(math.inf if infinite else ratio, ".2f", bounds),
    }


def _findings(findings: list[Json]) -> Table:
    rows: list[Json] = [
        {"Included": f"{found['column']} = {found['value']}", "Masks": found["outcome"]}
        | _rates(found["rates"])
        | {"p": Number(found["adjusted_p"], ".2g"), "Evidence": str(found["evidence"]), "Next test": found["next_test"]}
        for found in findings
    ]
    return Table(rows)


def _subgroups(columns: Json) -> Table:
    def cells(row: Json) -> Row:
        masks = "after" if "change" in row else "before"
        own = _rates(row["rates"][masks]) | {"p": Number(row["rates"][masks]["adjusted_p"], ".2g")}
        own["Dice"] = points(row[masks])
        if masks == "after":
            own |= {"Errors before": row["rates"]["before"]["errors"], "Change in Dice": _change(row)["Change"]}
        return own

    rows = [{"Column": name, "Subgroup": row["value"], **cells(row)} for name, own in columns.items() for row in own]
    return Table(rows, blocks=True)


def _pathway(ways: Json) -> Table:
    rows = [
        {
            "Masks": name,
            "Stage": stage["name"],
            "Reached": stage["reached"],
            "Passed": stage["passed"],
            "First failures": stage["first_failures"],
            "Rate, %": points(stage["rate"]),
            "Success so far, %": points(stage["passed"] / way["stages"][0]["reached"]),
        }
        for name, way in ways.items()
        for stage in way["stages"]
    ]
    return Table(rows, blocks=len(ways) > 1)


def _recovery(lesions: Json) -> Table:
    branches = {"from before to after": lesions["recovery"]} if lesions["recovery"] else {}
    branches |= {f"the run's {name}": branch for name, branch in (lesions["branches"] or {}).items()}
    rows = [
        {"Branch": name, "Stage": stage, "First failures recovered": count, "Successes lost": branch["lost"][stage]}
        for name, branch in branches.items()
        for stage, count in branch["recovered"].items()
    ]
    return Table(rows, blocks=True)


def _priorities(kinds: Json) -> Table:
    rows = [
        {
            "Kind": kind,
            "Category": row["category"],
            "Cases": row["cases"],
            "Share, %": points(row["share"]),
            "Mean loss": points(row["mean_loss"]),
            "Contribution": points(row["contribution"], ".2f"),
        }
        | ({} if row["gain"] is None else {"Gained after": points(row["gain"], "+.2f")})
        for kind, own in kinds.items()
        for row in own
    ]
    return Table(rows, blocks=True)


def _normal(roles: Json) -> Table:
    rows = [
        {
            "Normal cases": role,
            "Masks": name,
            "Cases": row["cases"],
            "Lesion drawn on": system["drawn_on"],
            "No prediction": system["missing"],
            "Errors, %": bounded(system["error_rate"]),
            "Median area drawn, % of the image": points(system["median_area"]),
        }
        | {key.title(): row[key] if name == "after" else Number(None) for key in ("fixed", "broken") if key in row}
        for role, row in roles.items()
        for name, system in row["systems"].items()
    ]
    return Table(rows, blocks=len(roles) > 1)
