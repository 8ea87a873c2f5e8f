import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torch import nn

import fapr_fast as fapr
from fapr_fast.baselines import METHODS, CausalBridgeNet, FlipAverage, LargestComponent, SegRefiner, Threshold
from fapr_fast.bases import UKAN, Base, BaseOutput, build_network, open_base, save_network
from fapr_fast.cli import main
from fapr_fast.data import load_image
from fapr_fast.data.phantoms import write_phantoms
from fapr_fast.repair.method import Example


class Echo(Base):
    """Takes the image, times `shade`, for its probabilities."""

    def __init__(self, channels=(4, 4, 4), shade=1.0):
        super().__init__(None, channels)
        self.shade = shade

    def forward(self, images, prediction=None):
        probability = images * self.shade
        levels = enumerate(self.channels, 1)
        features = [nn.functional.avg_pool2d(images, 2**k, ceil_mode=True).expand(-1, c, -1, -1) for k, c in levels]
        return BaseOutput(probability, probability.logit(1e-6), tuple(features))


def example(base, images, truth):
    return Example(images, base(images), truth.float())


def size_with_ukan(method, **settings):
    with torch.device("meta"):
        ukan = UKAN()
        modules = ukan, method(Echo(ukan.channels), **settings)
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_causal_bridge_net_has_the_published_size_at_any_resolution(stride):
    assert size_with_ukan(CausalBridgeNet, stride=stride) == pytest.approx(18.76e6, rel=0.01)


def test_seg_refiner_has_the_published_size():
    pytest.importorskip("diffusers")
    assert size_with_ukan(SegRefiner) == pytest.approx(124.96e6, rel=0.01)


def test_causal_bridge_net_adds_false_negatives_and_removes_false_positives():
    model = CausalBridgeNet(Echo(), width=8)
    model.alpha.data.fill_(2), model.beta.data.fill_(6)
    errors = torch.tensor([[30.0, -30.0], [-30.0, 30.0], [0.0, 0.0]]).view(3, 2, 1, 1)
    assert model.correct(torch.ones(3, 1, 1, 1), errors).flatten().tolist() == pytest.approx([-1, 7, 3])


@pytest.mark.parametrize(("settings", "flips"), [({}, True), ({"logit_limit": None}, False)])
def test_causal_bridge_net_can_overturn_a_saved_mask(settings, flips):
    model = CausalBridgeNet(open_base("predictions", size=16), width=8, **settings)
    images, prediction = torch.rand(2, 1, 16, 16), torch.tensor([1.0, 0.0]).view(2, 1, 1, 1).expand(2, 1, 16, 16)
    assert torch.equal(model(images, prediction).mask, prediction.bool())
    model.error_logits = lambda output: 4 * torch.cat([prediction, 1 - prediction], 1) - 3  # 73% sure of an error
    assert torch.equal(model(images, prediction).mask, prediction.bool() ^ flips)


@pytest.mark.parametrize("method", [CausalBridgeNet, SegRefiner])
def test_learned_baselines_learn_to_grow_a_timid_mask(method):
    if method is SegRefiner:
        pytest.importorskip("diffusers")
    base, truth = Echo(shade=0.4), torch.zeros(2, 1, 32, 32)
    truth[0, :, 4:20, 8:24] = truth[1, :, 12:28, 2:14] = 1
    images = 0.1 + 0.8 * truth
    model = method(base, width=8)
    optimiser = torch.optim.Adam(model.parameters(), 5e-2 if method is CausalBridgeNet else 1e-2)
    for _ in range(25):
        optimiser.zero_grad()
        sum(model.loss(example(base, images, truth)).values()).backward()
        optimiser.step()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert not model.unrepaired(images).mask.any()
    assert fapr.metrics.dice(model.eval()(images).mask, truth).min() > 0.85


@torch.no_grad()
def test_seg_refiner_is_repeatable_in_any_batch_and_at_any_size():
    pytest.importorskip("diffusers")
    model, images = SegRefiner(Echo(), width=8).eval(), torch.rand(2, 1, 19, 70)
    state = torch.get_rng_state()
    together = model(images).probability
    assert together.shape == images.shape
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(model(images).probability, together)
    torch.testing.assert_close(model(images[1:]).probability, together[1:], atol=1e-4, rtol=0)


def test_seg_refiner_moves_confident_pixels_on_schedule_and_for_good():
    pytest.importorskip("diffusers")
    model, seen = SegRefiner(Echo(), width=8), []
    logits = torch.cat([torch.full((1, 1, 64, 64), logit) for logit in (30.0, 0.2)])
    model.denoise = lambda images, mask, step: (seen.append(mask), logits)[1]
    model(torch.zeros(2, 1, 64, 64))
    masks = torch.stack(seen)
    sure, unsure = masks.mean((2, 3, 4)).T
    assert sure.tolist() == pytest.approx([0, 0.16, 0.32, 0.48, 0.64, 0.8], abs=0.03)
    assert (unsure[1:] < sure[1:] / 4).all()
    assert (masks.diff(dim=0) >= 0).all()


@pytest.mark.parametrize(("background", "lesion", "cut"), [(0.05, 0.3, -1.0), (0.8, 0.99, 1.5), (0.1, 0.9, 0.0)])
def test_threshold_moves_as_little_as_separates_the_lesion(background, lesion, cut):
    model, truth = Threshold(Echo()), torch.rand(3, 1, 8, 8) > 0.5
    images = torch.where(truth, lesion, background)
    model.calibrate([example(model.base, images[:1], truth[:1]), example(model.base, images[1:], truth[1:])])
    assert model.cut_logit == cut
    assert torch.equal(model(images).mask, truth)


def test_largest_component_matches_scipy():
    images = torch.cat([0.7 * torch.rand(4, 1, 21, 30), torch.zeros(1, 1, 21, 30)])
    for image, mask in zip(images, LargestComponent(Echo())(images).mask, strict=True):
        labels, count = ndimage.label(image[0] >= 0.5, np.ones((3, 3)))
        largest = 1 + np.bincount(labels.ravel(), minlength=count + 2)[1:].argmax()
        assert np.array_equal(mask[0], labels == largest)


@pytest.mark.parametrize(("vertical", "shade"), [(False, [[0.3, 0.3], [0.8, 0.8]]), (True, [[0.55] * 2] * 2)])
def test_flip_average_evens_out_a_lopsided_base(vertical, shade):
    base, images = Echo(shade=torch.tensor([[0.2, 0.4], [0.6, 1.0]])), torch.rand(2, 1, 2, 2)
    torch.testing.assert_close(FlipAverage(base, vertical)(images).probability, images * torch.tensor(shade))


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="needs a model"):
        FlipAverage(open_base("predictions"))
    with pytest.raises(ValueError, match="multiple of 8"):
        CausalBridgeNet(Echo(), width=20)
    with pytest.raises(ValueError, match="logit_limit"):
        CausalBridgeNet(Echo(), width=8, logit_limit=0)
    with pytest.raises(ValueError, match="unknown preset 'huge'"):
        SegRefiner(Echo(), "huge")


@pytest.mark.parametrize("name", METHODS)
def test_fit_then_predict(name, tmp_path):
    if name == "segrefiner":
        pytest.importorskip("diffusers")
    cases, base, run, out = write_phantoms(tmp_path / "scans", 5, 40), *(tmp_path / part for part in "abc")
    base.mkdir()
    save_network(build_network("ukan", widths=(8, 8, 8)), base)
    learned = ["--option", "width=8", "--epochs", "1"] if name in ("causalbridgenet", "segrefiner") else []
    fit = ["fit", cases, "--base", base, "--size", "32", "--out", run, "--method", name, *learned]
    assert main(list(map(str, fit))) == 0
    assert main(list(map(str, ["predict", run, cases, "--out", out, "--split", "test"]))) == 0
    model, case = fapr.load(run), fapr.read_cases(cases)[2]
    assert type(model) is METHODS[name]
    assert np.array_equal(
        np.asarray(Image.open(out / f"{case.name}.png")) > 0, model(load_image(case)[None]).mask[0, 0]
    )
