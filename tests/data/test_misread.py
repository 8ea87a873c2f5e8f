"""Pixels that were saved in a way that invites a wrong reading: the right shape, or a refusal that names the mend."""

import numpy as np
import pytest
from matplotlib import image as pyplot_images
from PIL import Image
from scipy import ndimage

from fapr_fast.data import load_image, load_prediction, load_truth, read_cases

ROWS, COLUMNS = np.ogrid[:96, :96]
OVALS = [np.hypot((ROWS - 30 - k) / 12, (COLUMNS - 60) / 22) < 1 for k in range(3)]
SECOND = np.hypot(ROWS - 72, COLUMNS - 30) < 12


def painted(mask, colour, second=0):
    return Image.fromarray(np.uint8(np.where(mask[..., None], colour, SECOND[..., None] * np.uint8(second)) + [0] * 3))


def blurred(picture):
    return picture.resize((64, 64), Image.Resampling.LANCZOS).resize((96, 96), Image.Resampling.BICUBIC)


def with_strays(mask):
    values = mask * np.uint8(255)
    values[5, 5:8] = 30, 30, 70
    return values


def paletted(mask):
    picture = Image.fromarray(np.uint8(2 * mask + SECOND))
    picture.putpalette([0, 0, 0, 0, 255, 0, 255, 0, 0])
    return picture


@pytest.fixture
def read(tmp_path, save, scan):
    """Saves each oval by `encode` as the masks or as the predictions, and gives their Dice once they are read."""

    def dice(role, suffix, encode, options, **saving):
        for number, oval in enumerate(OVALS):
            save(f"set/images/{number}.png", scan(number, (96, 96)))
            if role == "predictions":
                save(f"set/masks/{number}.png", oval)
            save(f"{'theirs' if role == 'predictions' else 'set/masks'}/{number}.{suffix}", encode(oval), **saving)
        theirs = {"predictions": tmp_path / "theirs"} if role == "predictions" else {}
        cases = read_cases(tmp_path / "set", **theirs, **options)
        shapes = [(load_prediction(case) >= 0.5 if theirs else load_truth(case))[0].numpy() for case in cases]
        return min(2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in zip(shapes, OVALS, strict=True))

    return dice


SEEN = {  # suffix, encoding, label
    "dark green JPEG": ("jpg", lambda mask: painted(mask, [0, 128, 0]), ()),
    "grey JPEG": ("jpg", lambda mask: mask * np.uint8(90), ()),
    "JPEG under its label": ("jpg", lambda mask: mask * np.uint8(255), 255),
    "two colours as JPEG": ("jpg", lambda mask: painted(mask, [255, 0, 0], [0, 255, 0]), "#ff0000"),
    "two colours, resized": ("png", lambda mask: blurred(painted(mask, [255, 0, 0], [0, 255, 0])), "#ff0000"),
    "two greys, resized": ("png", lambda mask: blurred(painted(mask, 128, 255)), 128),
    "stray pixels": ("png", with_strays, ()),
    "palette under a colour": ("png", paletted, "#ff0000"),
    "1-bit under label 1": ("png", lambda mask: mask, 1),
}


@pytest.mark.parametrize("role", ["masks", "predictions"])
@pytest.mark.parametrize("kind", SEEN)
def test_the_shape_that_a_person_sees(kind, role, read):
    suffix, encode, label = SEEN[kind]
    assert read(role, suffix, encode, {"label": label} if role == "masks" else {"prediction_label": label}) > 0.985


@pytest.mark.parametrize("flip", [False, True])
def test_white_is_zero_whichever_way_it_was_meant(flip, read):
    assert read("predictions", "tif", lambda mask: mask ^ flip, {}, tiffinfo={262: 0}) == 1


def outline(mask):
    return mask & ~ndimage.binary_erosion(mask, iterations=2)


@pytest.mark.parametrize(
    ("role", "encode", "mend"),
    [
        ("masks", outline, {"fill_outlines": True}),
        ("predictions", outline, {"fill_outlines": True}),
        ("masks", np.invert, {"label": 0}),
        ("predictions", np.invert, {"prediction_label": 0}),
        ("predictions", np.transpose, {"transpose_predictions": True}),
        ("masks", lambda mask: mask.repeat(2, 0), {"stretch": True}),
        ("predictions", lambda mask: mask.repeat(2, 0), {"stretch": True}),
    ],
)
def test_a_refusal_names_the_option_that_mends_it(role, encode, mend, read):
    with pytest.raises(ValueError, match="--" + next(iter(mend)).replace("_", "-")):
        read(role, "png", encode, {})
    assert read(role, "png", encode, mend) == 1


def test_square_masks_that_miss_their_lesions_until_transposed(tmp_path, save, scan):
    for number, oval in enumerate(OVALS):
        save(f"set/{number}.png", scan(number, (96, 96)) // np.uint8(1 + 3 * oval))
        save(f"theirs/{number}.png", oval.T)
        save(f"ours/{number}.png", oval)
    with pytest.raises(ValueError, match="--transpose-predictions"):
        read_cases(tmp_path / "set", predictions=tmp_path / "theirs")
    with pytest.raises(ValueError, match="add --transpose-masks"):
        read_cases(tmp_path, masks="theirs")
    assert np.array_equal(load_truth(read_cases(tmp_path, masks="theirs", transpose_masks=True)[0])[0], OVALS[0])
    for folder in ("theirs", "ours"):  # an audit's two folders
        cases = read_cases(tmp_path / "set", predictions=tmp_path / folder, transpose_predictions=True)
        assert np.array_equal(load_prediction(cases[0])[0], OVALS[0])


def test_an_outline_that_the_edge_cuts_is_filled(tmp_path, save, scan):
    head = np.hypot((ROWS - 48) / 52, (COLUMNS - 48) / 40) < 1
    save("x.png", scan(0, (96, 96)))
    save("x_Annotation.png", head & ~ndimage.binary_erosion(head, iterations=2, border_value=1))
    assert np.array_equal(load_truth(read_cases(tmp_path, fill_outlines=True)[0])[0], head)


def test_a_label_that_no_mask_holds_is_refused(read):
    with pytest.raises(ValueError, match=r"no mask holds the label 1.* 0, 255"):
        read("masks", "png", lambda mask: mask * np.uint8(255), {"label": 1})


def test_colour_maps(tmp_path):
    probability = ndimage.gaussian_filter(OVALS[0].astype(float), 4)
    for name in ("viridis", "jet", "hot"):
        pyplot_images.imsave(tmp_path / f"{name}.png", probability, cmap=name, vmin=0, vmax=1)
    np.testing.assert_allclose(load_prediction(tmp_path / "viridis.png")[0], probability, atol=0.01)
    for name in ("jet", "hot"):
        with pytest.raises(ValueError, match="colour map"):
            load_prediction(tmp_path / f"{name}.png")


@pytest.mark.parametrize("peak", [0.3, 0.7, 1])
@pytest.mark.parametrize("softness", [1.5, 4, 8])
def test_soft_jpeg_probabilities_are_kept(peak, softness, tmp_path, save):
    probability = ndimage.gaussian_filter(OVALS[0].astype(float), softness)
    for name in "ab":
        save(f"{name}.jpg", np.uint8(255 * probability), quality=95)
    found = load_prediction(save("c.jpg", np.uint8(255 * peak * probability), quality=95))[0].numpy()
    assert ((found >= 0.5) != (peak * probability >= 0.5)).sum() < 25


def test_masks_in_dicom_are_stored_values(tmp_path, save, save_dicom, scan, lesion):
    save("x.png", scan())
    save_dicom("x_mask.dcm", lesion.astype(np.int16), "MONOCHROME1", 16, WindowCenter=100, WindowWidth=20)
    assert np.array_equal(load_truth(read_cases(tmp_path)[0])[0], lesion)


@pytest.mark.parametrize(
    "array", [np.stack([OVALS[0], OVALS[0] & (ROWS < 30)]), np.stack([~OVALS[0], OVALS[0]])[:, 8:-8, 8:-8]]
)
def test_an_array_that_is_no_softmax_or_is_cropped_yields_to_the_mask_beside_it(array, tmp_path, save, scan):
    save("set/x_0000.png", scan(0, (96, 96)))
    mask = save("theirs/x.png", np.uint8(OVALS[0]))
    np.savez(tmp_path / "theirs/x.npz", probabilities=np.float16(array[:, None]))
    (case,) = read_cases(tmp_path / "set", predictions=mask.parent)
    assert np.array_equal(load_prediction(case)[0], OVALS[0])


def test_planes_that_do_not_sum_to_one_are_no_softmax(tmp_path):
    np.save(tmp_path / "x.npy", np.float32(OVALS[:2]))
    with pytest.raises(ValueError, match="do not sum to 1"):
        load_prediction(tmp_path / "x.npy")


@pytest.mark.parametrize("form", ["tif", "frames", "classes and frames", "still"])
def test_a_loop_has_a_prediction_for_each_frame(form, tmp_path, save, save_dicom, scan):
    save_dicom("set/loop.dcm", np.stack([scan(seed, (96, 96)) for seed in range(3)]))
    rest = [Image.fromarray(oval) for oval in OVALS[1:] if form == "tif"]
    theirs = save("theirs/loop.tif", OVALS[0], save_all=True, append_images=rest)
    if "frames" in form:
        theirs.unlink()
        np.save(theirs.with_suffix(".npy"), np.uint8(OVALS if form == "frames" else [np.invert(OVALS), OVALS]))
    cases = read_cases(tmp_path / "set", predictions=theirs.parent)
    if form == "still":
        with pytest.raises(ValueError, match=r"1 frame.* 3"):
            load_prediction(cases[1])
    else:
        assert np.array_equal([load_prediction(case)[0] for case in cases], OVALS)


@pytest.mark.parametrize("white", [np.uint8(100), np.uint16(255)])
def test_probabilities_on_a_smaller_scale_are_not_taken_for_empty(white, read):
    with pytest.raises(ValueError, match=f"stop at {white}"):
        read(
            "predictions", "png", lambda mask: (white * ndimage.gaussian_filter(mask * 1.0, 2)).astype(white.dtype), {}
        )


@pytest.mark.parametrize("white", [1, 255])
def test_a_float_scan_may_overshoot_but_not_be_standardised(white, save):
    ramp = np.linspace(-0.02, 1.03, 48 * 64, dtype=np.float32).reshape(48, 64)
    np.testing.assert_allclose(load_image(read_cases(save("x.tif", white * ramp))[0])[0], ramp.clip(0, 1), atol=1e-6)
    with pytest.raises(ValueError, match="normalisation"):
        load_image(read_cases(save("z.tif", (ramp - ramp.mean()) / ramp.std()))[0])
