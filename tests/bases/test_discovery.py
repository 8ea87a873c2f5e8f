"""`attach(model)` on models that it has not been told about."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fapr_fast import attach
from fapr_fast.bases import UKAN
from fapr_fast.bases.snapshot import tensors_in


def unit(inputs, width, **options):
    return nn.Sequential(nn.Conv2d(inputs, width, 3, padding="same", **options), nn.BatchNorm2d(width), nn.ReLU(True))


def grow(x, like):
    return F.interpolate(x, like.shape[2:], mode="bilinear")


class GatedUNet(nn.Module):
    """Like CMUNet: one shared pool, a mixer at the bottleneck and gates on the skips."""

    def __init__(self):
        super().__init__()
        self.pool = nn.MaxPool2d(2)
        self.down = nn.ModuleList(unit(a, b) for a, b in [(3, 4), (4, 8), (8, 16), (16, 32)])
        self.mixer = unit(32, 32, groups=32)
        self.gates = nn.ModuleList(nn.Conv2d(width, width, 1) for width in (16, 8, 4))
        self.up = nn.ModuleList(unit(3 * width, width) for width in (16, 8, 4))
        self.head = nn.Conv2d(4, 1, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for down in self.down[1:]:
            skips.append(down(self.pool(skips[-1])))
        x = skips[-1] + self.mixer(skips[-1])
        self.pyramid = [*skips[1:-1], x]
        for skip, gate, up in zip(skips[-2::-1], self.gates, self.up, strict=True):
            x = up(torch.cat([grow(x, skip), skip * gate(skip).sigmoid()], 1))
        return self.head(x)


class FunctionalNet(nn.Module):
    """No submodule at all, and like MSAGHNet it feeds the resized image to every level."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(b, a + 1, 3, 3) / 4 for a, b in [(1, 8), (8, 16), (16, 24)])
        self.head = nn.Parameter(torch.randn(1, 48, 1, 1) / 8)

    def forward(self, images):
        x, self.pyramid = images, []
        for weight in self.weights:
            x = F.relu(F.max_pool2d(F.conv2d(torch.cat([x, grow(images, x)], 1), weight, padding=1), 2))
            self.pyramid.append(x)
        return F.conv2d(torch.cat([grow(skip, images) for skip in self.pyramid], 1), self.head)


class TokenStage(nn.Module):
    def __init__(self, inputs, width, tokens):
        super().__init__()
        self.embed, self.mix, self.norm = nn.Conv2d(inputs, width, 2, 2), nn.Linear(width, width), nn.LayerNorm(width)
        self.tokens = tokens

    def forward(self, x):
        x = self.embed(x)
        x = x.flatten(2).transpose(1, 2) if self.tokens else x.permute(0, 2, 3, 1)
        return self.norm(x + self.mix(x))


class TokenNet(nn.Module):
    """At 32x32 its stages have 16 channels of 16x16 and 64 channels of 64 tokens: the shape hides the layout."""

    def __init__(self, tokens):
        super().__init__()
        self.stages = nn.ModuleList(TokenStage(a, b, tokens) for a, b in [(3, 16), (16, 64), (64, 16)])
        self.head = nn.Conv2d(96, 1, 1)

    def forward(self, images):
        x, self.pyramid = images, []
        for stage in self.stages:
            x = stage(x).reshape(len(x), x.shape[2] // 2, x.shape[3] // 2, -1).permute(0, 3, 1, 2)
            self.pyramid.append(x)
        return self.head(torch.cat([grow(skip, images) for skip in self.pyramid], 1))


class PlainViT(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.cls, self.head = nn.Conv2d(3, 16, 8, 8), nn.Parameter(torch.randn(1, 1, 16)), nn.Linear(16, 1)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first) for _ in range(4))
        self.token_axis = int(batch_first)

    def forward(self, images):
        grid = self.embed(images)
        x = torch.cat([self.cls.expand(len(grid), -1, -1), grid.flatten(2).mT], 1).transpose(1, self.token_axis)
        for block in self.blocks:
            x = block(x)
        return grow(self.head(x.transpose(1, self.token_axis)[:, 1:]).mT.unflatten(2, grid.shape[2:]), images)


class ContextNet(nn.Module):
    """Its pooled context is coarser than the bottleneck, but is no level of the pyramid."""

    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Conv2d(a, b, 3, 2, 1) for a, b in [(3, 8), (8, 16), (16, 32)])
        self.context, self.head = nn.Sequential(nn.AdaptiveAvgPool2d(2), unit(32, 4)), nn.Conv2d(36, 1, 1)

    def forward(self, images):
        x, self.pyramid = images, []
        for stage in self.stages:
            self.pyramid.append(x := stage(x))
        return grow(self.head(torch.cat([x, grow(self.context(x), x)], 1)), images)


def check_base(model, size, base=None):
    """The base gives the model's own mask, and a pyramid that halves."""
    base = base or attach(model, size=size)
    images = torch.rand(3, base.wiring.image_channels, *size)
    output = base(images)
    with torch.no_grad():
        scores = next(iter(tensors_in(model.eval()(images)).values()))
    expected = scores.sigmoid() if scores.shape[1] == 1 else scores.softmax(1)[:, 1:]
    torch.testing.assert_close(output.probability, expected, atol=1e-6, rtol=0)
    assert 3 <= len(output.features) <= 6
    for maps, channels in zip(output.features, base.channels, strict=True):
        size = -(-size[0] // 2), -(-size[1] // 2)
        assert maps.shape == (3, channels, *size)
    return base, output


@pytest.mark.parametrize("size", [(32, 32), (48, 64)])
@pytest.mark.parametrize(
    "build",
    [GatedUNet, FunctionalNet, ContextNet, lambda: TokenNet(True), lambda: TokenNet(False)],
    ids=["gated", "functional", "context", "tokens", "channels-last"],
)
def test_the_taps_are_the_skips_and_the_bottleneck(build, size):
    model = build()
    _, output = check_base(model, size)
    torch.testing.assert_close(output.features, tuple(model.pyramid))


@pytest.mark.parametrize("tokens", [True, False])
def test_named_taps_are_unfolded_from_tokens_and_channels_last(tokens):
    model = TokenNet(tokens)
    _, output = check_base(model, (32, 32), attach(model, size=32, taps=["stages.2", "stages.0", "stages.1"]))
    torch.testing.assert_close(output.features, tuple(model.pyramid))


@pytest.mark.parametrize("batch_first", [True, False])
def test_one_resolution_gives_taps_at_several_depths(batch_first):
    base, _ = check_base(PlainViT(batch_first), (32, 48))
    assert len({tap.site for tap in base.wiring.taps}) == 3


def test_a_dilated_stack_is_pooled_into_a_pyramid():
    model = nn.Sequential(unit(1, 4), unit(4, 8, dilation=2), unit(8, 12, dilation=4), nn.Conv2d(12, 1, 1))
    base, _ = check_base(model, (21, 35))
    assert base.channels == (4, 8, 12)


@pytest.mark.parametrize("build", [GatedUNet, FunctionalNet, lambda: TokenNet(True), lambda: PlainViT(True)])
def test_native_size_keeps_the_models_own_output(build):
    model = build()
    base = attach(model, size=None)
    for size in [(40, 24), (37, 51)]:
        check_base(model, size, base)


def test_native_size_pads_for_a_model_that_needs_multiples():
    from monai.networks.nets import UNet

    model = UNet(2, 1, 1, (4, 8, 16, 16), (2, 2, 2)).eval()
    base, images = attach(model, size=None), torch.rand(1, 1, 37, 51)
    output = base(images)
    expected = model(F.pad(images, (0, 5, 0, 3), "replicate"))[..., :37, :51]
    torch.testing.assert_close(output.logits, expected)
    assert [maps.shape[2:] for maps in output.features] == [(19, 26), (10, 13), (5, 7)]
    assert "multiple of 8" in str(base)


@pytest.mark.parametrize(
    ("arch", "encoder", "options", "channels"),
    [
        ("Unet", "tu-test_resnet", {"in_channels": 1, "decoder_channels": (8,) * 5}, (32, 32, 48, 192, 96)),
        ("DeepLabV3", "mobilenet_v2", {"decoder_channels": 8, "classes": 2}, (16, 24, 32, 96, 1280)),
        ("PSPNet", "mobilenet_v2", {"psp_out_channels": 8, "aux_params": {"classes": 2}}, (16, 24, 32)),
        ("Segformer", "mit_b0", {"decoder_segmentation_channels": 8}, (32, 32, 64, 160, 256)),
    ],
)
def test_segmentation_models_pytorch(arch, encoder, options, channels):
    import segmentation_models_pytorch as smp

    base, _ = check_base(smp.create_model(arch, encoder, None, **options), (64, 96))
    assert base.channels == channels
    assert "encoder[2]" in str(base)


@pytest.mark.parametrize(
    ("name", "arguments", "channels"),
    [
        ("BasicUNet", (2, 3, 2, (4, 4, 8, 16, 32, 4)), (4, 8, 16, 32)),
        ("AttentionUnet", (2, 1, 1, (4, 8, 16, 32), (2, 2, 2)), (8, 16, 32)),
        ("SegResNet", (2, 8, 1, 2), (16, 32, 64)),
    ],
)
def test_monai(name, arguments, channels):
    from monai.networks import nets

    base, _ = check_base(getattr(nets, name)(*arguments), (32, 48))
    assert base.channels == channels


def test_monai_unetr():
    pytest.importorskip("einops")
    from monai.networks.nets import UNETR

    base, _ = check_base(UNETR(1, 2, (48, 64), 4, 16, 16, 2, spatial_dims=2), (48, 64))
    assert base.channels == (16,) * 4


def test_torchvision():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    base, _ = check_base(lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=1), (50, 70))
    assert base.channels == (16, 24, 40, 960)


def test_a_wrapped_ukan_shows_the_papers_pyramid():
    network, images = UKAN((32, 40, 48)).eval(), torch.rand(2, 3, 64, 64)
    features = attach(nn.Sequential(nn.Identity(), network), size=64)(images).features
    torch.testing.assert_close(list(features), network.logits_and_pyramid(images)[1])


class Opaque(nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy().clip(0))


def test_the_trace_bridges_code_that_it_cannot_see():
    stages = [layer for a, b in [(1, 4), (4, 8), (8, 12)] for layer in (nn.Conv2d(a, b, 2, 2), Opaque())]
    model = nn.Sequential(*stages, nn.Conv2d(12, 1, 1), nn.Upsample(scale_factor=8), Opaque())
    with pytest.raises(ValueError, match="may be logits or a probability"):
        attach(model, size=32)
    base, _ = check_base(model, (32, 32), attach(model, size=32, output="logits"))
    assert base.channels == (4, 8, 12)


def test_maps_that_do_not_lead_to_the_mask_serve_when_no_others_do():
    model = ContextNet()
    model.register_forward_hook(lambda module, args, output: args[0][:, :1])
    assert check_base(model, (32, 32))[0].channels == (8, 16, 32)


def test_errors_list_the_candidates():
    with pytest.raises(ValueError, match=r"'encoder' is not a feature map.*down\.1 \(8x16x16\)"):
        attach(GatedUNet(), size=32, taps=["encoder"])
    with pytest.raises(ValueError, match="pool#1 to pool#3"):
        attach(GatedUNet(), size=32, taps=["pool"])


def test_every_printed_tap_can_be_named():
    for model in GatedUNet(), FunctionalNet(), PlainViT(True):
        found = attach(model, size=32)
        named = attach(model, size=32, taps=[str(tap.site) for tap in found.wiring.taps])
        assert named.fingerprint() == found.fingerprint()
    assert attach(GatedUNet(), size=32, taps=["pool#1", "pool#2", "pool#3"]).channels == (4, 8, 16)
