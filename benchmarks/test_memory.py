"""Peak activation memory of `Repair` beside eager PyTorch, each in a fresh process."""

import pytest
import torch
from torch import nn

from benchmarks.peers import channels_last
from benchmarks.test_repair import HEADLINE, TRAINING, Workload
from fapr_fast.cost import measure_footprint

INFERENCE = [
    HEADLINE,
    Workload("paper", "resnet", 1, (128, 128), missed=True),
    Workload("paper", "ukan", 1, (1024, 1024)),
    Workload("compact", "ukan", 1, (128, 128)),
    Workload("compact", "resnet", 1, (256, 256)),
    Workload("compact", "resnet", 16, (256, 256)),
    Workload("compact", "ukan", 3, (201, 333), missed=True),
]


class TrainingStep(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    @torch.enable_grad()
    def forward(self, *arguments):
        self.model(*arguments)[0].square().mean().backward()
        self.model.zero_grad()


@pytest.mark.parametrize("implementation", ["fapr_fast", "eager", "eager channels-last"])
@pytest.mark.parametrize(
    ("work", "workload"),
    [("inference", each) for each in INFERENCE] + [("training", each) for each in TRAINING],
    ids=str,
)
def test_peak_memory(benchmark, monkeypatch, work, workload, implementation):
    # Freed tensors go straight back to the system, so that heap fragmentation is charged to nobody.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "32768")
    model, arguments, plain, inputs = workload.build()
    if implementation != "fapr_fast":
        model, arguments = (plain, inputs) if implementation == "eager" else channels_last(plain, inputs)
    model = TrainingStep(model) if work == "training" else model
    benchmark.group = f"Peak activation memory | {work}, {workload}"
    memory = benchmark.pedantic(measure_footprint, (model, *arguments), {"seconds": 0}).memory
    benchmark.extra_info.update(implementation=implementation, peak_bytes=memory.kept + memory.working)
    assert memory.working > 0
