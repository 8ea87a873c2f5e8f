"""Go on training a base itself, at 256x256: python -m benchmarks.methods.fine_tune CASES BASE OUT EPOCHS [RATE]

BASE is a folder from segmentation_models_pytorch or `train-base`, and so is OUT. Repeat the command to go on after an
interruption.
"""

import json
import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path

import torch

import fapr_fast as fapr
from fapr_fast.bases.networks.folder import CONFIG, TRAINING_RECORD, WEIGHTS, Network, save_weights
from fapr_fast.training.base_network import RECIPE, NetworkTask
from fapr_fast.training.checkpoint import Checkpoint
from fapr_fast.training.dataset import Dataset
from fapr_fast.training.history import write_history
from fapr_fast.training.loop import Loop
from fapr_fast.training.recipe import Recipe
from fapr_fast.training.session import open_session

SIZE = 256
FINE_TUNING = Recipe(**RECIPE, warmup=0.1, weight_decay=0.01, decoupled_decay=True, precision="auto")


def main(cases: str, base: str, out: str, epochs: str, rate: str = "2e-4") -> None:
    checkpoint = Checkpoint(out, "history.csv", resume=True)
    if checkpoint.finished:
        return
    recipe = replace(FINE_TUNING, epochs=int(epochs), learning_rate=float(rate))
    config = json.loads((Path(base) / CONFIG).read_bytes())
    network = Network(fapr.bases.open_base(base).network.requires_grad_(), {"preprocess": "imagenet"} | config)
    with open_session(recipe, torch.device("cpu"), progress=True) as session, closing(Dataset(session)) as dataset:
        dataset.read(fapr.read_cases(cases), (SIZE, SIZE))
        checkpoint.begin(asdict(session.recipe) | {"cases": dataset.digest.hexdigest()}, session.recipe)
        task = NetworkTask(network).to(memory_format=torch.channels_last)
        history = Loop(task, dataset, dataset.train, checkpoint).run()
    with checkpoint.publishing() as folder:
        save_weights(network.model.to(memory_format=torch.contiguous_format), folder / WEIGHTS)
        resized = {key: SIZE if key == "size" else value for key, value in config.items()}
        for name, record in (CONFIG, resized), (TRAINING_RECORD, {"recipe": asdict(recipe), "cases": dataset.splits}):
            (folder / name).write_text(json.dumps(record, indent=2), encoding="utf-8")
        write_history(history, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
