"""`Repair` and the ops inside someone's network, under PyTorch's tools, with no `reference()`."""

import io

import pytest
import torch
from torch import distributed, nn
from torch.autograd import forward_ad
from torch.export import Dim
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import PlainRepair, open_repair, repair_inputs
from fapr_fast import Architecture, ops
from fapr_fast.ops import backends
from fapr_fast.repair import repair_losses
from tests.ops.calls import RegisteredCalls
from tests.ops.oracle import assert_near

CHANNELS = (8, 8, 8)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.repair = open_repair(CHANNELS, Architecture(widths=(8, 8, 8), groups=2))
        self.conv, self.norm = nn.Conv2d(12, 4, 3), nn.GroupNorm(2, 4)

    def forward(self, mask, features, missed=None):
        repaired = self.repair(mask, features, missed).probability
        x = ops.upsample_conv(features[0], ops.context(repaired), self.conv.weight)
        x = ops.group_norm_gelu(x, 2, self.norm.weight, self.norm.bias).sigmoid()
        return ops.gated_update(repaired, x[:, :1], x[:, 1:2], x.mean((1, 2, 3)))


def inputs(size, *missed):
    return *repair_inputs(CHANNELS, len(missed), size), torch.tensor(missed, dtype=torch.bool)


FIRST = inputs((40, 48), 0, 0)
LATER = [inputs((37, 51), 0, 1, 1), inputs((64, 30), 0, 0, 0, 0), inputs((33, 35), 1, 1)]


@pytest.fixture
def network():
    return Network().eval()


def test_torch_export_and_onnx_serve_any_size(network):
    """tests/export has the miss stage's branch, which takes as long again."""
    runtime = pytest.importorskip("onnxruntime")
    maps = {0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO}
    program = torch.export.export(network, FIRST[:2], dynamic_shapes=(maps, [maps] * 3))
    session = runtime.InferenceSession(torch.onnx.export(program, verbose=False).model_proto.SerializeToString())
    for mask, features, _ in LATER:
        expected = network(mask, features)
        assert_near(program.module()(mask, features), expected)
        feed = {port.name: x.numpy() for port, x in zip(session.get_inputs(), (mask, *features), strict=True)}
        assert_near(torch.from_numpy(session.run(None, feed)[0]), expected)


def test_distributed_steps_may_skip_the_miss_stage(network, tmp_path, request):
    distributed.init_process_group("gloo", store=distributed.FileStore(str(tmp_path / "store")), rank=0, world_size=1)
    request.addfinalizer(distributed.destroy_process_group)
    model = nn.parallel.DistributedDataParallel(network.repair)
    for mask, features, missed in LATER:
        model.zero_grad()
        sum(repair_losses(model(mask, features, missed), mask > 0.7).values()).backward()
        assert network.repair.recover.decoder.logit.weight.grad.any() == missed.any()


def test_the_loss_refuses_truth_that_is_not_a_mask(network):
    result = network.repair(*FIRST)
    for truth, cause in (FIRST[0][:, 0], "shape"), (255 * FIRST[0].round(), "255"):
        with pytest.raises(ValueError, match=cause):
            repair_losses(result, truth)


def test_a_trace_serves_any_size_and_route(network):
    torch.jit.save(torch.jit.trace(network, FIRST, check_trace=False), stored := io.BytesIO())
    traced, alone = torch.jit.load(io.BytesIO(stored.getvalue())), torch.jit.trace(network.repair, FIRST)
    for batch in LATER:
        assert_near(traced(*batch), network(*batch))
        assert_near(alone(*batch)[:3], network.repair(*batch)[:3])


def test_the_mask_ops_under_a_trace_and_vmap():
    def pipeline(mask):
        return ops.descriptors(mask, ops.corrupt(mask, 1))

    mask = LATER[1][0]
    assert_near(torch.jit.trace(pipeline, FIRST[0][..., :4, :4])(mask), pipeline(mask), 0)
    assert_near(torch.vmap(pipeline)(mask[None])[0], pipeline(mask), 0)


@pytest.mark.parametrize("missed", [False, True])
def test_flop_counters_give_what_they_give_for_stock_layers(network, missed):
    fvcore = pytest.importorskip("fvcore.nn")
    mask, features, routes = inputs((40, 48), missed, missed)
    counts = []
    for module, given in (
        (network.repair, (mask, features, routes)),
        (PlainRepair(network.repair, missed), (mask, *features)),
    ):
        with FlopCounterMode(display=False) as counter:
            module(*given)[0].sum().backward()
        counts.append((counter.get_total_flops(), fvcore.FlopCountAnalysis(module, given).total()))
    assert counts[0] == counts[1]


def test_function_transforms(network):
    mask, features, missed = LATER[0]
    weights = dict(network.named_parameters())

    def loss(weights, mask, features, missed):
        sample = mask[None], [feature[None] for feature in features], missed[None]
        return torch.func.functional_call(network, weights, sample).square().sum()

    per_sample = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0))(weights, mask, features, missed)
    network(mask, features, missed).square().sum().backward()
    used = [name for name, weight in weights.items() if weight.grad is not None]
    assert_near([per_sample[name].sum(0) for name in used], [weights[name].grad for name in used], 1e-3)


def test_forward_mode(network):
    mask, *rest = LATER[0]
    step, given = torch.randn_like(mask), mask.clone().requires_grad_()
    expected = (torch.autograd.grad(network(given, *rest).sum(), given)[0] * step).sum()
    assert_near(torch.func.jvp(lambda mask: network(mask, *rest).sum(), (mask,), (step,))[1], expected, 1e-3)
    with forward_ad.dual_level():
        assert_near(
            forward_ad.unpack_dual(network(forward_ad.make_dual(mask, step), *rest)).tangent.sum(), expected, 1e-3
        )


@pytest.mark.parametrize("private", ["_transforms_active", "_dispatch_modes", "_dispatch_mode_at", "_profiling"])
def test_a_release_of_torch_without_a_private_function(monkeypatch, private):
    expected = ops.context(FIRST[0])
    monkeypatch.setattr(backends, private, None)
    with RegisteredCalls() as seen:
        assert torch.equal(ops.context(FIRST[0]), expected)
    assert len(seen.calls) == 1
