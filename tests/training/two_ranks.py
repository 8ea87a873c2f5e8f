"""Run by torchrun: fits with every sample routed to the miss stage on rank 0, and none on rank 1; then a reader."""

import os
import sys
from pathlib import Path

import torch
import toy
from safetensors.torch import save_file

import fapr_fast as fapr
from fapr_fast.training import tasks

rank, table, folder = int(os.environ["RANK"]), sys.argv[1], Path(sys.argv[2])
tasks.gross_miss = lambda prior, truth, recipe: torch.full((len(prior),), rank == 0)
model = toy.model()
# Twelve training cases make a last batch with fewer scans than processes.
settings = {"epochs": 2, "router_epochs": 1, "batch_size": 11, "replay_below": 0}
fapr.fit(model, fapr.read_cases(table), folder / "run", device="cpu", **settings)
save_file(model.state_dict(), folder / f"rank{rank}.safetensors")

model = toy.reader_model()
fapr.fit(model, fapr.read_cases(table), device="cpu", epochs=2, progress=False, **toy.FROM_SCRATCH)
save_file(model.state_dict(), folder / f"reader{rank}.safetensors")
