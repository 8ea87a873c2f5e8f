"""The default repair on real scans, from image to mask, beside every peer. The implementations take turns.

python -m benchmarks.default NAME CASES RUN OUT.json [--base FOLDER | --masks-only | --tuned-copy | --doors]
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
from benchmarks.default import doors
from benchmarks.default.machine import describe_machine
from benchmarks.default.plain import First, Second, image_to_mask
from benchmarks.default.runtimes import FP32_PEERS, PEERS, Network, worth_timing
from benchmarks.default.tables import EXACT, OURS
from fapr_fast.repair.confidence import soft_dice
from fapr_fast.repair.reader.tuned import tuned_copy

TIMED_SCANS, PREDICTED_SCANS, CALIBRATION_SCANS = 8, 24, 32
FASTEST_PEERS = ("ONNX Runtime", "OpenVINO FP32", "OpenVINO", "OpenVINO int8")


def open_model(options):
    """The run's reader, vote and routing threshold, on another base if one is given, and the model base."""
    model = fapr.load(options.run)
    network = fapr.bases.open_base(options.base) if options.base else model.base
    if options.base or options.masks_only:
        state, model = model.own_state(), fapr.FAPR(fapr.bases.PredictionsBase() if options.masks_only else network)
        model.load_own_state(state)
    if options.tuned_copy:
        model.consensus.tuned_copy = tuned_copy(network)
    model.accepted = True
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
    # Networks that several rows share are converted once.
    second_stem = stem if options.masks_only or options.tuned_copy else options.cache / "second"
    first_stem = stem if options.base else options.cache / "first"
    second = Network(Second(model).eval(), pairs, second_stem, True)
    first = None if options.masks_only else Network(First(model).eval(), [(x,) for x, _ in pairs], first_stem, False)
    found = {OURS: functools.partial(ours, model, "auto"), EXACT: functools.partial(ours, model, "fp32")}
    for name in options.peers:
        networks = first and PEERS[name](first), PEERS[name](second)
        found[name] = functools.partial(image_to_mask, *networks, model.consensus.read_below.item())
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

    return {name: {"agreement": dice(own, masks[EXACT]), "dice": dice(own, truth)} for name, own in masks.items()}


def take_turns(jobs, scans, rounds):
    """Each round's milliseconds a scan, after one that is not counted."""
    times = {name: [] for name in jobs}
    for _ in range(1 + rounds):
        for name, job in jobs.items():
            time.sleep(0.05)  # the last implementation's threads stop spinning
            start = time.perf_counter()
            job()
            times[name].append(round(1e3 * (time.perf_counter() - start) / scans, 2))
    return {name: own[1:] for name, own in times.items()}


def time_batches(functions, images, predictions, batch, read_all, rounds):
    arguments = images, predictions, batch, read_all
    jobs = {name: functools.partial(in_batches, function, *arguments) for name, function in functions.items()}
    return take_turns(jobs, len(images), rounds)


def time_rows(functions, scans, options):
    routes = {"every scan read": True} | ({} if options.masks_only else {"routed": False})
    times = {
        f"{route}, batch {batch}": time_batches(functions, *scans, batch, read_all, options.rounds)
        for route, read_all in routes.items()
        for batch in options.batches
    }
    fastest = {name: function for name, function in functions.items() if name in (OURS, *FASTEST_PEERS)}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            times["every scan read, batch 1, one core busy"] = time_batches(fastest, *scans, 1, True, options.rounds)
        finally:
            busy.kill()
    return times


def time_doors(model, functions, scans, images, rounds):
    peers = {name: function for name, function in functions.items() if name in FASTEST_PEERS}
    own = {OURS: functools.partial(ours, doors.on_own_code(model), "auto")}
    times = {"a user's own code, routed, batch 1": time_batches(own | peers, *scans, 1, False, rounds)}
    model.precision = model.route = "auto"
    with tempfile.TemporaryDirectory() as folder:
        for name, source in doors.write_inputs(images, Path(folder)).items():
            times[f"`predict` on {name}"] = take_turns(doors.predictors(model, peers, source), len(images), rounds)
    model.route = "all"
    costs = {"memory": doors.memory(model, images), "packing_seconds": doors.packing_seconds(model, images)}
    return {"milliseconds": times, **costs}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    for name in ("cases", "run", "out"):
        parser.add_argument(name, type=Path)
    row = parser.add_mutually_exclusive_group()
    row.add_argument("--base", help="a base folder to put in place of the run's")
    row.add_argument("--masks-only", action="store_true", help="repair the base's saved probabilities")
    row.add_argument("--tuned-copy", action="store_true", help="add a copy of the base, as a fit on a small set does")
    row.add_argument("--doors", action="store_true", help="time own code and predict, and measure memory and packing")
    parser.add_argument("--cache", type=Path, required=True, help="for the peers' converted models; one for each run")
    parser.add_argument("--peers", nargs="*", default=worth_timing(), choices=PEERS)
    parser.add_argument("--batches", nargs="*", type=int, default=[1, 8])
    parser.add_argument("--rounds", type=int, default=3, help="0 only fills the cache")
    return parser.parse_args()


def spread_over(scores, count):
    """Scans at even ranks of the base's sureness, so that about the usual share of them is routed."""
    return scores.argsort()[((torch.arange(count) + 0.5) * len(scores) / count).long()]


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

    sureness = soft_dice(torch.from_numpy(predictions))
    timed, routed = spread_over(sureness, TIMED_SCANS), model.consensus.is_unsure(sureness).float()
    scans = images[timed], predictions[timed]
    if not options.rounds:
        for batch in options.batches:
            time_batches(functions, *scans, batch, True, 0)
        return
    record = {"name": options.name, "machine": describe_machine(), "scans": len(images)}
    record["routed"] = {"all": routed.mean().item(), "timed": routed[timed].mean().item()}
    if options.doors:
        record |= time_doors(model, functions, scans, images[spread_over(sureness, PREDICTED_SCANS)], options.rounds)
    else:
        exact = {name: function for name, function in functions.items() if name in (EXACT, *FP32_PEERS)}
        for name, figures in fidelity(exact, scans[0], truth[timed], scans[1]).items():
            assert figures["agreement"] > 99.9, f"{name} gives other masks: {figures}"
        record["milliseconds"] = time_rows(functions, scans, options)
        rounding = {name: function for name, function in functions.items() if name not in FP32_PEERS}
        record["fidelity"] = fidelity(rounding, images, truth, predictions)
    for name, results in record["milliseconds"].items():
        print(name, {peer: statistics.median(rounds) for peer, rounds in results.items()})
    options.out.write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
