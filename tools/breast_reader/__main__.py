"""python -m tools.breast_reader build DATA WORK, or: faithful DATA. Repeat a build to go on after an interruption."""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch

import fapr_fast as fapr
from fapr_fast.readers import READY_MADE, from_packed
from fapr_fast.training import train_base
from tools.breast_reader import scoring
from tools.breast_reader.finishing import finish
from tools.breast_reader.sets import scans_of
from tools.breast_reader.teaching import teach

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results" / "ready.json"
# How often each data set's lesions come in an epoch, and each epoch's side. The second stage goes on from the first.
LEFT_OUT = {"busi": 2, "thyroid": 1}, (140, 140, 140, 168, 196)
SHIPPED = {"busi": 1, "breast": 3, "thyroid": 0.3}, (140, 140, 140, 168, 196)
# The rival is a second U-Net by the base's own recipe.
RIVAL = {"epochs": 26, "warmup": 0.3, "weight_decay": 0.01, "decoupled_decay": True, "precision": "bf16"}


def build(data: Path, work: Path) -> dict[str, Any]:
    teach(data, work / "left_out", *LEFT_OUT, start=None)
    teach(data, work / "shipped", *SHIPPED, start=work / "left_out")
    lesions, encoder = fapr.read_cases(data / "busi256/lesions.csv"), {"encoder": "tu-resnet18", "pretrained": True}
    train_base(lesions, "unet", work / "second_unet", options=encoder, resume=True, **RIVAL)
    pack_both(data, work)
    figures = score(data, work, work / "second_unet")
    RESULTS.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")
    return figures


@torch.no_grad()
def pack_both(data: Path, work: Path) -> None:
    # Only the first reader can show how sure to be at a new hospital, so the second takes its calibration.
    confidence = finish(data, work / "left_out", list(LEFT_OUT[0]), work / "left_out.safetensors", None)
    finish(data, work / "shipped", list(SHIPPED[0]), work / "shipped.safetensors", confidence)
    shutil.copyfile(work / "shipped.safetensors", READY_MADE["breast"])


@torch.no_grad()
def score(data: Path, work: Path, rival: Path | None) -> dict[str, Any]:
    shipped, left_out = fapr.ready(), from_packed(fapr.bases.PredictionsBase(), work / "left_out.safetensors").eval()
    left_out.consensus.least_presence.zero_()
    tests = {name: scans_of(data, source, "test") for name, source in (("BUSI", "busi"), ("BrEaST", "breast"))}
    whole = scans_of(data, "breast", "train", "val", "test")
    return {
        "left out": {
            "BrEaST, all": scoring.on_lesions(left_out, data, whole, rival),
            "BrEaST, test": scoring.on_lesions(left_out, data, tests["BrEaST"], rival),
        },
        "shipped": {
            **{f"{name}, test": scoring.on_lesions(shipped, data, scans, rival) for name, scans in tests.items()},
            **{f"{name}, strained": scoring.under_strain(shipped, data, scans) for name, scans in tests.items()},
            "flagged": scoring.flags(shipped, data),
            "cleared": scoring.clearing(fapr.ready(clear=True), data),
            "low precision": faithful(data),
        },
    }


@torch.no_grad()
def faithful(data: Path) -> dict[str, Any]:
    return scoring.faithfulness(fapr.ready(), fapr.ready(precision="fp32"), data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for job, folders in ((build, ("data", "work")), (faithful, ("data",))):
        command = commands.add_parser(job.__name__)
        command.set_defaults(job=job)
        for folder in folders:
            command.add_argument(folder, type=Path)
    arguments = vars(parser.parse_args())
    print(json.dumps(arguments.pop("job")(**arguments), indent=1))
