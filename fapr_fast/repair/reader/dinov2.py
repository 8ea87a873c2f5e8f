"""The first blocks of DINOv2 with registers (Oquab et al., 2024; Darcet et al., 2024), under timm's weight names.

Written out, because timm needs torchvision, which does not import beside every build of torch.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from fapr_fast.bases.preprocessing import IMAGENET_AFFINES
from fapr_fast.ops.frozen.convolution import Convolution
from fapr_fast.ops.frozen.packing import Packing
from fapr_fast.ops.frozen.resample import interleave
from fapr_fast.ops.frozen.transformer_block import EPS, TransformerBlock, definition
from fapr_fast.repair.reader.hub import weights_file

PATCH = 14
REGISTERS = 4
FIT_ADVICE = "try again, name a copy with --set pretrained=FOLDER, or use --preset compact"


class Block(Packing):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width, EPS), nn.LayerNorm(width, EPS)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})
        self.ls1, self.ls2 = (nn.ParameterDict({"gamma": torch.full((width,), 0.1)}) for _ in range(2))

    def forward(self, tokens: Tensor) -> Tensor:
        packed = self.packed(tokens, self.pack)
        return packed(tokens) if packed else definition(tokens, *self._branches())

    def pack(self) -> TransformerBlock:
        return TransformerBlock(*self._branches())

    def _branches(self) -> tuple[list[Tensor], list[Tensor]]:
        attention = _branch(self.norm1, *self.attn.values(), gain=self.ls1["gamma"])
        return attention, _branch(self.norm2, *self.mlp.values(), gain=self.ls2["gamma"])


def _branch(*layers: Any, gain: Tensor) -> list[Tensor]:
    return [*(tensor for layer in layers for tensor in (layer.weight, layer.bias)), gain]


class DINOv2(nn.Module):
    """Square grey or RGB images in [0, 1] to each block's tokens: the class token, the registers, then the patches."""

    def __init__(self, side: int, depth: int, width: int) -> None:
        super().__init__()
        self.grid = side // PATCH
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, PATCH, PATCH)})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.reg_token = nn.Parameter(torch.zeros(1, REGISTERS, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, self.grid**2, width))
        self.requires_grad_(False)  # only the blocks are fine-tuned
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, images: Tensor) -> list[Tensor]:
        return self._through(self.patch_embed["proj"], self.blocks, images)

    def pack(self) -> Callable[[Tensor], list[Tensor]]:
        """`forward` in inference on a CPU."""
        blocks: Any = self.blocks
        return partial(self._through, Convolution.of(self.patch_embed["proj"], ()), [block.pack() for block in blocks])

    def _through(self, embed: Callable[[Tensor], Tensor], blocks: Iterable[Any], images: Tensor) -> list[Tensor]:
        patches = embed(interleave(images, IMAGENET_AFFINES)).flatten(2).transpose(1, 2)
        leading = [tokens.expand(images.shape[0], -1, -1) for tokens in (self.cls_token, self.reg_token)]
        tokens = [torch.cat([*leading, patches + _on_grid(self.pos_embed, images.shape[2] // PATCH)], 1)]
        for block in blocks:
            tokens.append(block(tokens[-1]))
        return tokens[1:]

    def load_pretrained(self, source: str | Path, advice: str = FIT_ADVICE) -> None:
        """`source` is a model on the Hugging Face hub, or a copy of its folder or safetensors file."""
        try:
            weights = load_file(weights_file(source, advice))
            weights["pos_embed"] = _on_grid(weights["pos_embed"], self.grid)
            self.load_state_dict({name: weights[name] for name in self.state_dict()})
        except (SafetensorError, KeyError, RuntimeError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
            raise ValueError(f"{source} is not timm's DINOv2 with registers, at the reader's size: {cause}") from None


def _on_grid(positions: Tensor, grid: int) -> Tensor:
    """(1, patches, width) position embeddings, resampled for a square of `grid` patches a side."""
    if positions.shape[1] == grid**2:
        return positions
    square = positions.transpose(1, 2).unflatten(2, (round(positions.shape[1] ** 0.5), -1))
    return F.interpolate(square, grid, mode="bicubic", antialias=True).flatten(2).transpose(1, 2)
