"""`Repair` and its decoders, in inference and training, beside the plain equations under each compiler."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.floors import arithmetic_floor
from benchmarks.peers import PEERS, channels_last
from benchmarks.workloads import PYRAMIDS, PlainRepair, open_repair, plain_decode, repair_inputs


class Workload(NamedTuple):
    preset: str
    pyramid: str
    batch: int
    size: tuple[int, int]
    missed: bool = False

    def __str__(self):
        return (
            f"{self.preset}, {self.pyramid}, {self.batch}x{self.size[0]}x{self.size[1]}" + ", miss route" * self.missed
        )

    def build(self, dtype=torch.float32):
        """The repair, its arguments, and the plain module with its own."""
        repair = open_repair(PYRAMIDS[self.pyramid], self.preset).to(dtype).eval()
        mask, features = repair_inputs(repair.channels, self.batch, self.size)
        mask, *features = inputs = [x.to(dtype) for x in (mask, *features)]
        arguments = mask, features, torch.full((self.batch,), self.missed)
        return repair, arguments, PlainRepair(repair, self.missed).eval(), inputs


HEADLINE = Workload("paper", "ukan", 1, (256, 256))
INFERENCE = [
    HEADLINE,
    Workload("paper", "resnet", 1, (128, 128), missed=True),
    Workload("paper", "resnet", 16, (128, 128)),
    Workload("paper", "ukan", 1, (471, 562)),
    Workload("paper", "ukan", 1, (1024, 1024)),
    Workload("compact", "ukan", 1, (128, 128)),
    Workload("compact", "resnet", 1, (256, 256)),
    Workload("compact", "resnet", 16, (256, 256)),
    Workload("compact", "ukan", 3, (201, 333), missed=True),
    Workload("compact", "resnet", 1, (1024, 1024)),
]
TRAINING = [
    Workload("paper", "ukan", 4, (256, 256), missed=True),
    Workload("compact", "resnet", 16, (128, 128)),
    Workload("compact", "resnet", 1, (471, 562)),
]
OURS = ["fapr_fast", "fapr_fast compiled"]


def without_gradients(function, *arguments):
    def run():
        with torch.no_grad():
            return function(*arguments)

    return run


def floor_of(module, inputs):
    with FlopCounterMode(display=False) as counter:
        copy.deepcopy(module).to("meta")(*(x.to("meta") for x in inputs))
    return arithmetic_floor(counter.get_total_flops() / 2)


def assert_close(result, expected, tolerance):
    assert (torch.as_tensor(result).float() - expected.float()).norm() <= tolerance * expected.float().norm()


def time_inference(measure, group, workload, implementation, dtype, tolerance):
    repair, arguments, plain, inputs = workload.build(dtype)

    def build():
        if implementation in PEERS:
            return PEERS[implementation](plain, inputs)
        model = repair
        if implementation == "fapr_fast compiled":
            torch.compiler.reset()
            (model := copy.deepcopy(repair)).compile()
        return without_gradients(model, *arguments)

    result = measure(f"{group} | {workload}", implementation, build, floor_seconds=floor_of(plain, inputs))
    # Ours answers to the plain module, and each peer to ours.
    expected = without_gradients(repair, *arguments) if implementation in PEERS else without_gradients(plain, *inputs)
    assert_close(result[0], expected()[0], tolerance)


@pytest.mark.parametrize("implementation", [*OURS, *PEERS])
@pytest.mark.parametrize("workload", INFERENCE, ids=str)
def test_fp32(measure, workload, implementation):
    time_inference(measure, "Repair, FP32", workload, implementation, torch.float32, 1e-4)


# ONNX Runtime has no bf16 convolution for the CPU.
@pytest.mark.parametrize("implementation", ["fapr_fast", "eager channels-last", "torch.compile", "OpenVINO"])
@pytest.mark.parametrize("workload", [HEADLINE, Workload("compact", "resnet", 2, (128, 160))], ids=str)
def test_bf16(measure, workload, implementation):
    time_inference(measure, "Repair, bf16", workload, implementation, torch.bfloat16, 3e-2)


@pytest.mark.parametrize("implementation", ["fapr_fast", "eager channels-last", "torch.compile"])
@pytest.mark.parametrize("workload", TRAINING, ids=str)
def test_training(measure, workload, implementation):
    repair, arguments, plain, inputs = workload.build()
    floor = 3 * floor_of(plain, inputs)
    model, arguments = (repair, arguments) if implementation == "fapr_fast" else channels_last(plain, inputs)
    torch.compiler.reset()
    call = torch.compile(model, dynamic=False) if implementation == "torch.compile" else model

    def step():
        model.zero_grad()
        call(*arguments)[0].square().mean().backward()
        return model.complete.decoder.levels[0].conv1.weight.grad

    model.train()
    gradient = measure(f"Forward and backward | {workload}", implementation, lambda: step, floor_seconds=floor)
    plain(*inputs)[0].square().mean().backward()
    assert_close(gradient, plain.complete.decoder.levels[0].conv1.weight.grad, 1e-3)


class Decoders(nn.Module):
    def __init__(self, repair, fused):
        super().__init__()
        self.repair, self.fused = repair, fused

    def forward(self, mask, *features):
        specialists = self.repair.complete, self.repair.suppress
        if self.fused:
            return self.repair.decode(features, mask, *specialists)
        return [plain_decode(specialist.decoder, features, mask.shape[2:]) for specialist in specialists]


@pytest.mark.parametrize("implementation", [*OURS, "eager channels-last", "torch.compile"])
def test_decoders(measure, implementation):
    repair, _, _, inputs = HEADLINE.build()
    plain, fused = Decoders(repair, fused=False), Decoders(repair, fused=True)

    def build():
        if implementation in PEERS:
            return PEERS[implementation](plain, inputs)
        return without_gradients(
            fused if implementation == "fapr_fast" else torch.compile(fused, fullgraph=True), *inputs
        )

    result = measure(f"Decoders alone | {HEADLINE}", implementation, build, floor_seconds=floor_of(plain, inputs))
    assert_close(result[1], without_gradients(plain, *inputs)()[1], 1e-4)
