"""Each epoch's metrics, as a table and a curve."""

import csv
from pathlib import Path

from fapr_fast.files import staged_file

History = list[dict[str, float]]
TABLE = "history.csv"


def kept_epoch(history: History, best: bool) -> dict[str, float]:
    return max(history, key=lambda row: row["val_dice"]) if best else history[-1]


def write_table(history: History, folder: Path) -> None:
    with staged_file(folder / TABLE) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(history[0]))
        table.writeheader()
        table.writerows(history)


def write_history(history: History, folder: Path, base_dice: float | None = None) -> None:
    from matplotlib.figure import Figure

    write_table(history, folder)
    figure = Figure((9, 3.5))
    figure.subplots_adjust(0.08, 0.15, 0.98, 0.95, wspace=0.25)
    loss, dice = figure.subplots(1, 2)
    for axes, column, label in ((loss, "loss", "training loss"), (dice, "val_dice", "validation Dice")):
        axes.plot([row["epoch"] for row in history], [row[column] for row in history], marker=".")
        axes.set(xlabel="epoch", ylabel=label)
        axes.locator_params("x", integer=True)
    if base_dice is not None:
        dice.axhline(base_dice, color="grey", linestyle="--", label="base")
        dice.legend()
    figure.savefig(folder / "curve.png")
