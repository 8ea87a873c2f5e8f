import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from fapr_fast.data import Case
from fapr_fast.predict import predict
from fapr_fast.predict.scans import Failure, Scan, Segmented
from fapr_fast.predict.steady import REACH, Steadier
from fapr_fast.repair.method import Method
from fapr_fast.repair.result import Refined

ROWS, COLUMNS = np.mgrid[:128, :128]


def disc(column=64, radius=18, row=60):
    return np.hypot(ROWS - row, COLUMNS - column) < radius


def tissue(mask, seed=0):
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(mask.shape), 2)
    return np.clip(0.75 + 0.4 * texture - 0.5 * mask, 0, 1)


def frames(images, masks, routed=True, loop="x"):
    made = []
    for frame, maps in enumerate(zip(images, masks, strict=True)):
        image, mask = (torch.tensor(values, dtype=torch.float32)[None, None] for values in maps)
        scan = Scan(Case(f"{loop}{frame}", Path(loop), frame=frame), None, (image,), None, None, None)
        made.append(Segmented(scan, mask, mask, 0.5, routed, ""))
    return made


def steadied(scans, chunk=5):
    steadier = Steadier()
    return [one for start in range(0, len(scans) + chunk, chunk) for one in steadier(scans[start : start + chunk])]


def masks_of(scans):
    return np.stack([one.after[0, 0].numpy() >= 0.5 for one in scans])


def test_flicker_goes_and_the_mask_follows_the_tissue():
    drifts = [0, 3, 5, 2, -3, -7, -4, 0, 3, 9, 1, 0]
    images = [np.roll(tissue(disc()), drift, 1) for drift in drifts]
    masks = [np.roll(disc(radius=18 if frame % 4 else 27), drift, 1) for frame, drift in enumerate(drifts)]
    found = masks_of(steadied(frames(images, masks)))
    assert np.array_equal(found, [np.roll(disc(), drift, 1) for drift in drifts])
    assert np.array_equal(found, masks_of(steadied(frames(images, masks), chunk=32)))


@pytest.mark.parametrize(
    "masks",
    [
        [disc(30 + 6 * frame) for frame in range(12)],
        [disc(radius=6 + 2 * frame) for frame in range(12)],
        [disc() * (frame == 5) for frame in range(12)],
        [disc() | disc(95, 9) * (frame == 5) for frame in range(12)],
    ],
    ids=["moves over still tissue", "grows", "shows in one frame", "a second shows in one frame"],
)
def test_a_real_change_is_kept(masks):
    found = masks_of(steadied(frames([tissue(mask) for mask in masks], masks)))
    assert all((own ^ mask).sum() <= 0.03 * mask.sum() for own, mask in zip(found, masks, strict=True))


def test_what_takes_no_part_comes_back_as_it_was_and_in_order():
    image, masks = tissue(disc()), [disc(radius=10 + 9 * (frame % 2)) for frame in range(4)]
    unrelated = frames([tissue(0 * disc(), seed) for seed in range(4)], masks, loop="stack")
    unread = frames([image] * 4, masks, routed=False)
    flagged = [one._replace(flag="blank frame") for one in frames([image] * 4, masks, loop="flagged")]
    alone = frames([image], [disc(radius=30)], loop="y")
    scans = [*unrelated, Failure(Case("f", Path("f")), "damaged"), *unread, *alone, *flagged]
    assert all(one is given for one, given in zip(steadied(scans), scans, strict=True))


def test_only_a_few_frames_are_held():
    steadier = Steadier()
    assert len(steadier(frames([tissue(disc())] * 30, [disc()] * 30))) == 30 - REACH


class Flickers(Method):
    """Swells the base's mask on the frames that have a white first pixel."""

    def refine(self, images, output):
        swollen = torch.nn.functional.max_pool2d(output.probability, 9, 1, 4)
        return Refined((output.probability, torch.where(images[..., :1, :1] == 1, swollen, output.probability)))


def test_predict_steadies_a_loop_unless_told_not_to(save, dark_model, tmp_path):
    images = np.stack([np.roll(np.uint8(250 * tissue(disc())), frame % 4, 1) for frame in range(40)])
    images[::3, 0, 0] = 255
    first, *rest = map(Image.fromarray, images)
    loop, model = save("x.tif", first, save_all=True, append_images=rest), Flickers(dark_model().base)

    def swing(out, **options):
        assert predict(model, loop, tmp_path / out, **options).written == 40
        rows = csv.DictReader((tmp_path / out / "summary.csv").read_text().splitlines())
        return np.ptp([int(row["area_px"]) for row in rows])

    assert swing("steady") <= 20 and swing("apart", steady=False) > 500
