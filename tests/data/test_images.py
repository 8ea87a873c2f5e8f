import struct
import tracemalloc
import zlib

import numpy as np
import pydicom
import pytest
from PIL import Image

from fapr_fast.data import load_image, read_cases


def loaded(path):
    return np.stack([load_image(case).numpy() for case in read_cases(path)])


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("x.png", lambda grey: grey * np.uint16(257)),
        ("x.tif", lambda grey: grey * np.uint16(257)),
        ("12-bit.png", lambda grey: (grey * (4095 / 255)).round().astype(np.uint16)),
        ("8-in-16.png", lambda grey: grey.astype(np.uint16)),
        ("float.tif", lambda grey: grey / np.float32(255)),
        ("x.bmp", lambda grey: np.dstack([grey] * 3)),
        ("rgba.png", lambda grey: Image.fromarray(grey).convert("RGBA")),
        ("palette.png", lambda grey: Image.fromarray(grey).convert("P")),
    ],
)
def test_every_depth_is_the_same_grey(name, encode, save, scan):
    np.testing.assert_allclose(loaded(save(name, encode(scan()))), scan()[None, None] / 255, atol=2e-4)


def test_16_bits_through_the_command_line(run, tmp_path, save, scan, cli):
    save("in/a.png", scan())
    save("in/b.png", scan() * np.uint16(257))
    assert cli("predict", run[0], tmp_path / "in", *run[1:], "--out", tmp_path / "out", "--probabilities")[0] == 0
    a, b = (np.asarray(Image.open(tmp_path / f"out/probabilities/{name}.png"), float) for name in "ab")
    np.testing.assert_allclose(a, b, atol=1)


def test_ybr_is_converted_once(save_dicom, scan):
    rgb = np.dstack([scan(0), scan(1), scan(2)])
    ybr = np.asarray(Image.fromarray(rgb).convert("YCbCr"))
    np.testing.assert_allclose(
        loaded(save_dicom("x.dcm", ybr, "YBR_FULL"))[0], rgb.transpose(2, 0, 1) / 255, atol=0.015
    )


def test_jpeg_loop_as_scanners_save_it(save_dicom, save, scan):
    frames = np.stack([np.dstack([scan(seed), scan(seed) // 2, scan(seed) // 4]) for seed in range(2)])
    files = [save(f"{index}.jpg", frame, subsampling=1) for index, frame in enumerate(frames)]
    tags = {"PhotometricInterpretation": "YBR_FULL_422"}
    tags["PixelData"] = pydicom.encaps.encapsulate([file.read_bytes() for file in files])
    path = save_dicom("x.dcm", frames, "RGB", syntax=pydicom.uid.JPEGBaseline8Bit, **tags)
    np.testing.assert_allclose(loaded(path), np.concatenate([loaded(file) for file in files]), atol=0.015)


@pytest.mark.parametrize("bits", [8, 12])
def test_monochrome1_is_inverted(bits, save_dicom, scan):
    stored = ((255 - scan()) / 255 * (2**bits - 1)).round().astype(np.uint8 if bits == 8 else np.uint16)
    np.testing.assert_allclose(loaded(save_dicom("x.dcm", stored, "MONOCHROME1", bits))[0, 0], scan() / 255, atol=2e-4)


@pytest.mark.parametrize(("dtype", "depth", "scale"), [("<u2", 16, 257), ("u1", 8, 1), ("<u2", 8, 1), ("<u2", 16, 1)])
def test_palette_colour(dtype, depth, scale, save_dicom, scan):
    ramp = np.arange(256)
    tables, tags = np.stack([ramp, 255 - ramp, ramp // 2]), {}
    for colour, table in zip(("Red", "Green", "Blue"), tables, strict=True):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, depth]
        tags[f"{colour}PaletteColorLookupTableData"] = (table * scale).astype(dtype).tobytes()
    path = save_dicom("x.dcm", scan(), "PALETTE COLOR", **tags)
    np.testing.assert_allclose(loaded(path)[0], tables[:, scan()] / 255, atol=1e-6)


def test_a_deep_scan_is_shown_through_its_window(save_dicom, scan):
    path = save_dicom("x.dcm", scan().astype(np.int16) + 900, bits=16, RescaleSlope=1, RescaleIntercept=-1000)
    dataset = pydicom.dcmread(path)
    dataset.WindowCenter, dataset.WindowWidth = [28, 0], [256, 10]
    dataset.save_as(path)
    np.testing.assert_allclose(loaded(path)[0, 0], scan() / 255, atol=1e-6)


@pytest.mark.parametrize("syntax", [None, pydicom.uid.RLELossless, pydicom.uid.DeflatedExplicitVRLittleEndian])
@pytest.mark.parametrize("name", ["loop.dcm", "IM0001", "1.2.840.99"])
def test_three_grey_frames_are_not_one_rgb_image(name, syntax, tmp_path, save_dicom, scan):
    frames = np.stack([scan(seed) for seed in range(3)])
    save_dicom(name, frames, syntax=syntax)
    np.testing.assert_allclose(loaded(tmp_path), frames[:, None] / 255, atol=1e-6)
    stem = name.removesuffix(".dcm")
    assert [(case.name, case.group) for case in read_cases(tmp_path)] == [
        (f"{stem}_frame000{k}", stem) for k in range(3)
    ]


def test_a_frame_is_read_without_its_loop(save_dicom):
    cases = read_cases(save_dicom("x.dcm", np.zeros((400, 128, 128), np.uint8)))
    load_image(cases[0])
    tracemalloc.start()
    load_image(cases[-1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * 128 * 128 / 10


def test_dicom_through_the_command_line(run, tmp_path, save_dicom, scan, cli):
    save_dicom("in/loop.dcm", np.stack([scan(seed) for seed in range(3)]))
    save_dicom("in/colour.DCM", np.dstack([scan(0), scan(1), scan(2)]), "YBR_FULL")
    save_dicom("in/inverse.dcm", scan(), "MONOCHROME1")
    out = tmp_path / "out"
    assert cli("predict", run[0], tmp_path / "in", *run[1:], "--out", out, "--overlays", "--probabilities")[0] == 0
    expected = ["colour", "inverse", "loop_frame0000", "loop_frame0001", "loop_frame0002"]
    assert sorted(path.stem for path in out.glob("*.png")) == expected
    for path in out.rglob("*.png"):
        with Image.open(path) as picture:
            assert picture.size == (64, 48) and not picture.info
        assert b"secret" not in path.read_bytes().lower()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8001, 10_000, 100_000])
def test_too_many_pixels_are_refused_from_the_header(side, run, tmp_path, save, scan, cli):
    path = save("x.png", scan())
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"x.png.*64 megapixels"):
        loaded(path)
    status, said = cli("predict", run[0], path, *run[1:], "--out", tmp_path / "out")
    assert status == 1 and "64 megapixels" in said and len(said.splitlines()) == 1
    assert list(tmp_path.iterdir()) == [path]


def test_too_large_a_dicom_is_refused_from_the_header(save_dicom, scan):
    with pytest.raises(ValueError, match="64 megapixels"):
        loaded(save_dicom("x.dcm", scan(), Rows=9000, Columns=9000))


@pytest.mark.parametrize("kept", [0, 0.02, 0.6])
def test_a_cut_file_is_named(kept, save, save_dicom, scan):
    for path in (save("x.png", scan()), save("x.jpg", scan()), save_dicom("x.dcm", scan())):
        content = path.read_bytes()
        path.write_bytes(content[: int(kept * len(content))])
        with pytest.raises(ValueError, match=f"cannot read .*{path.name}"):
            loaded(path)


@pytest.mark.parametrize("name", ["x.tif", "x.gif", "x.png", "x.webp"])
def test_pages_are_frames_in_any_order(name, save, scan):
    for first in (0, 10):  # the second file replaces one that is still open
        frames = [scan(first + seed) for seed in range(3)]
        rest = list(map(Image.fromarray, frames[1:]))
        cases = read_cases(save(name, frames[0], save_all=True, append_images=rest, lossless=True))
        for index in (1, 2, 0, 0, 2):
            np.testing.assert_allclose(load_image(cases[index])[0], frames[index] / 255, atol=1e-6)


def save_deep_colour(path, values):
    """Pillow writes no 16-bit colour."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )
    return path


@pytest.mark.parametrize("bits", [8, 9, 12, 13, 16])
def test_one_rule_scales_every_format(bits, tmp_path, save, save_dicom, scan):
    grey = scan() / scan().max()
    values = (grey * (2**bits - 1)).round().astype(np.uint16)
    values[0, :5], grey[0, :5] = 65535, 1  # burnt-in text
    colour = save_deep_colour(tmp_path / "colour.png", np.dstack([values] * 3))
    for path in (save("x.png", values), save("x.tif", values), save_dicom("x.dcm", values, bits=16), colour):
        np.testing.assert_allclose(loaded(path)[0, 0], grey, atol=2e-3)


def test_a_loop_has_one_scale(save, save_dicom, scan):
    frames = np.stack([scan() * np.uint16(2), scan() * np.uint16(16)])
    pages = save("x.tif", frames[0], save_all=True, append_images=[Image.fromarray(frames[1])])
    for path in (pages, save_dicom("x.dcm", frames, bits=16)):
        np.testing.assert_allclose(loaded(path)[:, 0], frames / 4095, atol=1e-6)


@pytest.mark.parametrize("frames", [2_000_000_000, 50_000, -1])
def test_frames_that_a_file_cannot_hold_are_refused(frames, save_dicom, scan):
    (case,) = read_cases(save_dicom("x.dcm", scan(), NumberOfFrames=frames))
    with pytest.raises(ValueError, match=r"claims .* frames"):
        load_image(case)
