"""What the three mask ops share: dtypes, layouts, registration, threads and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fapr_fast as fapr
from fapr_fast.ops import backends, corrupt, descriptors, mask_extension
from fapr_fast.ops.components import largest_component

OPS = {
    "corrupt": lambda mask: corrupt(mask, 3),
    "descriptors": lambda mask: descriptors(mask, mask.flip(0) if isinstance(mask, torch.Tensor) else mask),
    "largest_component": largest_component,
}


@pytest.fixture(params=OPS)
def op(request):
    return OPS[request.param]


@pytest.fixture
def masks(lesions, device):
    return (lesions(8, 150, 201) ^ lesions(8, 150, 201, seed=1)).float().to(device)


def test_any_real_dtype(op, masks):
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float64):
        assert torch.equal(op(masks.to(dtype)), op(masks))


def test_any_strides(op, masks):
    views = [masks[::2, :, 3:, 1::2], masks.transpose(2, 3), masks[:1].expand(3, -1, -1, -1), masks[1:]]
    for view in [*views, masks.to(memory_format=torch.channels_last)]:
        assert torch.equal(op(view), op(view.clone(memory_format=torch.contiguous_format)))


def test_an_empty_batch(op, masks):
    assert op(masks[:0]).shape == op(masks)[:0].shape
    with fapr.reference():
        assert op(masks[:0]).shape == op(masks[:1])[:0].shape


def test_more_masks_than_a_grid_axis_holds(op, noise, device):
    masks = noise(70_000, 2, 3, 0.4)
    torch.testing.assert_close(op(masks.to(device)).cpu(), op(masks))


def test_there_is_no_gradient_and_autocast_changes_nothing(op, masks):
    expected = op(masks)
    with torch.autocast(masks.device.type):
        result = op(masks.requires_grad_())
    assert not result.requires_grad
    assert torch.equal(result, expected)


def test_nothing_reads_uninitialised_memory(op, masks, monkeypatch):
    expected = op(masks)
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **options: new_empty(*args, **options).fill_(85))
    assert torch.equal(op(masks), expected)


def test_the_baseline_build_agrees(op, masks, monkeypatch):
    masks = corrupt(masks).cpu()
    expected = op(masks)
    monkeypatch.setattr(mask_extension, "_AVX2", False)
    torch.testing.assert_close(op(masks), expected)


def test_threads_change_nothing(op, masks, request):
    expected = op(masks)
    request.getfixturevalue("many_threads")
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(result, expected) for result in pool.map(op, [masks] * 6))


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        ([[0.0]], TypeError, "tensor"),
        (torch.zeros(1, 1, 4, 4, dtype=torch.complex64), TypeError, "dtype"),
        (torch.zeros(2, 4, 4), ValueError, "shape"),
        (torch.zeros(2, 3, 4, 4), ValueError, "shape"),
        (torch.zeros(2, 1, 0, 4), ValueError, "shape"),
        (torch.zeros(1, 1, 9000, 9000, device="meta"), ValueError, "pixels"),
    ],
)
def test_bad_masks_are_refused(op, mask, error, message):
    with pytest.raises(error, match=message):
        op(mask)


def test_opcheck(masks):
    masks, options = masks[:2], (3, -1, 1.0, 32, 3)
    torch.library.opcheck(torch.ops.fapr.plan, (masks, *options))
    torch.library.opcheck(torch.ops.fapr.corrupt, (masks, *options))
    torch.library.opcheck(torch.ops.fapr.descriptors, (masks, masks.flip(0)))
    torch.library.opcheck(torch.ops.fapr.largest_component, (masks,))


def test_one_graph_serves_every_seed(masks):
    def pipeline(truth, seed):
        prior = corrupt(truth, seed)
        return descriptors(prior, largest_component(prior))

    compiled = torch.compile(pipeline, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(masks, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(torch.equal(compiled(masks, seed), pipeline(masks, seed)) for seed in (3, 2**40))


def test_the_definitions_trace_as_one_graph(masks):
    masks = masks[:2, :, ::4, ::4].contiguous()
    with fapr.reference():
        traced = torch.compile(descriptors, fullgraph=True, backend="aot_eager")(masks, masks.flip(0))
    torch.testing.assert_close(traced, descriptors(masks, masks.flip(0)))


@pytest.mark.skipif(not mask_extension.has_cuda_module(), reason="built without nvcc")
def test_the_cuda_module_passes_its_trial_only_where_it_can_run():
    obstacle = mask_extension._cuda_obstacle("corrupt", torch.device("cuda", 0))
    assert obstacle is None if torch.cuda.is_available() else "failed its trial on cuda:0" in obstacle


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestOnGpu:
    @pytest.fixture
    def device(self):
        return torch.device("cuda", torch.cuda.device_count() - 1)

    def test_graph_capture_proves_the_right_stream_and_no_host_copy(self, op, masks):
        expected, static = op(masks), torch.zeros_like(masks)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(masks.device), torch.cuda.graph(graph):
            result = op(static)
        static.copy_(masks)
        graph.replay()
        assert torch.equal(result, expected)

    def test_offsets_past_two_to_the_31(self, masks):
        if torch.cuda.mem_get_info(masks.device)[0] < 30e9:
            pytest.skip("needs 30 GB of GPU memory")
        batch = torch.zeros(2050, 1, 1024, 1024, dtype=torch.bool, device=masks.device)
        batch[-1, :, :150, :201] = masks[0]
        assert torch.equal(largest_component(batch)[-1:], largest_component(batch[-1:]))
        assert (corrupt(batch, mode="over")[-1] >= 0.5)[batch[-1]].all()

    def test_without_the_cuda_module_the_cpu_serves_and_says_so(self, op, masks, monkeypatch):
        expected = op(masks)
        monkeypatch.setattr(mask_extension, "choose", lambda device: backends.Choice("cpu", "it was not built"))
        backends.warn_once.cache_clear()
        with pytest.warns(RuntimeWarning, match="it was not built") as caught:
            op(masks)
            torch.testing.assert_close(op(masks), expected)
        assert len(caught) == 1
