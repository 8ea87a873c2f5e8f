"""How much masks flicker on loops that are made from labelled stills: `python -m benchmarks.flicker RUN CASES`."""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np
import scipy
import torch

import fapr_fast as fapr
from fapr_fast.data import Case, load_image, load_truth
from fapr_fast.data.frames import Header
from fapr_fast.data.sampling import spread
from fapr_fast.predict.scans import Scan, segment
from fapr_fast.predict.steady import Steadier
from fapr_fast.repair.scans import resize

TIME, SIZE = np.arange(16), (256, 256)
# Each frame's movement down and across in pixels and its zoom, then the deviation of the new speckle on every frame.
LOOPS = {
    "drift of 3 px": (0 * TIME, np.round(3 * np.sin(0.8 * TIME)), 1 + 0 * TIME, 0.0),
    "drift and new speckle": (1.5 * np.sin(0.5 * TIME), 3 * np.sin(0.5 * TIME), 1 + 0 * TIME, 0.12),
    "30 px, zoom, speckle": (10 * np.sin(0.6 * TIME), 30 * np.sin(0.3 * TIME), 1 + 0.25 * np.sin(0.45 * TIME), 0.12),
}


def loop_of(case: Case, kind: str) -> tuple[torch.Tensor, np.ndarray]:
    image, truth = (resize(maps[None].float(), SIZE)[0, 0].numpy() for maps in (load_image(case), load_truth(case)))
    *poses, speckle = LOOPS[kind]
    centre = np.array(scipy.ndimage.center_of_mass(truth))
    images, truths = (
        np.stack(
            [
                scipy.ndimage.affine_transform(
                    own, [1 / zoom] * 2, centre - (centre + move) / zoom, order=1, mode="mirror"
                )
                for *move, zoom in zip(*poses, strict=True)
            ]
        )
        for own in (image, truth)
    )
    noise = scipy.ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(images.shape), (0, 1, 1))
    return torch.from_numpy(images * (1 + speckle * noise / noise.std())).float().clamp(0, 1)[:, None], truths > 0.5


def scores(maps: list[torch.Tensor], truths: np.ndarray) -> list[float]:
    def dice(first: np.ndarray, second: np.ndarray) -> float:
        return float(
            np.mean((2 * (first & second).sum((1, 2)) + 1e-9) / (first.sum((1, 2)) + second.sum((1, 2)) + 1e-9))
        )

    masks = torch.cat(maps)[:, 0].numpy() >= 0.5
    return [np.ptp(masks.sum((1, 2)) / truths.sum((1, 2))), dice(masks[1:], masks[:-1]), dice(masks, truths)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("cases")
    parser.add_argument("--scans", type=int, default=12, help="how many test scans, evenly spread")
    args = parser.parse_args()
    model = fapr.load(args.run).eval()
    model.accepted = True
    cases = spread([case for case in fapr.read_cases(args.cases) if case.split == "test"], args.scans)
    print("loop | masks | area swing, % | Dice with the last frame | Dice | loops that swing more than the base's")
    for kind in LOOPS:
        rows = defaultdict(list)
        for case in cases:
            images, truths = loop_of(case, kind)
            header, steadier = Header(SIZE, len(images), ""), Steadier()
            scans = [
                Scan(Case("", Path(), frame=frame), header, (image,), None, None, None)
                for frame, image in enumerate(images.split(1))
            ]
            apart = segment(scans, model, True, None)
            rows["base"].append(scores([one.before for one in apart], truths))
            rows["each frame"].append(scores([one.after for one in apart], truths))
            rows["steadied"].append(scores([one.after for one in steadier(apart) + steadier([])], truths))
        for name, own in rows.items():
            worse = sum(mine[0] > base[0] for mine, base in zip(own, rows["base"], strict=True))
            print(kind, name, *(f"{100 * mean:.1f}" for mean in np.mean(own, 0)), worse, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
