import mmap
import time

import pytest
import torch
from torch import nn

import fapr_fast as fapr
from fapr_fast.bases import UKAN
from fapr_fast.cli import main
from fapr_fast.cost import count_executed, measure, measure_footprint
from fapr_fast.cost.worker import SamplingMeter

MB = 2**20
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NEIGHBOUR = """
from torch import nn

class Level(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).relu()
"""
OWN_FILE = """
import fapr_fast as fapr
from neighbouring_level import Level
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(Level(3, 8, 3, 2, 1), Level(8, 8, 3, 2, 1), nn.Conv2d(8, 1, 1))

def base():
    return fapr.attach(Net(), size=32)
"""


def test_without_linuxs_accounts_a_peak_is_sampled():
    pytest.importorskip("psutil")
    meter = SamplingMeter()
    resting = meter.settle()
    with mmap.mmap(-1, 120 * MB) as scratch:
        scratch[:: mmap.PAGESIZE] = b"x" * (120 * MB // mmap.PAGESIZE)
        for _ in range(1000):  # however busy the machine is
            if meter.peak() > resting + 110 * MB:
                break
            time.sleep(0.01)
    meter.watching = False
    assert meter.peak() - resting == pytest.approx(120 * MB, abs=10 * MB)
    assert meter.settle() < resting + 10 * MB


def test_peak_memory_includes_buffers_that_torch_never_sees():
    pytest.importorskip("fvcore")

    class Hoarder(nn.Linear):
        def forward(self, x):
            if not hasattr(self, "cache"):
                self.cache = bytearray(b"x") * (80 * MB)
            with mmap.mmap(-1, 120 * MB, flags=mmap.MAP_PRIVATE) as scratch:
                scratch[:: mmap.PAGESIZE] = b"x" * (120 * MB // mmap.PAGESIZE)
            return super().forward(x)

    module = Hoarder(1024, 1024)
    module.bias.requires_grad_(False)
    cost = measure(module, torch.rand(1, 1024), seconds=0)
    assert (cost.parameters, cost.trainable, cost.macs.nominal) == (1025 * 1024, MB, MB)
    assert cost.memory_bytes == pytest.approx((4 * MB, 80 * MB, 120 * MB), abs=10 * MB)
    assert cost.as_dict()["memory_bytes"]["peak"] == sum(cost.memory_bytes)
    assert cost.latency_ms.calls == 1
    assert not hasattr(module, "cache")


def test_classes_from_a_users_file_and_its_neighbours_reach_the_fresh_process(tmp_path, capsys):
    pytest.importorskip("fvcore")
    (tmp_path / "neighbouring_level.py").write_text(NEIGHBOUR)
    (tmp_path / "own.py").write_text(OWN_FILE)
    assert main(["cost", "--base", f"{tmp_path / 'own.py'}:base", "--methods", "--seconds", "0"]) == 0
    assert "Net, frozen" in capsys.readouterr().out


def test_a_failure_in_the_fresh_process_is_named():
    with pytest.raises(ChildProcessError, match=r"Linear failed: .*cannot be multiplied"):
        measure_footprint(nn.Linear(3, 3), torch.rand(1, 4))


@needs_gpu
def test_cuda_footprint():
    module, x = nn.Conv2d(1, 64, 1).cuda(), torch.rand(1, 1, 1024, 1024, device="cuda")
    latency, memory = measure_footprint(module, x, seconds=0.2)
    assert 256 * MB <= memory.working <= 1024 * MB
    assert latency.calls > 1 and latency.p10 <= latency.median <= latency.p90


@needs_gpu
def test_cuda_fapr_counts_fused_ops_and_can_be_measured():
    model, images = (
        fapr.FAPR(fapr.attach(UKAN((16, 24, 32)), size=64), "compact").cuda().eval(),
        torch.rand(1, 1, 64, 64).cuda(),
    )
    with torch.no_grad():
        for _ in range(3):
            model(images)
    fused = count_executed(model, images)
    with fapr.reference():
        plain = count_executed(model, images)
    assert plain.macs / 3 < fused.macs < plain.macs and fused.opaque == ()
    assert measure_footprint(model, images, seconds=0.2).memory.peak > 4 * sum(p.numel() for p in model.parameters())
