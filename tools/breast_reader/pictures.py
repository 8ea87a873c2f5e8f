"""Pictures on either side of the line between ultrasound and everything else."""

import math
import random

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFilter
from sklearn.datasets import load_sample_image
from torch import Tensor

from tools.breast_reader.scanners import as_tensor, lettering, resized


def poor_copy(picture: Tensor, draw: random.Random) -> Tensor:
    """A (1, H, H) picture that may be small, noisy or printed on a page. None of that makes it less of a scan."""
    side = picture.shape[1]
    if draw.random() < 0.25:
        picture = resized(resized(picture, (draw.randint(side // 5, side // 2),) * 2), (side, side))
    if draw.random() < 0.25:
        picture = picture + draw.uniform(0, 0.25) * torch.randn_like(picture) * draw.choice((picture, 0.3))
    if draw.random() < 0.15:
        margins = [draw.randrange(side // 4) for _ in range(4)]
        picture = resized(F.pad(picture, margins, value=draw.choice((1, draw.random()))), (side, side))
    return picture.clamp(0, 1)


def no_scan(side: int, draw: random.Random) -> Tensor:
    """(1, side, side): a part of a photograph, or overlapping shapes and clouds, whose statistics are like one's."""
    if (kind := draw.random()) < 0.4:
        return _part_of_a_photograph(side, draw)
    if kind < 0.5:  # a screen with no picture on it
        return (lettering(side, side, draw) + draw.choice((0, 0.1)) * draw.random() * torch.rand(1, side, side)).clamp(
            0, 1
        )
    shapes, other_shapes, clouds = _shapes(side, draw), _shapes(side, draw), _clouds(side, draw)
    return shapes.lerp(other_shapes, 0.4 * draw.random()).lerp(clouds, draw.choice((0, 0.2, 0.5, 1)))


def _part_of_a_photograph(side: int, draw: random.Random) -> Tensor:
    photograph = Image.fromarray(load_sample_image(draw.choice(("china.jpg", "flower.jpg")))).convert("L")
    across, down = (draw.randint(length // 4, length) for length in photograph.size)
    left, top = draw.randint(0, photograph.width - across), draw.randint(0, photograph.height - down)
    part = photograph.resize((side, side), box=(left, top, left + across, top + down)).rotate(90 * draw.randrange(4))
    return as_tensor(part)[None] ** math.exp(draw.uniform(-0.5, 0.8))


def _shapes(side: int, draw: random.Random) -> Tensor:
    page = Image.new("L", (2 * side, 2 * side), draw.randrange(256))
    pen, smallest = ImageDraw.Draw(page), draw.uniform(3, 40)
    for _ in range(round(math.exp(draw.uniform(1, 6.5)))):
        x, y, shade = draw.uniform(0, 2 * side), draw.uniform(0, 2 * side), draw.randrange(256)
        across, down = (smallest / draw.uniform(0.02, 1) for _ in range(2))
        box = (x - across, y - down, x + across, y + down)
        corners = [(x + draw.uniform(-across, across), y + draw.uniform(-down, down)) for _ in range(4)]
        paint, place = draw.choice(
            [(pen.ellipse, box), (pen.rectangle, box), (pen.polygon, corners), (pen.line, corners)]
        )
        paint(place, shade)
    page = page.filter(ImageFilter.GaussianBlur(draw.choice((0, 0, 1, 4)))).reduce(2)
    return as_tensor(page)[None]


def _clouds(side: int, draw: random.Random) -> Tensor:
    roughness = draw.uniform(-1, 0.3)
    octaves = (
        cells**roughness * F.interpolate(torch.randn(1, 1, cells, cells), side, mode="bicubic")[0]
        for cells in (2, 4, 8, 16, 32, 64, 128, 256)
    )
    clouds = torch.stack(list(octaves)).sum(0)
    return (draw.uniform(0.3, 0.7) + draw.uniform(0.03, 0.25) * clouds / clouds.std()).clamp(0, 1)
