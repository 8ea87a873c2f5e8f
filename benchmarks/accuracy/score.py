"""Scores the runs of study.sh on their test cases: python benchmarks/accuracy/score.py STUDY RESULTS.json

Each run's per-case scores are kept in STUDY/scores, so that a second call adds only new runs.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

import fapr_fast as fapr
from fapr_fast import data, metrics, runs
from fapr_fast.ops.components import largest_component
from fapr_fast.repair.reader.vote import SAVED_LOGIT_LIMIT

BATCH = 4
FOLDS = [f"fold{number}" for number in range(5)]
TUNING_FOLDS = FOLDS[:3]  # the recipe was chosen on their validation cases
Shift = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def zoomed(factor: float) -> Shift:
    def shift(images, truth):
        theta = torch.tensor([[1 / factor, 0, 0], [0, 1 / factor, 0]]).expand(len(images), 2, 3)
        grid = F.affine_grid(theta, images.shape, align_corners=False)
        return tuple(F.grid_sample(maps, grid, align_corners=False).clamp(0, 1) for maps in (images, truth))

    return shift


# Stand-ins for another scanner. Each lies outside the range of the training augmentation.
SHIFTS: dict[str, Shift] = {
    "darker": lambda images, truth: (images**1.8, truth),
    "low contrast": lambda images, truth: (0.15 + 0.55 * images, truth),
    "blurred": lambda images, truth: (F.avg_pool2d(images, 5, 1, 2, count_include_pad=False), truth),
    "speckled": lambda images, truth: ((images * (1 + 0.2 * torch.randn_like(images))).clamp(0, 1), truth),
    "zoomed out": zoomed(0.6),
}


def masks_of(model, images: Tensor, free: bool) -> dict[str, Tensor]:
    """The run's masks, those of its parts and, with `free`, those of the baselines that need no fit."""
    output = model.base(images)
    maps = {"base": output.probability}
    if getattr(model, "preset", None) == "reader":
        consensus = model.consensus
        opinions = consensus.opinions(images, output)
        maps["before the verdict"] = consensus.stages(opinions).chosen()
        maps["reader alone"] = opinions.second.sigmoid()
        maps["vote without the cut"] = opinions.first.lerp(opinions.second, consensus.share).sigmoid()
        maps["without the reader"] = consensus.candidate(opinions, 0)[0]
        # The reader does not depend on the base, so this is the run that masks-only use would give at this share.
        for name, saved in (("saved probabilities", opinions.prior), ("saved masks", opinions.prior.round())):
            first = saved.logit().clamp(-SAVED_LOGIT_LIMIT, SAVED_LOGIT_LIMIT)
            maps[name] = consensus.candidate(opinions._replace(first=first), consensus.share)[0]
    else:
        maps["before the verdict"] = model.refine(images, output).chosen()
    maps["run"] = maps["before the verdict" if model.accepted else "base"]
    if free:
        maps["flip averaging"] = fapr.baselines.FlipAverage(model.base).refine(images, output).chosen()
        maps["largest component"] = largest_component(output.probability)
        maps["flip averaging, largest component"] = largest_component(maps["flip averaging"])
    return maps


@torch.no_grad()
def scores(study: Path, run: str, shift: str | None = None, base: str | None = None) -> pd.DataFrame:
    """A row for each test case, and a column of Dice for each way to make its mask. `base` replaces the run's."""
    weights = runs.read_record(study / "runs" / run)["weights_sha256"][:8]
    kept = study / "scores" / f"{run} {weights} {shift or base or 'unchanged'}.csv"
    if not kept.exists():
        torch.manual_seed(0)
        table = run.partition("-")[0]
        table = table if (study / f"{table}.csv").exists() else "fold0"
        cases = [case for case in fapr.read_cases(study / f"{table}.csv") if case.split == "test"]
        model, frames = fapr.load(study / "runs" / run), []
        model.base = fapr.bases.open_base(study / base) if base else model.base
        for start in range(0, len(cases), BATCH):
            batch = cases[start : start + BATCH]
            images, truth = (torch.stack([*map(load, batch)]).float() for load in (data.load_image, data.load_truth))
            images, truth = SHIFTS[shift](images, truth) if shift else (images, truth)
            maps = masks_of(model, images, free=not shift and "-" not in run and not run.startswith("seed"))
            about = {"group": [case.group for case in batch]}
            frames.append(pd.DataFrame(about | {name: metrics.dice(mask, truth) for name, mask in maps.items()}))
        kept.parent.mkdir(exist_ok=True)
        pd.concat(frames).to_csv(kept, index=False)
    return pd.read_csv(kept)


def summary(lesions: pd.DataFrame) -> dict:
    """In Dice points. The strata are by the base's Dice."""
    strata = metrics.strata(lesions.base)
    rows = {"cases": {"lesions": len(lesions)} | {k: int(v.sum()) for k, v in strata.items()}}
    for name in lesions.columns.drop("group"):
        dice, change = 100 * lesions[name], 100 * (lesions[name] - lesions.base)
        interval = metrics.paired_interval(change / 100, lesions.group)._asdict()
        row = {"dice": dice.mean()} | {end: 100 * value for end, value in interval.items()}
        row |= {stratum: (dice if name == "base" else change)[chosen].mean() for stratum, chosen in strata.items()}
        row |= {"up 10": (change > 10).sum(), "down 10": (change < -10).sum()}
        rows[name] = {key: round(float(value), 2) for key, value in row.items()}
    return rows


def verdict(run: Path) -> dict:
    report = runs.read_record(run)["report"]
    return report | {"history": None, "minutes": round(sum(row["seconds"] for row in report["history"]) / 60, 1)}


def main(study: Path, out: Path) -> None:
    done = sorted(path.parent.name for path in study.glob("runs/*/run.json"))
    results = {run: summary(scores(study, run)) | {"validation": verdict(study / "runs" / run)} for run in done}
    if {*FOLDS, *(f"{fold}-threshold" for fold in FOLDS)} <= {*done}:
        thresholded = [scores(study, f"{fold}-threshold")["before the verdict"] for fold in FOLDS]
        table = pd.concat([scores(study, fold).assign(threshold=t) for fold, t in zip(FOLDS, thresholded, strict=True)])
        results["cross-validation"] = summary(table)
        tuned_on = pd.concat([pd.read_csv(study / f"{fold}.csv") for fold in TUNING_FOLDS]).query("split == 'val'")
        results["cross-validation, untouched by tuning"] = summary(table[~table.group.isin(tuned_on.group)])
        results["cross-validation against"] = {
            name: [round(100 * end, 2) for end in metrics.paired_interval(table.run - table[name], table.group)]
            for name in ("threshold", "flip averaging", "largest component", "flip averaging, largest component")
        }
    if "fold0" in done:
        results |= {f"fold0, {shift}": summary(scores(study, "fold0", shift)) for shift in SHIFTS}
    if "fp32" in done:
        for base in (path.parent for path in study.glob("base0-*/training.json")):
            validation = {"base_dice": pd.read_csv(base / "history.csv").val_dice.max()}
            results[f"fp32, {base.name}"] = summary(scores(study, "fp32", base=base.name)) | {"validation": validation}
    out.write_text(json.dumps(dict(sorted(results.items())), indent=1) + "\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
