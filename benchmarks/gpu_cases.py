"""What the GPU check times. Each job is a list of contenders that one process prepares."""

import copy
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fapr_fast as fapr
from benchmarks.workloads import PYRAMIDS, PlainRepair, lesion_maps, open_repair, repair_inputs


class Setting(NamedTuple):
    device: str
    side: int
    batches: tuple[int, ...]
    models: tuple[tuple[str, str], ...]
    compiler: dict[str, Any]  # the peer's arguments to torch.compile


class Contender(NamedTuple):
    workload: str
    name: str
    call: Callable[[], Any]
    expected: Tensor | None = None  # of the first sample
    tf32: bool = True
    captured: bool = False  # time it inside a CUDA graph too, which leaves the host out
    floor_bytes: int = 0
    floor_flops: float = 0
    result_bytes: int = 0  # gradients of the weights, which are not activations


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
    compiled.compile(backend="aot_eager")  # the option applies to a CPU alone
    yield contender("eager", plain, mask, *features)
    yield contender("fapr_fast", repair, mask, features)
    yield contender("fapr_fast compiled", compiled, mask, features)


def op_job(setting: Setting, batch: int, *names: str) -> Iterator[Contender]:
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
    for name in names:
        module, given = importlib.import_module(f"fapr_fast.ops.{name}"), arguments[name]
        ours = partial(getattr(module, name), *given)
        # The peers of `corrupt` get its random draws for free.
        plain_arguments = (given[0], module.draw_plan(*given)) if name == "corrupt" else given
        expected = module.definition(*plain_arguments)
        moved = sum(tensor.nbytes for tensor in (*given, expected) if isinstance(tensor, Tensor))
        contender = partial(Contender, f"{name} batch {batch}", expected=expected[:1], floor_bytes=moved)
        # The definition of `descriptors` loops until its labels settle, which no graph can hold.
        graphable = name != "descriptors"
        compiled = torch.compile(module.definition, **without_graphs(setting.compiler))
        yield contender("fapr_fast", ours, captured=True)
        yield contender("eager", partial(module.definition, *plain_arguments))
        yield contender("torch.compile", partial(compiled, *plain_arguments), captured=graphable)


def without_graphs(compiler: dict[str, Any]) -> dict[str, Any]:
    """Single ops go into the check's own graph, which spares the peer a copy of its inputs."""
    return compiler | ({"options": compiler["options"] | {"triton.cudagraphs": False}} if "options" in compiler else {})


def jobs(setting: Setting, modes: list[str]) -> dict[str, Callable[[], Iterator[Contender]]]:
    """By name, the slowest to prepare first."""
    found = {}
    for side, mode, (preset, pyramid), batch in product(("peer", "ours"), modes, setting.models, setting.batches):
        found[f"{side}-{mode}-{preset}-{pyramid}-{batch}"] = partial(
            repair_job, setting, preset, pyramid, batch, mode, side
        )
    for batch in setting.batches:
        found[f"ops-layers-{batch}"] = partial(
            op_job, setting, batch, "context", "gated_update", "group_norm_gelu", "upsample_conv"
        )
        found[f"ops-masks-{batch}"] = partial(op_job, setting, batch, "corrupt", "descriptors")
    return found
