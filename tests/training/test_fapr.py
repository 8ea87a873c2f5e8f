import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import fapr_fast as fapr
from fapr_fast.bases import PredictionsBase
from fapr_fast.data.phantoms import phantom
from fapr_fast.repair.specialists.method import MISS_WIDTHS
from fapr_fast.repair.specialists.miss_router import MissRouter


def scans(count=4, size=32):
    return torch.stack([phantom(seed, size)[0] for seed in range(count)])


@pytest.fixture
def busy(fitted):
    """The fitted model, with about half of `scans()` routed and half rolled back."""
    model = copy.deepcopy(fitted.model)
    images = scans()
    with torch.no_grad():
        scores = model.miss_router.logit(images, model.unrepaired(images).probability).sigmoid()
        model.miss_router.threshold.fill_(scores.quantile(0.5))
        model.rollback.family = "logistic"
        model.rollback.weight[0] = 1
        states = model(images).states
        model.rollback.threshold.fill_(model.rollback.score(fapr.ops.descriptors(states[0], states[3])).quantile(0.5))
    return model.requires_grad_(False)


def test_the_papers_miss_router_has_its_size():
    parameters = sum(weight.numel() for weight in MissRouter(MISS_WIDTHS["paper"]).parameters())
    assert parameters == pytest.approx(0.26e6, rel=0.01)


@pytest.mark.parametrize("preset", ["reader", "compact", "paper"])
def test_untrained_it_routes_nothing_and_changes_little(toy, preset):
    result = fapr.FAPR(toy.base(), preset)(scans(2))
    assert not result.missed.any() and not result.rolled_back.any()
    assert (result.probability - result.states[0]).abs().max() < 0.03


@pytest.mark.parametrize("shape", [(0, 1, 32, 32), (0, 3, 20, 45), (1, 3, 47, 56), (2, 1, 1, 1), (2, 1, 9, 200)])
@pytest.mark.parametrize("size", [32, (24, 40), None])
def test_results_have_the_inputs_size_and_states_the_working_size(toy, shape, size):
    result = toy.model(size=size)(torch.rand(shape))
    count, working = shape[0], {32: (32, 32), None: shape[2:]}.get(size, size)
    assert result.mask.shape == result.probability.shape == (count, 1, *shape[2:])
    assert torch.equal(result.mask, result.probability >= 0.5)
    assert [maps.shape for maps in (*result.states, *result.gates)] == [(count, 1, *working)] * 7
    assert result.missed.shape == result.rolled_back.shape == (count,)


def test_a_resized_result_is_aligned_with_the_input(toy):
    image = torch.full((1, 1, 141, 200), 0.8)
    image[..., 20:70, 120:180] = 0.1
    assert fapr.metrics.dice(toy.model(size=64, margin=2.2)(image).mask, image < 0.5) > 0.95


def test_routing_and_rollback_act_on_their_own_samples(busy):
    result = busy(scans())
    assert result.missed.sum() == 2 and result.rolled_back.sum() == 2
    for row in range(4):
        before, recovered, _, after = (state[row] for state in result.states)
        assert torch.equal(before, recovered) != result.missed[row]
        assert torch.equal(result.probability[row], before if result.rolled_back[row] else after)


def test_descriptors_are_skipped_when_nothing_is_ever_rolled_back(toy, monkeypatch):
    monkeypatch.setattr(fapr.ops, "descriptors", None)
    assert not toy.model()(scans()).rolled_back.any()


def test_a_declined_repair_returns_the_bases_result_and_can_be_forced(busy):
    images = scans(size=50)
    repaired, plain = busy(images).probability, busy.unrepaired(images).probability
    busy.accepted = False
    assert torch.equal(busy(images).probability, plain) and busy(images).rolled_back.all()
    busy.accepted = True
    assert torch.equal(busy(images).probability, repaired) and not torch.equal(repaired, plain)


@pytest.mark.parametrize("shift", [-6, -3, -1, 1, 3, 6])
def test_a_moved_outline_leaves_no_speck_or_hole_along_the_saved_one(shift):
    depth = torch.arange(-19.5, 20)
    prediction, before, after = (depth > 0).float(), (0.5 + depth / 5).clamp(0, 1), (0.2 * (depth + shift)).sigmoid()
    model = fapr.FAPR(PredictionsBase(16, (8, 8, 8)), "compact")
    assert (model.with_detail(prediction, before, after) >= 0.5).diff().sum() == 1
    torch.testing.assert_close(model.with_detail(before, before, after), after)


@pytest.mark.parametrize(("own", "given"), [(torch.float32, torch.float64), (torch.bfloat16, torch.float32)])
def test_saved_predictions_may_have_more_bits_than_the_model(own, given):
    model = fapr.FAPR(PredictionsBase(16, (8, 8, 8)), "compact").eval().to(own)
    prediction = (torch.rand(2, 1, 32, 32) > 0.5).to(given)
    assert torch.equal(model(scans(2, 32), prediction).mask, prediction.bool())


def test_saved_predictions_keep_detail_that_the_working_size_loses():
    model = fapr.FAPR(PredictionsBase(16, (8, 8, 8)), "compact")
    images, prediction = scans(2, 64), (torch.rand(2, 1, 64, 64) > 0.5).float()
    assert torch.equal(model.unrepaired(images, prediction).probability, prediction)
    assert torch.equal(model(images, prediction).mask, prediction.bool())
    with pytest.raises(ValueError, match="pass them as `prediction`"):
        model(images)


@pytest.mark.parametrize("accepted", [True, False])
def test_state_dict_and_deepcopy_carry_every_decision(toy, busy, accepted):
    busy.accepted = accepted
    loaded = toy.model().eval()
    loaded.load_state_dict(busy.state_dict())
    for other in (loaded, copy.deepcopy(busy)):
        torch.testing.assert_close(other(scans()), busy(scans()))


def test_fused_and_plain_paths_agree_with_float64(busy):
    busy.precision = "fp32"
    with fapr.reference():
        expected = copy.deepcopy(busy).double()(scans())
    assert expected.probability.dtype == torch.float64
    result = busy(scans().double())
    torch.testing.assert_close(result.probability, expected.probability.float(), atol=1e-4, rtol=0)
    assert torch.equal(result.missed, expected.missed) and torch.equal(result.rolled_back, expected.rolled_back)


def test_reduced_precision_stays_close(fitted):
    model, images = copy.deepcopy(fitted.model), scans()
    expected = model(images).probability
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(images).probability
    narrow = model.to(torch.bfloat16)(images).probability
    assert narrow.dtype == torch.bfloat16
    assert F.l1_loss(mixed.float(), expected) < 0.01 and F.l1_loss(narrow.float(), expected) < 0.01


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_reduced_precision_does_not_round_what_was_calibrated(busy, dtype):
    busy.miss_router.threshold.fill_(0.9985)
    busy.rollback.split.normal_()
    calibrated = [buffer.clone() for buffer in (busy.miss_router.threshold, *busy.rollback.buffers())]
    busy.to(dtype)
    torch.testing.assert_close([busy.miss_router.threshold, *busy.rollback.buffers()], calibrated, atol=0, rtol=0)
    assert busy.miss_router.output.weight.dtype == busy(scans()).probability.dtype == dtype
    assert busy.to("meta", dtype).rollback.split.is_meta


def test_threads_share_a_model(busy):
    batches = [scans(count) for count in (1, 2, 3, 4)] * 3
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(busy, batches)), [busy(images) for images in batches])


def test_torch_compile_keeps_results_and_input_checks(busy):
    busy.precision = "fp32"
    compiled = torch.compile(busy, backend="aot_eager")
    torch.testing.assert_close(compiled(scans()), busy(scans()))
    with pytest.raises(ValueError, match="255"):
        compiled(255 * scans())


@pytest.mark.parametrize(
    ("images", "error", "cause"),
    [
        (torch.full((1, 1, 8, 8), torch.nan), ValueError, "NaN in images"),
        (torch.full((1, 1, 8, 8), 200.0), ValueError, "divide 8-bit values by 255"),
        (torch.full((1, 1, 8, 8), -1.0), ValueError, "before any normalisation"),
        (torch.zeros(1, 1, 8, 8, dtype=torch.uint8), TypeError, "floating-point"),
        (torch.zeros(1, 8, 8), ValueError, "shape"),
        (torch.zeros(1, 2, 8, 8), ValueError, "1 or 3"),
        (torch.zeros(1, 1, 8, 8, device="meta"), ValueError, "device"),
    ],
)
def test_bad_images_are_refused_by_cause(toy, images, error, cause):
    with pytest.raises(error, match=cause):
        toy.model()(images)


def test_a_base_that_gives_nan_is_not_taken_for_an_empty_mask(toy):
    with pytest.raises(ValueError, match="NaN"):
        model = toy.model()
        model.base.network.margin.fill_(torch.nan)
        model(scans())


def test_a_bare_network_is_refused(toy):
    with pytest.raises(TypeError, match="attach"):
        fapr.FAPR(toy.Darkness(0.5))
