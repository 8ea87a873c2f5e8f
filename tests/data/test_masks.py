import numpy as np
import pytest
from PIL import Image, ImageFilter

from fapr_fast.data import load_image, load_truth, read_cases


def paletted(indices, palette):
    picture = Image.fromarray(indices.astype(np.uint8))
    picture.putpalette(palette)
    return picture


def coloured(mask, inside, outside):
    return np.where(mask[..., None], inside, outside).astype(np.uint8)


ENCODINGS = {
    "0/1": lambda mask: mask.astype(np.uint8),
    "0/255": lambda mask: mask * np.uint8(255),
    "1-bit": lambda mask: mask,
    "16-bit": lambda mask: mask * np.uint16(65535),
    "16-bit 0/1": lambda mask: mask.astype(np.uint16),
    "16-bit 0/255": lambda mask: mask * np.uint16(255),
    "palette": lambda mask: paletted(mask, [0, 0, 0, 128, 0, 0]),
    "palette, white first": lambda mask: paletted(~mask, [255, 255, 255, 0, 0, 0]),
    "palette, no black": lambda mask: paletted(mask, [68, 1, 84, 253, 231, 37]),
    "RGB": lambda mask: coloured(mask, [255] * 3, 0),
    "RGB 0/1": lambda mask: coloured(mask, [1] * 3, 0),
    "RGB dark red": lambda mask: coloured(mask, [128, 0, 0], 0),
    "RGBA opaque": lambda mask: coloured(mask, [255] * 4, [0, 0, 0, 255]),
    "RGBA on clear white": lambda mask: coloured(mask, [255, 0, 0, 255], [255, 255, 255, 0]),
    "alpha alone": lambda mask: coloured(mask, [0, 0, 0, 255], 0),
    "LA": lambda mask: coloured(mask, [255, 255], [0, 255]),
}


def truth_in(folder, **options):
    (case,) = read_cases(folder, **options)
    return load_truth(case)[0].numpy()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_is_the_same_mask(encoding, tmp_path, save, scan, lesion, cli):
    save("set/x.png", scan())
    save("set/x_mask.png", ENCODINGS[encoding](lesion))
    assert np.array_equal(truth_in(tmp_path / "set"), lesion)
    assert cli("check", tmp_path / "set", "--out", tmp_path / "out")[0] == 0
    assert str(200 / lesion.size) in (tmp_path / "out/findings.csv").read_text()


@pytest.mark.parametrize("colour", [[255] * 3, [255, 0, 0], [128, 0, 0]])
def test_jpeg_noise_is_not_lesion(colour, tmp_path, save, scan, lesion):
    save("x.png", scan())
    save("x_mask.jpg", coloured(lesion, colour, 0), quality=75)
    assert (truth_in(tmp_path) != lesion).sum() <= (0 if colour[1] else 12)


def test_a_soft_outline_is_cut_at_half(tmp_path, save, scan, lesion):
    soft = Image.fromarray(lesion * np.uint8(255)).filter(ImageFilter.GaussianBlur(1))
    save("x.png", scan())
    save("x_mask.png", soft)
    assert np.array_equal(truth_in(tmp_path), np.asarray(soft) >= 128)


def test_real_jpeg_masks(real_data, tmp_path, cli):
    files = sorted((real_data / "jpeg_masks").iterdir())
    (tmp_path / "cases.csv").write_text("image,mask\n" + "".join(f"{file},{file}\n" for file in files))
    assert [int(load_truth(case).sum()) for case in read_cases(tmp_path / "cases.csv")] == [4083, 55835, 19205, 20454]
    assert cli("check", tmp_path / "cases.csv")[0] == 0


def test_busi_masks_are_united(real_data, cli):
    pixels = {case.name: int(load_truth(case).sum()) for case in read_cases(real_data / "busi_original")}
    assert len(pixels) == 16
    assert [pixels[name] for name in ("benign (4)", "benign (25)", "malignant (53)")] == [2608, 5824, 15881]
    status, said = cli("check", real_data / "busi_original")
    assert status == 0 and "7 with several masks" in said and "benign (1), benign (318)" in said


@pytest.mark.parametrize(
    ("encode", "named", "label"),
    [
        (lambda labels: labels, "0, 1, 2", 2),
        (lambda labels: paletted(labels, [0, 0, 0, 128, 0, 0, 0, 128, 0]), "0, 1, 2", 2),
        (lambda labels: np.uint8([0, 128, 255])[labels], "0, 128, 255", 255),
        (lambda labels: np.uint8([[0, 0, 0], [0, 255, 0], [255, 0, 0]])[labels], "0, #00ff00, #ff0000", "#ff0000"),
    ],
)
def test_several_labels_need_the_option(encode, named, label, tmp_path, save, scan, lesion, cli):
    labels = lesion * np.uint8(2)
    labels[30:40] = 1
    save("x.png", scan())
    save("x_mask.png", encode(labels))
    with pytest.raises(ValueError, match=f"labels {named}: .*--label"):
        truth_in(tmp_path)
    assert np.array_equal(truth_in(tmp_path, label=label), lesion)
    status, said = cli("check", tmp_path)
    assert status == 1 and named in said and "--label" in said
    assert cli("check", tmp_path, "--label", label)[0] == 0


def test_a_scan_is_not_taken_for_a_mask(tmp_path, save, scan):
    save("x.png", scan())
    save("x_mask.png", scan(1))
    with pytest.raises(ValueError, match="not a mask"):
        truth_in(tmp_path)


def test_another_resolution_is_aligned_and_another_aspect_refused(tmp_path, save, scan, lesion, cli):
    save("x.png", scan())
    for other in (lesion[::2, ::2], lesion.repeat(3, 0).repeat(3, 1)):
        save("x_mask.png", other)
        assert np.array_equal(truth_in(tmp_path), lesion)
    save("x_mask.png", np.asarray(Image.fromarray(lesion).resize((43, 32))))  # 42.67, rounded
    assert (truth_in(tmp_path) != lesion).sum() < 40
    save("x_mask.png", lesion[:, :48])
    with pytest.raises(ValueError, match=r"x_mask.png is 48x48 and its image 64x48"):
        truth_in(tmp_path)
    status, said = cli("check", tmp_path)
    assert status == 1 and "x_mask.png" in said


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_rotation_is_aligned_or_named(orientation, suffix, tmp_path, save, lesion):
    exif = Image.Exif()
    exif[274] = orientation
    save(f"x.{suffix}", lesion * np.uint8(255), exif=exif)
    rows, columns = {2: (1, -1), 3: (-1, -1), 4: (-1, 1), 5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}[orientation]
    displayed = (lesion.T if orientation >= 5 else lesion)[::rows, ::columns]
    assert np.array_equal(load_image(read_cases(tmp_path)[0])[0] > 0.5, displayed)
    for drawn_on, mask in (("stored", lesion), ("displayed", displayed)):
        save("x_mask.png", mask)
        assert np.array_equal(truth_in(tmp_path, mask_orientation=drawn_on), displayed)
        if orientation >= 5:
            assert np.array_equal(truth_in(tmp_path), displayed)
        else:
            with pytest.raises(ValueError, match=r"EXIF.*--mask-orientation"):
                truth_in(tmp_path)
    save("x_mask.png", lesion, exif=exif)
    assert np.array_equal(truth_in(tmp_path), displayed)


def test_exif_option_on_the_command_line(tmp_path, save, scan, lesion, cli):
    exif = Image.Exif()
    exif[274] = 3
    save("x.jpg", scan(), exif=exif)
    save("x_mask.png", lesion)
    status, said = cli("check", tmp_path)
    assert status == 1 and "EXIF" in said
    assert cli("check", tmp_path, "--mask-orientation", "stored")[0] == 0


def test_a_loop_needs_a_mask_for_each_frame(tmp_path, save, save_dicom, scan, lesion):
    save_dicom("x.dcm", np.stack([scan(0), scan(1)]))
    still = save("x_mask.png", lesion)
    with pytest.raises(ValueError, match=r"x_mask.png has 1 frame.*x.dcm has 2"):
        load_truth(read_cases(tmp_path)[0])
    still.unlink()
    save("x_mask.tif", lesion, save_all=True, append_images=[Image.fromarray(~lesion)])
    assert [int(load_truth(case).sum()) for case in read_cases(tmp_path)] == [200, lesion.size - 200]
