"""U-KAN (Li et al., AAAI 2025), under the parameter names of its published checkpoints."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from fapr_fast.bases.networks.ukan_layers import ConvPair, KANBlock, KANLinear, PatchEmbedding, to_maps, to_tokens
from fapr_fast.ops.checks import check_count, check_maps
from fapr_fast.ops.frozen.resample import double, halve


class UKAN(nn.Module):
    """Images (N, in_channels, H, W) of any size to logits (N, classes, H, W)."""

    def __init__(self, widths: Sequence[int] = (128, 160, 256), in_channels: int = 3, classes: int = 1) -> None:
        super().__init__()
        if len(widths) != 3:
            raise ValueError(f"U-KAN takes three widths, got {tuple(widths)}")
        for width in widths:
            check_count("a U-KAN width", width, 8)
        a, b, c = self.widths = tuple(widths)
        self.in_channels = in_channels
        self.channels = (a // 8, a // 4, a, b, c)

        self.encoder1 = ConvPair(in_channels, a // 8, a // 8)
        self.encoder2 = ConvPair(a // 8, a // 4, a // 4)
        self.encoder3 = ConvPair(a // 4, a, a)
        self.patch_embed3, self.block1, self.norm3 = PatchEmbedding(a, b), nn.Sequential(KANBlock(b)), nn.LayerNorm(b)
        self.patch_embed4, self.block2, self.norm4 = PatchEmbedding(b, c), nn.Sequential(KANBlock(c)), nn.LayerNorm(c)
        self.decoder1, self.dblock1, self.dnorm3 = ConvPair(c, c, b), nn.Sequential(KANBlock(b)), nn.LayerNorm(b)
        self.decoder2, self.dblock2, self.dnorm4 = ConvPair(b, b, a), nn.Sequential(KANBlock(a)), nn.LayerNorm(a)
        self.decoder3 = ConvPair(a, a, a // 4)
        self.decoder4 = ConvPair(a // 4, a // 4, a // 8)
        self.decoder5 = ConvPair(a // 8, a // 8, a // 8)
        self.final = nn.Conv2d(a // 8, classes, 1)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "UKAN":
        """The U-KAN that holds these weights, in eval mode. Its sizes are read from them."""
        try:
            widths = [len(state[f"{norm}.weight"]) for norm in ("dnorm4", "norm3", "norm4")]
            network = cls(widths, state["encoder1.conv.0.weight"].shape[1], len(state["final.weight"]))
        except KeyError as name:
            raise ValueError(f"these are not U-KAN's weights: {name} is missing") from None
        network.load_state_dict(state)
        return network.eval()

    def kan_parameters(self) -> Iterator[nn.Parameter]:
        """The weights that the authors train 100 times faster than the rest."""
        for module in self.modules():
            if isinstance(module, KANLinear):
                yield from module.parameters()

    def forward(self, images: Tensor) -> Tensor:
        return self.logits_and_pyramid(images)[0]

    def logits_and_pyramid(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The logits, and the four skips and the bottleneck, each half the size of the last, rounded up."""
        check_maps("images", images, self.in_channels)
        skip1 = halve(self.encoder1(images))
        skip2 = halve(self.encoder2(skip1))
        skip3 = halve(self.encoder3(skip2))
        skip4 = to_maps(self.norm3(self.block1(self.patch_embed3(skip3))))
        bottleneck = to_maps(self.norm4(self.block2(self.patch_embed4(skip4))))

        x = _joined(self.decoder1(bottleneck), skip4)
        x = to_maps(self.dnorm3(self.dblock1(to_tokens(x))))
        x = _joined(self.decoder2(x), skip3)
        x = to_maps(self.dnorm4(self.dblock2(to_tokens(x))))
        x = _joined(self.decoder3(x), skip2)
        x = _joined(self.decoder4(x), skip1)
        # A 1x1 convolution commutes with upsampling, which then has one map to double.
        logits = double(self.final(self.decoder5(x)), images.shape[2:]).contiguous()
        return logits, [skip1, skip2, skip3, skip4, bottleneck]


def _joined(x: Tensor, skip: Tensor) -> Tensor:
    return double(x, skip.shape[2:], skip)


def published_preprocess(images: Tensor) -> Tensor:
    """What the authors' loader does to RGB in [0, 1]: BGR order, ImageNet normalisation, then /255 again."""
    # The statistics stay in RGB order, as in that loader.
    blue, green, red = images.expand(-1, 3, -1, -1).flip(1).unbind(1)
    return torch.stack([(blue - 0.485) / 0.229, (green - 0.456) / 0.224, (red - 0.406) / 0.225], 1) / 255
