"""What the GPU check times. Each job is a list of contenders that one process prepares."""

import copy
import importlib
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fapr_fast as fapr
from benchmarks.workloads import PYRAMIDS, PlainRepair, lesion_maps, open_repair, repair_inputs
from fapr_fast.data import load_image
from fapr_fast.data.phantoms import write_phantoms


class Setting(NamedTuple):
    device: str
    side: int
    batches: tuple[int, ...]
    models: tuple[tuple[str, str], ...]
    compiler: dict[str, Any]  # the peer's arguments to torch.compile

    @property
    def own_options(self) -> dict[str, Any]:
        """Our defaults on a GPU, and what is quick at toy size."""
        return {} if self.device == "cuda" else self.compiler


class Contender(NamedTuple):
    workload: str
    name: str
    call: Callable[[], Any]
    expected: Tensor | None = None  # of the first sample
    tf32: bool = True
    captured: bool = False  # time it inside a CUDA graph too, which leaves the host out
    profiled: bool = False
    floor_bytes: int = 0
    floor_flops: float = 0
    result_bytes: int = 0  # gradients of the weights, which are not activations


def default_job(setting: Setting) -> Iterator[Contender | dict[str, Any]]:
    """The default preset on U-KAN: a short fit on phantoms, from random weights, and then scan to mask."""
    torch.manual_seed(0)
    toy = setting.device == "cpu"
    base = fapr.attach(fapr.bases.UKAN((8, 8, 8)) if toy else fapr.bases.UKAN(), size=setting.side)
    model = fapr.FAPR(base, reader={"side": 56, "depth": 1, "width": 64} if toy else None)
    with tempfile.TemporaryDirectory() as folder:
        cases = fapr.read_cases(write_phantoms(Path(folder, "scans"), 16 if toy else 64, setting.side, seed=0))
        images = torch.stack([load_image(case) for case in cases[: max(setting.batches)]])
        start = time.perf_counter()
        fapr.fit(model, cases, epochs=2, epoch_scans=0, pretrained="", device=setting.device, progress=False)
    seconds = time.perf_counter() - start
    yield {"workload": f"default, fit on {len(cases)} scans", "contender": "fapr_fast", "seconds": seconds}

    model.accepted, model.route, model.precision = True, "all", "fp32"
    with torch.no_grad():
        expected = model(images[:1]).probability.to(setting.device)
    model, images = model.to(setting.device), images.to(setting.device)
    for name in "fapr_fast", "fapr_fast compiled":
        if name.endswith("compiled"):
            model.compile(**setting.own_options)
        for batch in setting.batches:
            call = torch.no_grad()(lambda scans=images[:batch]: model(scans).probability)
            yield Contender(f"default, batch {batch}", name, call, expected)


def repair_flops(repair: fapr.Repair, batch: int, side: int) -> float:
    """Of two decoders' convolutions, with the doubled channels multiplied at low resolution."""
    total, below = 0.0, repair.channels[-1]
    for depth, level in zip(range(len(repair.channels) - 1, -1, -1), repair.complete.decoder.levels, strict=True):
        width = level.conv1.out_channels
        total += 18 * width * (side >> depth) ** 2 * (below / 4 + level.conv1.in_channels - below + width)
        below = width
    return 2 * batch * total


def repair_job(setting: Setting, preset: str, pyramid: str, batch: int, mode: str, side: str) -> Iterator[Contender]:
    """`mode` is tf32, fp32 (TF32 off), bf16 or training (TF32). Inputs are channels-last, as the peers prefer."""
    dtype, trains = torch.bfloat16 if mode == "bf16" else torch.float32, mode == "training"
    repair = open_repair(PYRAMIDS[pyramid], preset).to(setting.device, dtype)
    mask, features = repair_inputs(repair.channels, batch, (setting.side, setting.side), setting.device)
    mask, features = mask.to(dtype), [feature.to(dtype, memory_format=torch.channels_last) for feature in features]
    plain = PlainRepair(repair).to(memory_format=torch.channels_last)
    with torch.no_grad():
        expected = PlainRepair(repair).double()(*(tensor[:1].double() for tensor in (mask, *features)))[0]

    def contender(name: str, model: Any, *arguments: Any) -> Contender:
        weights = [weight for key, weight in model.named_parameters() if "recover" not in key]

        def call() -> Tensor:
            if name == "torch.compile":
                torch.compiler.cudagraph_mark_step_begin()
            with torch.set_grad_enabled(trains):
                result = model(*arguments)[0]
                if trains:
                    torch.autograd.grad(result, weights, mask)
            return result

        flops = repair_flops(repair, batch, setting.side) * (3 if trains else 1)
        gradients = trains * sum(weight.nbytes for weight in weights)
        workload = f"Repair {preset} {pyramid} {mode} batch {batch}"
        return Contender(workload, name, call, expected, mode != "fp32", floor_flops=flops, result_bytes=gradients)

    if side == "peer":
        yield contender("torch.compile", torch.compile(plain.eval(), **setting.compiler), mask, *features)
        return
    compiled = copy.deepcopy(repair)
    compiled.compile(**setting.own_options)
    yield contender("eager", plain, mask, *features)
    yield contender("fapr_fast", repair, mask, features)
    yield contender("fapr_fast compiled", compiled, mask, features)._replace(profiled=True)


def op_job(setting: Setting, batch: int, name: str) -> Iterator[Contender]:
    """FP32 ops at the shapes of the paper preset's two finest levels."""
    side, random = setting.side, partial(torch.randn, device=setting.device)
    masks = [lesion_maps(batch, (side, side), seed).to(setting.device) for seed in range(3)]

    def maps(channels: int, size: int) -> Tensor:
        return random(batch, channels, size, size).to(memory_format=torch.channels_last)

    arguments: dict[str, tuple[Any, ...]] = {
        "context": (masks[0],),
        "gated_update": (*masks, random(batch).sigmoid()),
        "group_norm_gelu": (maps(32, side), 8, random(32), random(32)),
        "upsample_conv": (maps(96, side // 4), maps(16, side // 2), random(48, 112, 3, 3)),
        "corrupt": (masks[0].round(), 0),
        "descriptors": (masks[0], masks[1]),
    }
    module, given = importlib.import_module(f"fapr_fast.ops.{name}"), arguments[name]
    # The peers of `corrupt` get its random draws for free.
    plain_arguments = (given[0], module.draw_plan(*given)) if name == "corrupt" else given
    expected = module.definition(*plain_arguments)
    moved = sum(tensor.nbytes for tensor in (*given, expected) if isinstance(tensor, Tensor))
    contender = partial(Contender, f"{name} batch {batch}", expected=expected[:1], floor_bytes=moved)
    compiled = torch.compile(module.definition, **without_graphs(setting.compiler))
    yield contender("eager", partial(module.definition, *plain_arguments))
    # The definition of `descriptors` loops until its labels settle, which no graph can hold.
    yield contender("torch.compile", partial(compiled, *plain_arguments), captured=name != "descriptors")
    yield contender("fapr_fast", partial(getattr(module, name), *given), captured=True, profiled=True)


def without_graphs(compiler: dict[str, Any]) -> dict[str, Any]:
    """Single ops go into the check's own graph, which spares the peer a copy of its inputs."""
    return compiler | ({"options": compiler["options"] | {"triton.cudagraphs": False}} if "options" in compiler else {})


def jobs(setting: Setting, modes: list[str]) -> dict[str, Callable[[], Iterator[Any]]]:
    """By name. The peers of `Repair` come last, since they take longest to compile."""
    found = {"default": partial(default_job, setting)}
    for name, batch in product(fapr.ops.__all__, setting.batches):
        found[f"ops-{name}-{batch}"] = partial(op_job, setting, batch, name)
    for side, mode, model, batch in product(("ours", "peer"), modes, setting.models, setting.batches):
        found[f"{side}-{mode}-{'-'.join(model)}-{batch}"] = partial(repair_job, setting, *model, batch, mode, side)
    return found
