"""Routing and confidence of a reader's run: python benchmarks/accuracy/shortcuts.py DATA RUN OUT.json

DATA holds busi256 and breast256, and RUN was fitted on BUSI. Everything is in FP32.
"""

import json
import sys
from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

import fapr_fast as fapr
from fapr_fast import data, metrics, runs
from fapr_fast.repair.confidence import soft_dice


@torch.no_grad()
def row(model, case: data.Case) -> dict:
    image, truth = data.load_image(case)[None], data.load_truth(case)[None]
    result = model(image)
    opinions = model.consensus.opinions(image, model.base_output(image))
    values = {
        "base": metrics.dice(opinions.prior, truth),
        "every scan read": metrics.dice(model.consensus.stages(opinions).states[-1], truth),
        "dice": metrics.dice(result.mask, truth),
        "routed": result.routed,
        "flagged": result.flag > 0,
        "confidence": result.confidence,
        "soft Dice": soft_dice(result.probability),
        "two readers": metrics.dice(opinions.first >= 0, opinions.second >= 0),
    }
    return {"split": case.split} | {name: value.item() for name, value in values.items()}


def summary(table: pd.DataFrame) -> dict:
    gain, whole_gain = ((table[name] - table.base).mean() for name in ("dice", "every scan read"))
    good = table.dice >= metrics.HARD_DICE
    figures = {
        "scans": len(table),
        "bad masks": (~good).sum(),
        "flagged": table.flagged.sum(),
        "routed share": table.routed.mean(),
        "gain": gain,
        "gain with every scan read": whole_gain,
        "share of the gain kept": gain / whole_gain,
        "mean Dice": table.dice.mean(),
        "mean confidence": table.confidence.mean(),
        "mean absolute error": (table.confidence - table.dice).abs().mean(),
        **{f"AUROC of {name}": roc_auc_score(good, table[name]) for name in ("confidence", "soft Dice", "two readers")},
    }
    return {name: round(float(value), 4) for name, value in figures.items()}


def main(root: Path, run: Path, out: Path) -> None:
    model = fapr.load(run, precision="fp32")
    model.accepted = True
    busi, breast = (fapr.read_cases(root / f"{source}256/lesions.csv") for source in ("busi", "breast"))
    busi = pd.DataFrame([row(model, case) for case in busi if case.split != "train"])
    breast = pd.DataFrame([row(model, case) for case in breast])
    results = {
        "run": {"read_below": model.consensus.read_below.item(), **runs.read_record(run)["report"], "history": None},
        "BUSI, test": summary(busi[busi.split == "test"]),
        "BUSI, validation and test": summary(busi),
        "BrEaST, test": summary(breast[breast.split == "test"]),
        "BrEaST, all": summary(breast),
    }
    out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
