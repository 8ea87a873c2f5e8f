"""The ONNX file against the fused model, through ONNX Runtime alone."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fapr_fast as fapr
from fapr_fast import baselines, bases, runs
from fapr_fast.cli import main
from fapr_fast.data.phantoms import phantom
from fapr_fast.export import export
from fapr_fast.repair.scans import resize

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class Small(nn.Module):
    def __init__(self, finish=lambda logits: logits):
        super().__init__()
        self.conv, self.head, self.finish = nn.Conv2d(1, 4, 3, 2, 1), nn.Conv2d(4, 1, 1), finish

    def forward(self, images):
        hidden = F.relu(self.conv(images))
        logits = F.interpolate(self.head(hidden), images.shape[2:], mode="bilinear")
        return self.finish(logits + 9 * (0.3 - images))


def scans(count, size):
    return resize(torch.stack([phantom(seed + 10, 64)[0] for seed in range(count)]), size)


def run_file(path, **inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    answers = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {output.name: torch.from_numpy(x) for output, x in zip(session.get_outputs(), answers, strict=True)}


def check_file(path, model, **inputs):
    expected, answers = model(**inputs), run_file(path, **inputs)
    torch.testing.assert_close(answers["probability"], expected.probability, atol=1e-4, rtol=0)
    assert torch.equal(answers["mask"], answers["probability"] >= 0.5)
    assert torch.equal(answers["missed"], expected.missed)
    assert torch.equal(answers["rolled_back"], expected.rolled_back)
    return expected


def halfway(scores):
    return scores.sort().values[len(scores) // 2 - 1 :][:2].mean()


@torch.no_grad()
def test_the_miss_route_and_rollback_run_in_the_file(tmp_path):
    model = fapr.FAPR(fapr.attach(Small(), size=(24, 40)), architecture={"widths": (8,), "head_width": 4}).eval()
    for specialist in model.repair.recover, model.repair.complete, model.repair.suppress:
        specialist.gate_head.logit.bias.zero_()
    images = scans(8, (24, 40))
    # Thresholds in the middle of the scores send half of the scans each way.
    before = model.base(images).probability
    model.miss_router.output.weight.mul_(100)
    model.miss_router.output.bias.sub_(halfway(model.miss_router.logit(images, before)))
    model.miss_router.threshold.fill_(0.5)
    model.rollback.family = "logistic"
    model.rollback.weight.uniform_(0.5, 1)
    model.rollback.threshold.copy_(
        halfway(model.rollback.score(fapr.ops.descriptors(before, model(images).states[-1])))
    )

    path = tmp_path / "model.onnx"
    assert export(model, path) < 1e-4
    result = check_file(path, model, images=images)
    assert result.missed.sum() == result.rolled_back.sum() == 4
    kept_and_routed = result.missed & ~result.rolled_back
    assert (result.states[1] - result.states[0])[kept_and_routed].abs().max() > 0.05
    for batch in images[~result.missed], images[result.missed][:1], scans(3, (471, 562)).repeat(1, 3, 1, 1):
        check_file(path, model, images=batch)
    assert list(tmp_path.iterdir()) == [path]
    assert bytes(Path(fapr.__file__).parent) not in path.read_bytes()


def test_the_command_exports_a_masks_only_run(tmp_path, capsys):
    model = baselines.METHODS["threshold"](bases.open_base("predictions", size=16))
    model.cut_logit.fill_(1)
    runs.save(model, tmp_path / "run")
    command = ["export", str(tmp_path / "run"), "--out", str(tmp_path / "model.onnx")]
    assert main(command) == 0
    check_file(tmp_path / "model.onnx", model, images=scans(5, (30, 21)), prediction=torch.rand(5, 1, 30, 21))
    assert main(command) == 1
    assert "already exists" in capsys.readouterr().err


def test_a_native_size_run_exports_for_one_size(tmp_path):
    model = baselines.METHODS["threshold"](fapr.attach(Small(), size=None))
    with pytest.raises(ValueError, match="--size"):
        export(model, tmp_path / "model.onnx")
    export(model, tmp_path / "model.onnx", size=(21, 30))
    check_file(tmp_path / "model.onnx", model, images=scans(4, (21, 30)))


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda logits: torch.special.bessel_j0(logits), "bessel_j0 has no ONNX form"),
        (lambda logits: logits + torch.compiler.is_exporting(), "differ by"),
    ],
)
def test_what_cannot_be_exported_is_refused_and_nothing_is_written(tmp_path, finish, message):
    with pytest.raises(ValueError, match=message):
        export(baselines.METHODS["threshold"](fapr.attach(Small(finish), size=16)), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
