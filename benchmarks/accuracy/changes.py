"""Real per-case changes in Dice, for the calibration tests: python benchmarks/accuracy/changes.py DATA OUT.json RUN...

DATA holds busi256, breast256 and unet_resnet18_busi. Each RUN, and each free baseline, is scored on the lesions that
neither it nor the base was trained on.
"""

import json
import sys
from pathlib import Path

import torch

import fapr_fast as fapr
from fapr_fast import data, metrics, runs


@torch.no_grad()
def changes(model, cases: list[data.Case]) -> dict[str, list[list[float]]]:
    """In each split, a list of changes for each group."""
    splits: dict[str, dict[str, list[float]]] = {}
    for case in cases:
        steps, truth = model(data.load_image(case)[None]).steps, data.load_truth(case)
        change = metrics.dice(steps[-1], truth) - metrics.dice(steps[0], truth)
        splits.setdefault(case.split, {}).setdefault(case.group, []).append(round(change.item(), 3))
    return {split: list(groups.values()) for split, groups in sorted(splits.items())}


def main(root: Path, out: Path, *folders: Path) -> None:
    base = fapr.bases.open_base(root / "unet_resnet18_busi")
    free = fapr.baselines.FlipAverage, fapr.baselines.LargestComponent
    repairs = {method.name: (method(base).eval(), {}) for method in free}
    repairs |= {run.name: (fapr.load(run), runs.development_cases(run)) for run in folders}
    lines = []
    for name, (model, used) in repairs.items():
        for source in ("busi", "breast"):
            cases = fapr.read_cases(root / f"{source}256/lesions.csv")
            unseen = [c for c in cases if c.split != "train" or (source == "breast" and c.name not in used)]
            lines.append(f'"{name} on {source}": {json.dumps(changes(model, unseen), separators=(",", ":"))}')
    out.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
