"""What users bring to `attach`, and what they get."""

import copy
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fapr_fast import FAPR, attach
from fapr_fast.bases import UKAN


@pytest.fixture
def images():
    return torch.rand(2, 3, 32, 32)


def test_logits_within_0_and_1_are_still_logits(tiny, images):
    model = tiny(finish=lambda logits, sides: 0.5 + logits / 100).eval()
    torch.testing.assert_close(attach(model, size=32)(images).probability, model(images).sigmoid())
    declared = attach(model, output="probability", size=32)(images)
    assert torch.equal(declared.probability, model(images))
    torch.testing.assert_close(declared.logits.sigmoid(), declared.probability)


@pytest.mark.parametrize(
    ("finish", "kind"),
    [
        (lambda x, sides: x.sigmoid_(), "probability"),
        (lambda x, sides: 1 / (1 + torch.exp(-x)), "probability"),
        (lambda x, sides: torch.cat([-x, x], 1).softmax(1), "probability"),
        (lambda x, sides: F.log_softmax(torch.cat([-x, x], 1), 1).exp()[:, 1:], "probability"),
        (lambda x, sides: F.interpolate(sides[0].sigmoid(), (32, 32)).clamp(1e-4, 1).type_as(x), "probability"),
        (lambda x, sides: (x.sigmoid() + x.flip(3).sigmoid()) / 2, "probability"),
        (lambda x, sides: [x.sigmoid(), *(side.sigmoid() for side in sides)], "probability"),
        (lambda x, sides: (x > 0).float(), "probability"),
        (lambda x, sides: (0.5 + x / 100) * x.sigmoid(), "logits"),
        (lambda x, sides: (0.6 + x.sigmoid() / 10).logit(), "logits"),
        (lambda x, sides: F.log_softmax(torch.cat([-x, x], 1), 1), "logits"),
    ],
)
def test_a_final_sigmoid_or_softmax_is_seen(tiny, images, finish, kind):
    model = tiny(finish=finish)
    torch.testing.assert_close(attach(model, size=32)(images), attach(model, output=kind, size=32)(images))


def test_an_output_that_may_be_either_is_refused(tiny):
    with pytest.raises(ValueError, match=r"runs from .* output="):
        attach(tiny(finish=lambda x, sides: 255 * x.sigmoid()), size=32)
    with pytest.raises(ValueError, match=r"hidden.*output="):
        attach(nn.Sequential(tiny(), torch.jit.script(nn.Sigmoid())), size=32)


def test_two_channel_logits_2_and_1_give_0_269(tiny, images):
    model = tiny(finish=lambda logits, sides: torch.tensor([2.0, 1.0]).view(2, 1, 1).expand(len(logits), 2, 32, 32))
    torch.testing.assert_close(attach(model, size=32)(images).probability, torch.full((2, 1, 32, 32), 0.268941))


def test_several_classes_need_a_label(tiny, images):
    model = tiny(classes=4).eval()
    with pytest.raises(ValueError, match=r"4 classes.*label="):
        attach(model, size=32)
    torch.testing.assert_close(attach(model, size=32, label=2)(images).probability, model(images).softmax(1)[:, 2:3])


@dataclass
class Boxed:
    side: torch.Tensor
    mask: torch.Tensor


def enlarged(sides):
    return [F.interpolate(side, (32, 32)) for side in sides]


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits, sides: (logits, logits.mean((1, 2, 3))),
        lambda logits, sides: (logits, logits.sigmoid()),
        lambda logits, sides: (logits.repeat(1, 8, 1, 1), None, logits),
        lambda logits, sides: {"aux": enlarged(sides)[0], "out": logits},
        lambda logits, sides: {"sides": sides, "final": logits},
        lambda logits, sides: [logits, *sides],
        lambda logits, sides: [*sides[::-1], logits],
        lambda logits, sides: [logits, *enlarged(sides)],
        lambda logits, sides: [*enlarged(sides), logits],
        lambda logits, sides: (enlarged(sides)[-1], logits),
        lambda logits, sides: namedtuple("Pair", "side final")(sides[0], logits),
        lambda logits, sides: Boxed(sides[0], logits),
        lambda logits, sides: logits[:, 0],
    ],
)
def test_the_mask_is_found_among_the_outputs(tiny, images, finish):
    model = tiny().eval()
    expected, model.finish = model(images), finish
    assert torch.equal(attach(model, size=32)(images).logits, expected)


def test_an_ambiguous_output_is_listed_and_can_be_selected(tiny, images):
    class TwoTasks(nn.Module):
        def __init__(self):
            super().__init__()
            self.mask, self.edge = tiny(3), tiny(4)

        def forward(self, x):
            return self.mask(x), self.edge(x)

    model = TwoTasks().eval()
    with pytest.raises(ValueError, match=r"select=.*\[0\] \(2, 1, 32, 32\), \[1\]"):
        attach(model, size=32)
    assert torch.equal(attach(model, size=32, select=0)(images).logits, model.mask(images))


def test_a_coarse_mask_is_enlarged_but_a_cropped_one_is_refused(tiny, images):
    model = tiny(finish=lambda logits, sides: sides[1]).eval()
    assert torch.equal(attach(model, size=32)(images).logits, F.interpolate(model(images), (32, 32), mode="bilinear"))
    with pytest.raises(ValueError, match=r"whole image.*\(2, 1, 24, 24\)"):
        attach(tiny(finish=lambda logits, sides: logits[..., 4:-4, 4:-4]), size=32)


@pytest.mark.parametrize("levels", [3, 4, 5, 6])
def test_three_to_six_levels(tiny, levels):
    base = attach(tiny(levels), size=128)
    assert base.channels == (8,) * levels
    assert FAPR(base, "compact").eval()(torch.rand(1, 1, 20, 30)).mask.shape == (1, 1, 20, 30)


def test_a_model_without_feature_maps_serves_only_the_methods_that_read_none(images):
    model = nn.Sequential(nn.Conv2d(3, 1, 1))
    base = attach(model, size=32)
    assert torch.equal(FAPR(base).eval().unrepaired(images).probability, model(images).sigmoid())
    with pytest.raises(ValueError, match=r"no feature maps.*default preset.*taps="):
        FAPR(base, "compact")


def test_a_tap_keeps_its_value_when_a_relu_later_works_in_place(tiny, images):
    model = tiny().eval()
    first = attach(model, size=32, taps=["norms.0", "norms.1", "norms.2"])(images).features[0]
    assert first.min() < 0
    assert torch.equal(first, model.norms[0](model.convs[0](images)))


def test_training_the_wrapper_leaves_the_base_bit_identical(tiny, images):
    user = tiny()
    model = FAPR(attach(user, size=32), "compact").requires_grad_(True).train()
    before, first = copy.deepcopy(user.state_dict()), model(images).states[0]
    optimiser = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.1)
    for _ in range(3):
        model(images).probability.mean().backward()
        optimiser.step()
    for network in user, model.base.network:
        torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(model(images).states[0], first)


def test_the_users_model_is_left_as_it_was(tiny, images):
    def state(model):
        layers = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        return layers, [(parameter.requires_grad, parameter.dtype) for parameter in model.parameters()]

    model = tiny()
    model.dropout.eval()
    model.convs[0].weight.requires_grad_(False)
    before, twin, generator = state(model), copy.deepcopy(model), torch.get_rng_state()
    attach(model, size=32).double()(images.double())
    assert state(model) == before
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch.equal(model(images), twin(images))


def test_lambdas_and_hooks_inside_the_model_reach_our_copy(tiny, images):
    class Hooked(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.seen = tiny(), nn.Conv2d(8, 1, 1), {}
            self.body.convs[0].register_forward_hook(lambda module, args, output: self.seen.update(first=output))
            self.run_body = lambda x: self.body(x)

        def forward(self, x):
            return self.run_body(x) + F.interpolate(self.head(self.seen["first"]), scale_factor=2.0)

    model = Hooked()
    model(images)
    logits = attach(model, size=32)(images).logits
    assert model.body.norms[0].num_batches_tracked == 1
    assert torch.equal(logits, model.eval()(images))


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_wrappers_are_taken_off(tiny, wrap):
    model = tiny()
    assert attach(wrap(model), size=32).fingerprint() == attach(model, size=32).fingerprint()


def test_a_471x562_image_gives_an_aligned_result(tiny):
    class Bright(tiny):
        def forward(self, images):
            return 0 * super().forward(images) + 4 * (images - 0.5)

    images = torch.zeros(1, 1, 471, 562)
    images[..., 50:200, 300:520] = 1
    mask = FAPR(attach(Bright(channels=1), size=128), "compact").eval()(images).mask
    assert mask.shape == images.shape
    assert mask[..., 51:199, 304:516].all() and mask[..., 54:196, 301:519].all()
    assert mask.sum() == mask[..., 49:201, 299:521].sum()


@pytest.mark.parametrize(("value", "message"), [(float("nan"), "NaN"), (255.0, "255")])
def test_bad_images_never_give_a_mask(tiny, images, value, message):
    images[0, 0, 0, 0] = value
    with pytest.raises(ValueError, match=message):
        FAPR(attach(tiny(), size=32), "compact")(images)


@pytest.mark.parametrize("channels", [1, 3])
def test_grey_and_rgb_images_suit_either_model(tiny, channels):
    model, grey = tiny(channels=channels).eval(), torch.rand(2, 1, 32, 32)
    base = attach(model, size=32)
    for images in grey, grey.repeat(1, 3, 1, 1):
        assert torch.equal(base(images).logits, model(grey.repeat(1, channels, 1, 1)))


def test_preprocessing(tiny, images):
    model, kept = tiny().eval(), images.clone()
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    expected = model((images - mean) / deviation)
    for preprocess in "imagenet", lambda x: x.sub_(mean).div_(deviation):
        torch.testing.assert_close(attach(model, preprocess, size=32)(images).logits, expected)
    assert torch.equal(images, kept)
    grey = images[:, :1]
    repeats = attach(model, lambda x: x.repeat(1, 3, 1, 1), size=32)
    assert torch.equal(repeats(grey).logits, model(grey.repeat(1, 3, 1, 1)))


def test_ukan_attaches_with_the_papers_pyramid(images):
    network = UKAN((32, 40, 48)).eval()
    base = attach(network, "ukan", size=32)
    assert base.channels == (4, 8, 32, 40, 48)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    logits, pyramid = network.logits_and_pyramid((images.flip(1) - mean) / deviation / 255)
    torch.testing.assert_close(base(images)[1:], (logits, tuple(pyramid)))


def test_threads_share_a_base(tiny):
    base, batches = attach(tiny(), size=32), torch.rand(16, 1, 3, 32, 32)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(base, batches)), [base(images) for images in batches])


def test_a_functions_result_survives_compiling(tiny, images):
    base = attach(tiny(), size=32, taps=["relu()#1", "relu()#2", "relu()#3"])
    torch.testing.assert_close(torch.compile(base, backend="eager")(images), base(images))


def test_a_base_copies_compiles_and_takes_an_empty_batch(tiny, images):
    base = attach(tiny(), size=32, taps=["convs.0", "norms.1", "heads.2:input"])
    torch.testing.assert_close(copy.deepcopy(base)(images), base(images))
    torch.testing.assert_close(torch.compile(base, backend="eager", fullgraph=True)(images), base(images))
    assert [maps.shape for maps in base(images[:0]).features] == [(0, 8, 16, 16), (0, 8, 8, 8), (0, 8, 4, 4)]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"output": "mask"}, ValueError, "logits"),
        ({"output": "probability"}, ValueError, "runs from"),
        ({"preprocess": "imagnet"}, ValueError, "imagenet"),
        ({"preprocess": lambda x: x[..., ::2, ::2]}, ValueError, "keep the size"),
        ({"size": 0}, ValueError, "size"),
        ({"size": 10**5}, ValueError, "at most"),
        ({"size": (1, 2, 3)}, ValueError, "pair"),
        ({"taps": []}, TypeError, "module names"),
        ({"label": 1}, ValueError, "below"),
        ({"select": "out"}, ValueError, "not a mask"),
    ],
)
def test_bad_options_are_named(tiny, options, error, message):
    with pytest.raises(error, match=message):
        attach(tiny(), **{"size": 32} | options)


def test_bad_models_are_named(tiny):
    with pytest.raises(TypeError, match=r"nn\.Module"):
        attach(tiny().state_dict())
    with pytest.raises(ValueError, match="does not run on 2 images of 32x32"):
        attach(tiny(channels=4), size=32)
    with pytest.raises(TypeError, match="dtype"):
        attach(tiny(finish=lambda logits, sides: logits > 0), size=32)
