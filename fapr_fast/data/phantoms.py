"""Synthetic ultrasound: speckle with lesions, and the shadows and mimics that mislead a segmentor."""

import csv
from pathlib import Path

import numpy as np
import scipy
import torch
from PIL import Image

from fapr_fast.data.case import Split
from fapr_fast.files import staged_folder

_DYNAMIC_RANGE = 50  # decibels from black to white
_SPLIT_CYCLE: tuple[Split, ...] = ("train", "val", "test", "train", "train", "train", "val", "test", "train", "train")


class _Tissue:
    """An echo strength in decibels for each pixel, over coordinates from 0 to 1."""

    def __init__(self, random: np.random.Generator, size: tuple[int, int]) -> None:
        self.random, self.size = random, size
        self.depth = np.linspace(0, 1, size[0], dtype=np.float32)[:, None]
        self.across = np.linspace(0, 1, size[1], dtype=np.float32)[None]
        layers = 2.6 * self.texture(16, 4) + 1.6 * self.texture(40, 10)
        self.echo = layers + 7 * np.exp(-self.depth / 0.05) - random.uniform(3, 10) * self.depth

    def texture(self, rows: int, columns: int) -> np.ndarray:
        coarse = Image.fromarray(self.random.standard_normal((rows, columns), np.float32))
        return np.asarray(coarse.resize(self.size[::-1], Image.Resampling.BICUBIC))

    def blob(self, x: float, y: float, radius: float, flatness: float, lobes: float) -> np.ndarray:
        """Distance from the centre of a lobed ellipse, as a fraction of the way to its outline."""
        offset = (self.across - x + 1j * (self.depth - y)) * np.complex64(np.exp(1j * self.random.normal(0, 0.3)))
        wide, tall = offset.real / radius, offset.imag / (radius * flatness)
        angle = np.arctan2(tall, wide)
        ripple = sum(np.cos(k * angle + self.random.uniform(0, 2 * np.pi)) / k for k in (2, 3, 5))
        return np.hypot(wide, tall) / (1 + lobes * ripple)

    def beam(self, x: float, y: float, half_width: float, gain: float) -> None:
        """A shadow, or enhancement, from a point downwards."""
        self.echo += (
            gain * np.exp(-(((self.across - x) / half_width) ** 4)) * scipy.special.expit((self.depth - y) / 0.04)
        )

    def add_mimic(self) -> None:
        """A fat lobule: dark like a lesion, but flatter and softer, with nothing behind it."""
        uniform = self.random.uniform
        distance = self.blob(uniform(0.1, 0.9), uniform(0.15, 0.85), uniform(0.07, 0.2), uniform(0.25, 0.5), 0.2)
        self.echo -= uniform(4, 10) * scipy.special.expit((1 - distance) / 0.2)

    def add_lesion(self, faint: bool) -> np.ndarray:
        uniform = self.random.uniform
        x, y, radius, flatness = uniform(0.25, 0.75), uniform(0.25, 0.6), uniform(0.08, 0.22), uniform(0.55, 0.95)
        distance = self.blob(x, y, radius, flatness, uniform(0.05, 0.3))
        inside = scipy.special.expit((1 - distance) / uniform(0.03, 0.1))
        contrast = uniform(4, 7) if faint else uniform(9, 18)
        self.echo += inside * (2 * self.texture(8, 8) - 0.4 * (self.echo - self.echo.mean()) - contrast)
        self.beam(x, y + radius * flatness, 0.8 * radius, uniform(-12, -5) if uniform() < 0.35 else uniform(1, 6))
        return distance < 1

    def scan(self) -> np.ndarray:
        """Random scatterers under a beam that is wider than it is deep, then log compression."""
        spread = max(0.4, min(self.size) / 320)
        scatterers = self.random.standard_normal((2, *self.size), np.float32)
        envelope = np.hypot(*scipy.ndimage.gaussian_filter(scatterers, (0, spread, 2 * spread)))
        speckle = 20 * np.log10(envelope / envelope.mean() + 0.25)
        return np.clip(self.random.uniform(0.5, 0.62) + (self.echo + speckle) / _DYNAMIC_RANGE, 0, 1)


def phantom(seed: int, size: int | tuple[int, int] = 128, *, normal: bool = False) -> tuple[torch.Tensor, torch.Tensor]:
    """A float32 (1, H, W) scan in [0, 1] and its bool mask, which is empty for a normal scan."""
    shape = (size, size) if isinstance(size, int) else (size[0], size[1])
    if min(shape) < 16:
        raise ValueError(f"a phantom needs at least 16 pixels a side, not {size}")
    random = np.random.default_rng(seed)
    tissue = _Tissue(random, shape)
    for _ in range(random.integers(0, 3)):
        tissue.add_mimic()
    if random.uniform() < 0.4:  # a rib or a ligament
        tissue.beam(random.uniform(), random.uniform(0.1, 0.6), random.uniform(0.04, 0.12), random.uniform(-14, -6))
    mask = np.zeros(shape, bool) if normal else tissue.add_lesion(faint=random.uniform() < 0.25)
    return torch.from_numpy(tissue.scan().astype(np.float32))[None], torch.from_numpy(mask)[None]


def write_phantoms(
    folder: str | Path, count: int, size: int | tuple[int, int] = 128, seed: int = 0, *, normal_share: float = 0.0
) -> Path:
    """Fill a new folder with images/, masks/ and a cases.csv, split 60:20:20, and return the CSV's path."""
    random = np.random.default_rng(seed)
    with staged_folder(folder) as scratch, (scratch / "cases.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["case", "image", "mask", "split", "class"])
        for index in range(count):
            name, normal = f"phantom_{index:04d}", random.uniform() < normal_share
            image, mask = phantom(int(random.integers(2**63)), size, normal=normal)
            for subfolder, values in (("images", image), ("masks", mask.float())):
                (scratch / subfolder).mkdir(exist_ok=True)
                picture = Image.fromarray(values[0].mul(255).round().byte().numpy())
                picture.save(scratch / subfolder / f"{name}.png", compress_level=1)
            split = _SPLIT_CYCLE[index % len(_SPLIT_CYCLE)]
            table.writerow([name, f"images/{name}.png", f"masks/{name}.png", split, "normal" if normal else "lesion"])
    return Path(folder) / "cases.csv"
