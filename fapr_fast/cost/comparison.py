"""FAPR and the baselines on one base, each measured the same way."""

import copy
import importlib.metadata
import math
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from tqdm import tqdm

from fapr_fast import baselines
from fapr_fast.bases import Base, BaseOutput
from fapr_fast.cost.flops import Macs, count_executed, count_macs, count_nominal
from fapr_fast.cost.footprint import check_options
from fapr_fast.cost.measurement import measure
from fapr_fast.cost.report import Report, Row
from fapr_fast.data.phantoms import phantom
from fapr_fast.ops.backends import reference
from fapr_fast.ops.checks import check_count
from fapr_fast.repair.fapr import FAPR
from fapr_fast.repair.method import Method
from fapr_fast.repair.result import Refined

METHODS = (FAPR.name, *baselines.METHODS)
PAPER_SIZE = 256
# CausalBridgeNet's resolution is unpublished and decides its cost, so every comparison shows three.
STRIDES = (4, 2, 1)


class BaseAlone(Method):
    name = "base"
    reads_features = False

    def refine(self, images: Tensor, output: BaseOutput) -> Refined:
        return Refined((output.probability,))


def compare(
    subject: Method | Base,
    methods: Sequence[str] | None = None,
    modes: Sequence[str] = ("default",),
    preset: str = "paper",
    batch: int = 1,
    device: str = "cpu",
    miss_rate: float | None = None,
    seconds: float = 2.0,
) -> Report:
    """Measure the base and `methods` (by default all that suit it) in each of `modes`, from scan to mask.

    `subject` is a fitted model or a base. Whatever it does not supply is built untrained, in `preset`. The scans
    have the base's working size, or 256x256 if it has none. `miss_rate` is the share of scans that take FAPR's
    optional route: the miss stage, by default at the paper's rate, or the reader, by default always.
    """
    for mode in modes:
        check_options(mode, seconds)
    check_count("batch", batch, 1)
    if miss_rate is not None and not 0 <= miss_rate <= 1:
        raise ValueError(f"the miss rate must lie between 0 and 1, got {miss_rate}")
    hardware = _describe(device)
    subject = copy.deepcopy(subject)
    base = subject.base if isinstance(subject, Method) else subject
    alone = BaseAlone(base)
    shape = base.size or (PAPER_SIZE, PAPER_SIZE)
    images, masks = (torch.stack(parts) for parts in zip(*(phantom(seed, shape) for seed in range(batch)), strict=True))
    inputs = [tensor.to(device, torch.float32) for tensor in ((images, masks) if base.needs_prediction else (images,))]
    # Built first, so that a wrong name or a missing extra fails before minutes of measuring.
    models = [(alone.name, alone), *_models(subject, base, methods, preset, shape)]

    optional = next((model.optional_route for _, model in models if model.optional_route), None)
    low_precision = [label for label, model in models if model.eval().takes_low_precision(inputs[0])]

    rows: list[Row] = []
    base_macs = count_macs(alone.to(device), *inputs)
    for label, model in tqdm(models, "measuring", leave=False, disable=None):
        for route in _routes(model.to(device)):
            macs = base_macs if model is alone else _count(model, inputs, base_macs)
            for mode in modes:
                cost = measure(model, *inputs, mode=mode, seconds=seconds, macs=macs)
                rows.append(Row(model.name, label, mode, route, cost))
        model.cpu()
    conditions = {
        "base": base.describe(),
        "input": list(images.shape),
        "route": optional and optional.name,
        "miss_rate": optional.usual_share if optional and miss_rate is None else miss_rate,
        "miss_rate_is_assumed": miss_rate is None,
        "low_precision": low_precision,
        "hardware": hardware,
        "versions": {"torch": str(torch.__version__), "fvcore": importlib.metadata.version("fvcore")},
    }
    return Report(conditions, rows)


def _models(
    subject: Any, base: Base, methods: Sequence[str] | None, preset: str, working: Sequence[int]
) -> Iterator[tuple[str, Method]]:
    if methods is None:
        methods = [name for name in METHODS if not (base.needs_prediction and name == baselines.FlipAverage.name)]
    baseline_preset = preset if preset == "paper" else "compact"
    fitted = subject.name if isinstance(subject, Method) else None
    if fitted:
        yield f"{fitted} (fitted)", subject
    for name in dict.fromkeys(methods):
        if name not in METHODS:
            raise ValueError(f"unknown method {name!r}: choose from {', '.join(METHODS)}")
        if name == baselines.CausalBridgeNet.name:
            for stride in STRIDES:
                resolution = "x".join(str(math.ceil(side / stride)) for side in working)
                yield f"{name} {resolution}", baselines.CausalBridgeNet(base, baseline_preset, stride=stride)
        elif name == fitted:
            continue
        elif name == FAPR.name:
            yield f"{name} {preset}", FAPR(base, preset)
        elif name == baselines.SegRefiner.name:
            yield name, baselines.SegRefiner(base, baseline_preset)
        else:
            yield name, baselines.METHODS[name](base)


def _routes(model: Method) -> Iterator[str | None]:
    """Force each way that a scan can take through the model, and name it."""
    if model.optional_route is None:
        yield None
        return
    for route in "skipped", "taken":
        model.force_route(route == "taken")
        yield route


class _Refinement(nn.Module):
    def __init__(self, model: Method) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, output: BaseOutput) -> Refined:
        return self.model.refine(images, output)


@torch.no_grad()
def _count(model: Method, inputs: Sequence[Tensor], base: Macs) -> Macs:
    if not isinstance(model, baselines.CausalBridgeNet | baselines.SegRefiner):
        return count_macs(model, *inputs)
    # These take up to a minute a call, so only fvcore runs them. With no fused op or branch, shapes tell the rest.
    refinement, arguments = _Refinement(model), (inputs[0], model.base_output(*inputs))
    shapes = tree_map(lambda tensor: tensor.to("meta"), arguments)
    with reference():
        plain = count_executed(copy.deepcopy(refinement).to("meta"), *shapes)
    return base.plus(Macs(count_nominal(refinement, *arguments), plain.macs, *plain))


def _describe(device: str) -> str:
    kind, _, index = device.partition(":")
    if kind == "cuda" and index in ("", *map(str, range(torch.cuda.device_count()))) and torch.cuda.is_available():
        return torch.cuda.get_device_name(device)
    if device != "cpu":
        raise ValueError(f"there is no device {device!r} to measure on: choose cpu or, with a GPU, cuda")
    facts = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    name = facts.partition("model name")[2].partition("\n")[0].strip("\t :") or platform.processor()
    return f"{name or 'CPU'}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
