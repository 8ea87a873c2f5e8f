"""Faults that only a real GPU can show."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from benchmarks.workloads import PYRAMIDS, PlainRepair, open_repair, repair_inputs
from fapr_fast import Architecture, ops
from tests.ops.calls import CALLS, decode_call, upsample_conv_call
from tests.ops.oracle import assert_near, device, differentiate, error, exactly, on_tensors, tensors  # noqa: F401

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("device"),
]
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
CHANNELS = (8, 16, 16)


@pytest.fixture
def compiled():
    repair = open_repair(CHANNELS, Architecture(widths=(16, 16, 16), groups=2)).cuda()
    repair.compile()
    return repair


def on_gpu(arguments, where="cuda"):
    return on_tensors(lambda tensor: tensor.to(where), arguments)


@every_call
def test_more_samples_than_a_grid_axis_holds(call):
    function, arguments = call(66_000, (5, 6))
    assert_near(differentiate(function, on_gpu(arguments)), exactly(function, arguments, "cuda"))


def last_sample_agrees(function, shapes, *rest):
    """Run `function` on bf16 batches of the given shapes, and on their last samples alone."""
    inputs = [torch.rand(shape, dtype=torch.bfloat16, device="cuda").requires_grad_() for shape in shapes]
    last = [tensor[-1:].detach().clone().requires_grad_() for tensor in inputs]
    found = []
    for given in (inputs, last):
        result = tensors(function(*given, *rest))[0]
        grads = torch.autograd.grad(result, given, result.detach())
        found.append([tensor[-1].clone() for tensor in (result.detach(), *grads)])
        del result, grads
    assert_near(*found, 2e-2)


def test_offsets_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of free GPU memory")
    weight, filters = torch.rand(16, device="cuda"), torch.randn(16, 16, 3, 3, device="cuda").bfloat16()
    last_sample_agrees(ops.context, [(520, 1, 1024, 1024)])
    last_sample_agrees(
        lambda mask, gate: ops.gated_update(mask, mask.detach().flip(3), mask, gate), [(2050, 1, 1024, 1024), (2050,)]
    )
    last_sample_agrees(ops.group_norm_gelu, [(130, 16, 1024, 1024)], 4, weight, weight)
    last_sample_agrees(ops.upsample_conv, [(130, 16, 512, 512)], None, filters)
    decode, (_, decoders, _, groups) = on_gpu(decode_call(1, (4, 4), (16,), (16,), 1))
    last_sample_agrees(lambda x: decode([x], decoders, (1024, 1024), groups), [(130, 16, 512, 512)])
    stage, (*_, heads, removes, radius) = on_gpu(CALLS["stage"](1, (4, 4)))
    last_sample_agrees(stage, [(60, 1, 1024, 1024), (60,)] * 2, heads, removes, radius)
    torch.cuda.empty_cache()


@every_call
def test_work_goes_to_the_current_stream(call):
    function, arguments = on_gpu(call(2, (9, 14)))
    expected = function(*arguments)
    late = on_tensors(torch.zeros_like, arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        torch._foreach_copy_(tensors(late), tensors(arguments))
        assert_near(function(*late), expected, 0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_call
def test_tensors_on_another_gpu(call):
    function, arguments = call(2, (9, 14))
    assert_near(differentiate(function, on_gpu(arguments, "cuda:1")), exactly(function, arguments))


def test_tf32_follows_cudnn():
    function, arguments = upsample_conv_call(2, (32, 32), 96, 16, 48)
    (expected,), _ = exactly(function, arguments)
    assert error(function(*on_gpu(arguments)), expected) < 1e-5
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        assert 1e-5 < error(function(*on_gpu(arguments)), expected) < 2e-3


@pytest.mark.parametrize("batch", [1, 16])
@pytest.mark.parametrize(("preset", "pyramid"), [("paper", "ukan"), ("compact", "resnet")])
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 5e-3), (torch.bfloat16, 5e-2)], ids=["tf32", "bf16"])
def test_tensor_core_paths_at_full_size(preset, pyramid, batch, dtype, tolerance):
    repair = open_repair(PYRAMIDS[pyramid], preset).cuda()
    probability, features = repair_inputs(repair.channels, batch, (250, 259), "cuda")
    plain = PlainRepair(repair)
    expected = plain(probability, *features)[0]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True), torch.autocast("cuda", dtype, dtype is not None):
        with torch.no_grad():
            assert_near(repair(probability, features).probability, expected, tolerance)
        runs = [
            torch.autograd.grad(
                F.mse_loss(repair(probability, features).probability, probability), repair.suppress.parameters()
            )
            for _ in range(2)
        ]
    assert_near(runs[0], runs[1], 0)
    assert_near(runs[0], torch.autograd.grad(F.mse_loss(expected, probability), plain.suppress.parameters()), tolerance)


def test_threads_on_their_own_streams_share_a_compiled_model(compiled):
    batches = [repair_inputs(CHANNELS, 2, (200, 180), "cuda", seed) for seed in range(4)]

    @torch.inference_mode()
    def repaired(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            return compiled(*batch).probability.cpu()

    torch.cuda.synchronize()
    expected = [repaired(batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert_near(list(pool.map(repaired, batches * 25)), expected * 25, 1e-6)
