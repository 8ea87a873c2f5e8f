"""Writes readers.zip. Run it with the version of commit 7f2356c installed, the last to write format 1."""

import runpy
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fapr_fast as fapr
from fapr_fast import runs
from fapr_fast.data.phantoms import write_phantoms

HERE = Path(__file__).resolve().parent
toy = runpy.run_path(str(HERE.parent / "toy.py"))
SIZE = {"side": 28, "depth": 1, "width": 64}
SETTINGS = {"epochs": 2, "learning_rate": 1e-3, "device": "cpu", "progress": False, **toy["FROM_SCRATCH"]}


def thinned(tensor):
    """Mostly zeros, so that the archive is small."""
    kept = torch.arange(tensor.numel()).view(tensor.shape) % 211 == 0
    return (tensor * kept).bfloat16().float() if tensor.numel() > 1000 else tensor


def store(model, name, *inputs):
    for weight in model.consensus.reader.parameters():
        weight.copy_(thinned(weight))
    model.accepted = True
    runs.save(model, root / name)
    expected[name] = torch.cat(model(*inputs).states, 1)


root, expected = Path(tempfile.mkdtemp()), {}
cases = fapr.read_cases(write_phantoms(root / "phantoms", 10, 32, seed=1))
images = torch.stack([fapr.data.load_image(case) for case in cases[:2]])
torch.manual_seed(0)
with patch("fapr_fast.training.loop.Loop.validate", side_effect=[0.5, KeyboardInterrupt]), suppress(KeyboardInterrupt):
    fapr.fit(fapr.FAPR(toy["base"](), reader=SIZE), cases, root / "unfinished", **SETTINGS)
file = root / "unfinished.checkpoint" / "checkpoint.safetensors"
with safe_open(file, "pt") as stored:
    tensors, notes = {name: thinned(value).clone() for name, value in load_file(file).items()}, stored.metadata()
save_file(tensors, file, notes)

elsewhere = Path(tempfile.mkdtemp())
shutil.copytree(file.parent, elsewhere / "run.checkpoint")
model = fapr.FAPR(toy["base"](), reader=SIZE)
fapr.fit(model, cases, elsewhere / "run", resume=True, **SETTINGS)
with torch.no_grad():
    expected["unfinished"] = model(images).states[-1]
    store(model, "tuned", images)
    masks_only = fapr.FAPR(fapr.bases.PredictionsBase(32, (8, 8, 8)), reader=SIZE).eval()
    masks_only.consensus.reader.load_state_dict(model.consensus.reader.state_dict())
    masks_only.consensus.share.fill_(0.5)
    store(masks_only, "masks_only", images, (images < 0.3).float())
save_file(expected, root / "expected.safetensors")
shutil.make_archive(str(HERE / "readers"), "zip", root)
