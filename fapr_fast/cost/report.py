"""A comparison of costs, as tables and as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fapr_fast.cost.measurement import Cost
from fapr_fast.extras import require

UNIT = "MAC: one multiply-accumulate in a convolution or matrix product, which is 2 FLOPs (fvcore calls it 1)"
PAPER_SAVINGS = {"parameters": 0.074, "macs": 0.813, "latency_ms": 0.593, "peak_bytes": 0.739}
# FAPR's mode against CausalBridgeNet's.
MATCHES = (("plain", "plain"), ("default", "default"), ("default", "compiled"))


class Row(NamedTuple):
    method: str
    label: str
    mode: str
    miss_route: str | None  # "skipped" or "taken", for FAPR
    cost: Cost


class Figures(NamedTuple):
    """One line of the table. "Added" is without the base."""

    parameters: float
    trainable: float
    nominal: float
    executed: float
    added_nominal: float
    added_executed: float
    latency_ms: float
    peak_bytes: float
    kept_bytes: float


class Line(NamedTuple):
    method: str
    label: str
    mode: str
    miss_route: str | None  # also "at its rate"
    figures: Figures


_COLUMNS = {
    "params\nM": 1e6,
    "trainable\nM": 1e6,
    "nominal\nGMAC": 1e9,
    "executed\nGMAC": 1e9,
    "nominal\nno base": 1e9,
    "executed\nno base": 1e9,
    "latency\nms": 1,
    "peak\nMB": 1e6,
    "of which\nkept": 1e6,
}


@dataclass(frozen=True)
class Report:
    conditions: dict[str, Any]
    rows: Sequence[Row]

    def lines(self) -> list[Line]:
        """Every measured row and, after FAPR's two routes, their mean at the miss rate."""
        lines, skipped, rate = [], {}, self.conditions["miss_rate"]
        bases = {row.mode: row.cost.macs for row in self.rows if row.method == "base"}
        for method, label, mode, route, cost in self.rows:
            macs, base, memory = cost.macs, bases[mode], cost.memory_bytes
            counts = macs.nominal, macs.executed, macs.nominal - base.nominal, macs.executed - base.executed
            figures = Figures(
                cost.parameters, cost.trainable, *counts, cost.latency_ms.median, memory.peak, memory.kept
            )
            lines.append(Line(method, label, mode, route, figures))
            if route == "skipped":
                skipped[mode] = figures
            if route == "taken":
                mean = Figures(*(a + rate * (b - a) for a, b in zip(skipped[mode], figures, strict=True)))
                # Memory has to be there for the worse route, however rare.
                worse = max(skipped[mode], figures, key=lambda figures: figures.peak_bytes)
                mean = mean._replace(peak_bytes=worse.peak_bytes, kept_bytes=worse.kept_bytes)
                lines.append(Line(method, label, mode, "at its rate", mean))
        order = list(dict.fromkeys(row.label for row in self.rows))
        return sorted(lines, key=lambda line: (order.index(line.label), list(bases).index(line.mode)))

    def savings(self) -> list[dict[str, Any]]:
        """The share of CausalBridgeNet's cost that FAPR saves, both with the base."""
        lines = self.lines()
        usual = [line for line in lines if line.method == "fapr" and line.miss_route in (None, "at its rate")]
        fapr = {line.mode: line.figures for line in usual}
        return [
            {"fapr": ours, "against": line.label, "mode": theirs, **_saved(fapr[ours], line)}
            for ours, theirs in MATCHES
            for line in lines
            if ours in fapr and line.mode == theirs and line.method == "causalbridgenet"
        ]

    def as_dict(self) -> dict[str, Any]:
        """Ready for JSON."""
        return {
            **self.conditions,
            "unit": UNIT,
            "table": [line._asdict() | {"figures": line.figures._asdict()} for line in self.lines()],
            "savings": self.savings(),
            "measurements": [row._asdict() | {"cost": row.cost.as_dict()} for row in self.rows],
        }

    def __str__(self) -> str:
        conditions = self.conditions
        title = f"Input {'x'.join(map(str, conditions['input']))}, on {conditions['hardware']}"
        sections = [f"{title}\n{conditions['base']}", self._cost_table(), self._savings_table(), self._notes()]
        return "\n\n".join(filter(None, sections))

    def _cost_table(self) -> str:
        body = [
            [
                line.label + (f", {self.conditions['route']} {line.miss_route}" if line.miss_route else ""),
                line.mode,
                *(value / unit for value, unit in zip(line.figures, _COLUMNS.values(), strict=True)),
            ]
            for line in self.lines()
        ]
        return require("tabulate").tabulate(body, ["model", "mode", *_COLUMNS], floatfmt=[".2f"] * 8 + [".1f"] * 3)

    def _savings_table(self) -> str:
        body = [
            [f"{saving['fapr']} FAPR against {saving['mode']} {saving['against']}", *map(saving.get, PAPER_SAVINGS)]
            for saving in self.savings()
        ]
        headers = ["saved, with the base", "parameters", "MACs", "latency", "peak memory"]
        paper = ["the paper's claim, for U-KAN at 256x256", *PAPER_SAVINGS.values()]
        return require("tabulate").tabulate([paper, *body], headers, floatfmt=".1%") if body else ""

    def _notes(self) -> str:
        notes = [
            f"{UNIT}.",
            "Nominal is the plain path, by fvcore; executed is what the fused ops really do.",
            "Not counted: biases, norms, activations, pooling, resampling, splines and Winograd's transforms.",
            "Peak memory is weights, what the first call keeps (native buffers, libraries), and working memory.",
        ]
        if any(row.miss_route for row in self.rows):
            source = ", assumed" if self.conditions["miss_rate_is_assumed"] else ""
            notes.append(f"Routed share: {self.conditions['miss_rate']:.1%}{source}.")
        fast = ", ".join(self.conditions["low_precision"])
        notes.append(f"Precision: low for {fast} in the default mode, otherwise FP32." if fast else "Precision: FP32.")
        for row in self.rows:
            macs = row.cost.macs
            if macs.nominal != macs.cross_check:
                notes.append(f"{row.label}: fvcore counts {macs.nominal:,} MACs, but PyTorch {macs.cross_check:,}.")
            if macs.opaque:
                notes.append(f"{row.label}: MACs are a lower bound, with no formula for {', '.join(macs.opaque)}.")
        if all(row.cost.macs.nominal == row.cost.macs.cross_check for row in self.rows):
            notes.append("torch.utils.flop_counter gives the same nominal count for every row.")
        return "\n".join(dict.fromkeys(notes))


def _saved(ours: Figures, rival: Line) -> dict[str, float]:
    theirs = rival.figures
    # What a compiled model keeps is mostly the compiler, which it should not be charged for.
    peak = theirs.peak_bytes - (theirs.kept_bytes if rival.mode == "compiled" else 0)
    return {
        "parameters": 1 - ours.parameters / theirs.parameters,
        "macs": 1 - ours.executed / theirs.executed,
        "latency_ms": 1 - ours.latency_ms / theirs.latency_ms,
        "peak_bytes": 1 - ours.peak_bytes / peak,
    }
