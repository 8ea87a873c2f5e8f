"""The default repair on real scans, from image to mask, beside every peer. The implementations take turns.

python -m benchmarks.default NAME CASES RUN OUT.json [--base FOLDER] [--masks-only] [--cache FOLDER]
"""

import argparse
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import fapr_fast as fapr
from benchmarks.default.plain import First, Second, image_to_mask
from benchmarks.default.runtimes import FP32_PEERS, PEERS, Network
from benchmarks.default.machine import describe_machine
from fapr_fast import runs
from fapr_fast.repair.confidence import soft_dice

TIMED_SCANS, CALIBRATION_SCANS, ROUNDS = 8, 48, 5
OURS = {"fapr_fast": "auto", "fapr_fast FP32": "fp32"}
BUSY_PEERS = ("ONNX Runtime", "OpenVINO", "OpenVINO int8")


def open_model(options):
    """The run's reader, vote and routing threshold, on another base if one is given, and the model base."""
    model = fapr.load(options.run)
    network = fapr.bases.open_base(options.base) if options.base else model.base
    if options.base or options.masks_only:
        state, model = runs.own_state(model), fapr.FAPR(fapr.bases.PredictionsBase() if options.masks_only else network)
        model.load_state_dict(state, strict=False)
    model.calibration.faithful.fill_(True)  # which is measured here
    return model.eval(), network


def scans_of(cases, network):
    """Images, true masks, and the base's probabilities and logits."""
    images, truth = (torch.stack(list(map(load, cases))) for load in (fapr.data.load_image, fapr.data.load_truth))
    return images.numpy(), truth, *(maps.numpy() for maps in network.mask_only(images)[:2])


def ours(model, precision, images, prediction, read_all):
    model.precision, model.route = precision, "all" if read_all else "auto"
    given = [torch.from_numpy(prediction)] if model.base.needs_prediction else []
    return model(torch.from_numpy(images), *given).mask.numpy()


def implementations(model, training, options):
    """{name: function of images, predictions and whether to read every scan}."""
    images, _, probability, logits = training
    given = probability if options.masks_only else logits
    stem = options.cache / "".join(filter(str.isalnum, options.name))
    pairs = list(zip(images[:, None], given[:, None], strict=True))
    # The second network is the same for every model base.
    second = Network(Second(model).eval(), pairs, stem if options.masks_only else options.cache / "second", True)
    first = None if options.masks_only else Network(First(model).eval(), [(x,) for x, _ in pairs], stem, False)
    found = {name: functools.partial(ours, model, precision) for name, precision in OURS.items()}
    for name in options.peers:
        found[name] = functools.partial(image_to_mask, first and PEERS[name](first), PEERS[name](second))
    return found


def in_batches(function, images, predictions, batch, read_all):
    starts = range(0, len(images), batch)
    return [function(images[at : at + batch], predictions[at : at + batch], read_all) for at in starts]


def fidelity(functions, images, truth, predictions):
    """Each implementation's Dice with our FP32 masks and with the truth, reading every scan."""
    masks = {
        name: torch.from_numpy(np.concatenate(in_batches(function, images, predictions, 1, True)))
        for name, function in functions.items()
    }

    def dice(first, second):
        return 100 * fapr.metrics.dice(first, second).mean().item()

    return {
        name: {"agreement": dice(own, masks["fapr_fast FP32"]), "dice": dice(own, truth)} for name, own in masks.items()
    }


def take_turns(functions, images, predictions, batch, read_all, rounds):
    """Each round's milliseconds a scan."""
    times = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            time.sleep(0.02)  # the last implementation's threads stop spinning
            function(images[:1], predictions[:1], True)
            start = time.perf_counter()
            in_batches(function, images, predictions, batch, read_all)
            times[name].append(1e3 * (time.perf_counter() - start) / len(images))
    return times


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    for name in ("cases", "run", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--base", help="a base folder to put in place of the run's")
    parser.add_argument("--masks-only", action="store_true", help="repair the base's saved probabilities")
    parser.add_argument(
        "--cache", type=Path, default=Path(tempfile.gettempdir(), "fapr-peers"), help="one for each run"
    )
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=PEERS)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    return parser.parse_args()


@torch.no_grad()
def main():
    options = arguments()
    options.cache.mkdir(parents=True, exist_ok=True)
    torch.compiler.config.recompile_limit = 32
    (model, network), cases = open_model(options), fapr.read_cases(options.cases)
    training = [case for case in cases if case.split == "train"]
    training = scans_of(training[:: len(training) // CALIBRATION_SCANS], network)
    images, truth, predictions, _ = scans_of([case for case in cases if case.split == "test"], network)
    functions = implementations(model, training, options)

    # Evenly spread over the base's sureness, so that about the usual share of them is routed.
    sureness = soft_dice(torch.from_numpy(predictions))
    timed = sureness.argsort()[((torch.arange(TIMED_SCANS) + 0.5) * len(images) / TIMED_SCANS).long()]
    routed, scans = model.consensus.is_unsure(sureness).float(), (images[timed], predictions[timed])
    routes = {"every scan read": True} | ({} if options.masks_only else {"routed": False})
    workloads = {f"{route}, batch {batch}": (batch, read_all) for route, read_all in routes.items() for batch in (1, 8)}
    for workload in workloads.values():
        take_turns(functions, *scans, *workload, rounds=1)
    if not options.rounds:  # the caches are filled
        return

    times = {name: take_turns(functions, *scans, *workload, options.rounds) for name, workload in workloads.items()}
    crowded = {name: function for name, function in functions.items() if name in ("fapr_fast", *BUSY_PEERS)}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            times["every scan read, batch 1, one core busy"] = take_turns(crowded, *scans, 1, True, options.rounds)
        finally:
            busy.kill()
    for name, results in times.items():
        print(name, {peer: round(statistics.median(rounds), 1) for peer, rounds in results.items()}, flush=True)
    record = {
        "name": options.name,
        "machine": describe_machine(),
        "scans": len(images),
        "routed": {"all": routed.mean().item(), "timed": routed[timed].mean().item()},
        "fp32_peers": list(FP32_PEERS),
        "fidelity": fidelity(functions, images, truth, predictions),
        "milliseconds": times,
    }
    options.out.write_text(json.dumps(record))


if __name__ == "__main__":
    main()
