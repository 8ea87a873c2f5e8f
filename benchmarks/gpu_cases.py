"""What the GPU check times. Each job is a list of contenders that one process prepares."""

import copy
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fapr_fast as fapr
from benchmarks.default.plain import First, Second
from benchmarks.workloads import PYRAMIDS, PlainRepair, lesion_maps, open_repair, repair_inputs


class Setting(NamedTuple):
    device: str
    side: int
    batches: tuple[int, ...]
    models: tuple[tuple[str, str], ...]
    compiler: dict[str, Any]  # the peer's arguments to torch.compile

    def own_options(self, trains: bool = False) -> dict[str, Any]:
        """What docs/gpu.md advises, or what is quick at toy size."""
        graphs = {"mode": "reduce-overhead"} if trains else {}
        return {"dynamic": False, **graphs} if self.device == "cuda" else self.compiler

    def peer_options(self, **changes: bool) -> dict[str, Any]:
        return self.compiler | ({"options": self.compiler["options"] | changes} if self.device == "cuda" else {})


class Contender(NamedTuple):
    workload: str
    name: str
    call: Callable[[], Any]
    expected: Tensor | None = None  # of the first sample
    tf32: bool = True
    searches: bool = True  # its first call times cuDNN's or the compiler's choices
    captured: bool = False  # time it inside a CUDA graph too, which leaves the host out
    profiled: bool = False
    floor_bytes: int = 0
    floor_flops: float = 0
    result_bytes: int = 0  # gradients of the weights, which are not activations


Job = Callable[[], Iterator[Contender]]
DEFAULT_MODES = {"cuda": ("tf32", "fp16"), "cpu": ("tf32",)}


def default_job(setting: Setting, batch: int, mode: str, side: str) -> Iterator[Contender]:
    """Scan to mask with a ResNet-18 U-Net, in tf32 or fp16. The weights are random, so every scan is read."""
    torch.manual_seed(0)
    base = fapr.attach(fapr.bases.build_network("unet").model, "imagenet", size=setting.side)
    model = fapr.FAPR(base, reader={"side": 56, "depth": 1, "width": 64} if setting.device == "cpu" else None).eval()
    model.consensus.share.fill_(0.5)
    model.route, images = "all", lesion_maps(batch, (setting.side, setting.side))
    expected = model(images[:1]).probability.to(setting.device)
    dtype = torch.float16 if mode == "fp16" else torch.float32
    model, images = model.to(setting.device, dtype, memory_format=torch.channels_last), images.to(setting.device, dtype)

    def contender(name: str, repair: Callable[[Tensor], Tensor]) -> Contender:
        return Contender(f"default {mode} batch {batch}", name, torch.no_grad()(partial(repair, images)), expected)

    if side == "peer":
        plain = PlainDefault(model).eval()
        yield contender("eager", fapr.reference()(plain))
        yield contender("torch.compile", fapr.reference()(torch.compile(plain, **setting.peer_options(freezing=True))))
        return
    compiled = copy.deepcopy(model)
    compiled.compile(**setting.own_options())
    yield contender("fapr_fast", lambda scans: model(scans).probability)
    yield contender("fapr_fast compiled", lambda scans: compiled(scans).probability)._replace(profiled=True)


class PlainDefault(torch.nn.Module):
    def __init__(self, model: fapr.FAPR) -> None:
        super().__init__()
        self.first, self.second = First(model), Second(model)

    def forward(self, images: Tensor) -> Tensor:
        return self.second(images, self.first(images)[1])[0]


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
        yield contender("eager", plain, mask, *features)
        yield contender(
            "torch.compile", torch.compile(plain.eval(), **setting.peer_options(freezing=not trains)), mask, *features
        )
        return
    compiled = copy.deepcopy(repair)
    compiled.compile(**setting.own_options(trains))
    yield contender("fapr_fast", repair, mask, features)._replace(searches=False)
    yield contender("fapr_fast compiled", compiled, mask, features)._replace(searches=False, profiled=True)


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
    # Single ops go into the check's own graph, which spares the peer a copy of its inputs.
    compiled = torch.compile(module.definition, **setting.peer_options(**{"triton.cudagraphs": False}))
    yield contender("eager", partial(module.definition, *plain_arguments))
    # The definition of `descriptors` loops until its labels settle, which no graph can hold.
    yield contender("torch.compile", partial(compiled, *plain_arguments), captured=name != "descriptors")
    yield contender("fapr_fast", partial(getattr(module, name), *given), searches=False, captured=True, profiled=True)


def jobs(setting: Setting, modes: list[str]) -> dict[str, Job]:
    """By name. What is quick to compile takes both batch sizes in one job."""
    found: dict[str, Job] = {}
    for side, mode, batch in product(("ours", "peer"), DEFAULT_MODES[setting.device], setting.batches):
        found[f"{side}-default-{mode}-{batch}"] = partial(default_job, setting, batch, mode, side)
    for mode, model in product(modes, setting.models):
        stem = "-".join((mode, *model))
        job = partial(repair_job, setting, *model, mode=mode)
        found[f"ours-{stem}"] = partial(at_each_batch, partial(job, side="ours"), setting.batches)
        found |= {f"peer-{stem}-{batch}": partial(job, batch, side="peer") for batch in setting.batches}
    for name in fapr.ops.__all__:
        found[f"ops-{name}"] = partial(at_each_batch, partial(op_job, setting, name=name), setting.batches)
    return found


def at_each_batch(job: Callable[[int], Iterator[Contender]], batches: tuple[int, ...]) -> Iterator[Contender]:
    return chain.from_iterable(map(job, batches))
