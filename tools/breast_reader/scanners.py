"""Random changes that stand in for other hospitals: their depth and zoom, their machines' look, and their screens."""

import io
import math
import random
import string

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

NEAREST_ZOOM, FARTHEST_ZOOM = 0.5, 1.15  # the share of the scan's side that is in view
MAX_LOG_ASPECT = 0.5
MAX_TURN = math.radians(12)
LEAST_SHARE_OF_SCREEN = 0.55
BLACK = 0.03


def as_elsewhere(scan: Tensor, truth: Tensor, draw: random.Random) -> tuple[Tensor, Tensor]:
    """`scan` and `truth` are (1, H, W), and keep that shape."""
    maps = torch.cat([scan, truth])
    scan, truth = _in_another_view(_widened(maps, draw) if draw.random() < 0.25 else maps, draw).split(1)
    if draw.random() < 0.35:
        scan = _shadowed(scan, truth, draw)
    if draw.random() < 0.85:
        scan = _from_another_machine(scan, draw)
    if draw.random() < 0.15:
        scan = _marked(scan, truth, draw)
    if draw.random() < 0.25:
        scan, truth = _on_a_screen(torch.cat([scan, truth]), draw).split(1)
    if draw.random() < 0.15:
        scan = as_jpeg(scan, draw.randint(35, 90))
    return scan, truth.round()


def without_screen(scan: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The picture alone, so that a data set cannot be told by the text around its scans."""
    rows, columns = picture_in(scan, truth)
    return resized(torch.cat([scan, truth])[:, rows, columns], scan.shape[1:]).split(1)


def picture_in(scan: Tensor, truth: Tensor) -> tuple[slice, slice]:
    """The rows and columns of a screen that the ultrasound fills."""
    lit = (scan[0] > BLACK).float()
    left, right = _longest_run((lit.mean(0) > 0.4) | truth[0].bool().any(0))
    top, bottom = _longest_run((lit[:, left:right].mean(1) > 0.5) | truth[0].bool().any(1))
    return slice(top, bottom), slice(left, right)


def _longest_run(flags: Tensor) -> tuple[int, int]:
    edges = F.pad(flags.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    return max(edges, key=lambda run: run[1] - run[0], default=(0, len(flags)))


def resized(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(maps[None], size, mode="bilinear", antialias=True)[0].clamp(0, 1)


def as_jpeg(scan: Tensor, quality: int) -> Tensor:
    _as_picture(scan).save(file := io.BytesIO(), "JPEG", quality=quality)
    return as_tensor(Image.open(file))[None]


def as_tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture)) / 255


def _as_picture(scan: Tensor) -> Image.Image:
    return Image.fromarray((255 * scan[0]).round().byte().numpy())


def _widened(maps: Tensor, draw: random.Random) -> Tensor:
    """A smaller lesion: the tissue beside and below it is mirrored outwards, and fades with depth."""
    _, height, width = maps.shape
    rows, columns = maps[1].nonzero(as_tuple=True)
    if not len(rows):
        return maps
    room = (columns.min(), width - 1 - columns.max(), 0, height - 1 - rows.max())
    wider = F.pad(maps, [int(draw.uniform(0.4, 1) * pixels) for pixels in room], "reflect")
    wider[0, height:] *= torch.linspace(1, draw.random(), wider.shape[1] - height)[:, None]
    return resized(wider, (height, width))


def _marked(scan: Tensor, truth: Tensor, draw: random.Random) -> Tensor:
    """What a sonographer adds: a Doppler box with spots of flow, as they look in grey, or calipers on the lesion."""
    picture, (_, height, width) = _as_picture(scan), scan.shape
    pen, lesion = ImageDraw.Draw(picture), truth[0].round().nonzero().flip(1)
    if draw.random() < 0.5 or not len(lesion):
        left, top = draw.randrange(width // 3), draw.randrange(height // 4)
        right, bottom = width - draw.randrange(width // 3), height - draw.randrange(height // 2)
        pen.rectangle((left, top, right, bottom), outline=draw.randint(130, 255))
        for _ in range(draw.randrange(12)):
            x, y = draw.uniform(left, right), draw.uniform(top, bottom)
            pen.ellipse((x, y, x + draw.uniform(2, 12), y + draw.uniform(2, 8)), draw.randint(60, 210))
    else:
        for axis in range(draw.randint(1, 2)):
            for x, y in lesion[torch.stack([lesion[:, axis].argmin(), lesion[:, axis].argmax()])].tolist():
                pen.text((x, y), "+x"[axis], 255, ImageFont.load_default(11), anchor="mm")
    return as_tensor(picture)[None]


def _in_another_view(maps: Tensor, draw: random.Random) -> Tensor:
    """A mirrored, turned and stretched window that holds the whole lesion."""
    zoom = draw.triangular(NEAREST_ZOOM, FARTHEST_ZOOM, 1.0)
    stretch = math.exp(draw.uniform(-MAX_LOG_ASPECT, MAX_LOG_ASPECT) / 2)
    across, right = _window(maps[1].bool().any(0), zoom * stretch, draw)
    along, down = _window(maps[1].bool().any(1), zoom / stretch, draw)
    turn, mirror = draw.triangular(-MAX_TURN, MAX_TURN), draw.choice((-1, 1))
    cos, sin = math.cos(turn), math.sin(turn)
    move = torch.tensor([[[mirror * across * cos, -along * sin, right], [mirror * across * sin, along * cos, down]]])
    grid = F.affine_grid(move, [1, *maps.shape], align_corners=False)
    return F.grid_sample(maps[None], grid, align_corners=False)[0].clamp(0, 1)


def _window(lesion: Tensor, reach: float, draw: random.Random) -> tuple[float, float]:
    """Half the length and the centre of a window, on an axis that runs from -1 to 1."""
    places = torch.linspace(-1, 1, len(lesion))[lesion].tolist() or [draw.uniform(-1, 1)]
    reach = max(reach, 0.55 * (places[-1] - places[0]))
    slack = abs(1 - reach) + 0.05
    margin = 0.05 * reach
    return reach, draw.uniform(max(-slack, places[-1] + margin - reach), min(slack, places[0] - margin + reach))


def _shadowed(scan: Tensor, truth: Tensor, draw: random.Random) -> Tensor:
    """A dark band that runs down from the lesion or from anywhere, and is no part of the mask."""
    _, height, width = scan.shape
    if draw.random() < 0.5:
        band = truth.cummax(1).values - truth
    else:
        band = torch.zeros_like(scan)
        left = draw.randrange(width)
        band[:, draw.randrange(height // 2) :, max(left - draw.randint(8, width // 4), 0) : left] = 1
    soft = resized(resized(band, (height // 16, width // 8)), (height, width))
    return scan * (1 - draw.uniform(0.3, 0.85) * soft)


def _from_another_machine(scan: Tensor, draw: random.Random) -> Tensor:
    size = scan.shape[1:]
    smooth = resized(resized(scan, tuple(round(side * draw.uniform(0.3, 0.7)) for side in size)), size)
    scan = scan.lerp(smooth, draw.uniform(-0.8, 1))  # below 0 it sharpens
    if draw.random() < 0.4:
        grain = torch.rand(1, *(round(side * draw.uniform(0.3, 1)) for side in size))
        scan = scan * (1 + draw.uniform(0, 0.8) * (resized(grain, size) - 0.5))
    gain = (0.6 * (resized(torch.rand(1, 4, 2), size) - 0.5)).exp()
    scan = (scan * gain).clamp(0, 1) ** math.exp(draw.triangular(-0.45, 0.7, 0))
    return (draw.triangular(0.45, 1.35, 1.0) * scan + draw.triangular(-0.1, 0.2, 0)).clamp(0, 1)


def _on_a_screen(maps: Tensor, draw: random.Random) -> Tensor:
    """The picture, smaller and at times cut to a fan, among text and a grey scale."""
    _, height, width = maps.shape
    rows, columns = (round(side * draw.uniform(LEAST_SHARE_OF_SCREEN, 1)) for side in (height, width))
    picture = resized(maps, (rows, columns))
    if draw.random() < 0.25:
        fan = torch.linspace(-1, 1, columns).abs() < torch.linspace(draw.uniform(0.4, 0.9), 1.2, rows)[:, None]
        picture = picture * (fan if fan[picture[1] > 0].all() else 1)
    top, left = draw.randint(0, height - rows), draw.randint(0, width - columns)
    screen = torch.stack([lettering(height, width, draw), torch.zeros(height, width)])
    screen[:, top : top + rows, left : left + columns] = picture
    return screen


def lettering(height: int, width: int, draw: random.Random) -> Tensor:
    page = Image.new("L", (width, height), draw.choice((0, 0, 0, draw.randrange(50))))
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(draw.randint(6, 12))
    if draw.random() < 0.4:
        pen.rectangle((0, 0, width, draw.randint(5, 25)), draw.randrange(160))
    if draw.random() < 0.6:
        bar = Image.linear_gradient("L").rotate(180).resize((draw.randint(3, 8), draw.randint(40, 120)))
        page.paste(bar, (draw.choice((draw.randrange(20), width - draw.randint(8, 28))), draw.randrange(height // 2)))
    for _ in range(draw.randrange(50)):
        word = "".join(draw.choices(string.ascii_uppercase + string.digits, k=draw.randint(1, 8)))
        pen.text((draw.randrange(-10, width), draw.randrange(height)), word, draw.randint(130, 255), font)
    return as_tensor(page)
