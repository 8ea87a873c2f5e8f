"""NIfTI and NRRD files are written, and our outputs read back, by SimpleITK, which shares no code with our readers."""

import csv
import gzip
import json

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.spatial.transform import Rotation

import fapr_fast as fapr
from fapr_fast.check import check
from fapr_fast.data import load_image, load_prediction, load_truth, require_trainable, spacing_of
from fapr_fast.predict import predict

SUFFIXES = [".nii", ".nii.gz", ".nrrd"]


def placed(values, is_vector=False):
    """Oblique, with pixels that are not square."""
    image = sitk.GetImageFromArray(values, is_vector)
    flat = image.GetDimension() == 2
    turn = Rotation.from_euler("zxy", (25, 0, 0) if flat else (25, -40, 10), degrees=True).as_matrix()
    image.SetDirection((turn[:2, :2] if flat else turn).ravel())
    image.SetSpacing((0.2, 0.3, 1.5)[: image.GetDimension()])
    image.SetOrigin((-12.5, 40.25, 7.0)[: image.GetDimension()])
    return image


@pytest.fixture
def write(tmp_path):
    def to_file(name, image, **tags):
        for tag, value in tags.items():
            image.SetMetaData(tag, str(value))
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        sitk.WriteImage(image, tmp_path / name, "raw" not in name)
        return tmp_path / name

    return to_file


@pytest.fixture
def scans(scan):
    return np.stack([scan(seed) for seed in range(4)])


@pytest.fixture
def masks(lesion):
    return np.stack([0 * lesion, lesion, np.roll(lesion, 9, 1), 0 * lesion]).astype(np.uint8)


def stack(load, cases):
    return np.stack([load(case)[0].numpy() for case in cases])


def test_two_files_of_masks_never_share_a_name(write, scans, dark_model, tmp_path):
    write("flat.nii", placed(scans[0])), write("stack.nii", placed(scans))
    (tmp_path / "cases.csv").write_text("image,case\nflat.nii,x\nstack.nii,x\n")
    with pytest.raises(ValueError, match="would both be written as"):
        predict(dark_model(), tmp_path / "cases.csv", tmp_path / "out")


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("frames", [np.s_[0], np.s_[:1], np.s_[:3]], ids=["2D", "one frame", "three frames"])
def test_a_mask_goes_back_where_its_scan_lies(write, scans, dark_model, tmp_path, suffix, frames):
    path = write(f"in/x{suffix}", placed(scans[frames]), descrip="SECRET", aux_file="SECRET", PatientName="SECRET")
    predict(dark_model(), path.parent, tmp_path / "out", stage="base", probabilities=True)
    given, mask, probability = (
        sitk.ReadImage(tmp_path / own / path.name) for own in ("in", "out", "out/probabilities")
    )
    for made in mask, probability:
        for geometry in "GetSize", "GetSpacing", "GetOrigin", "GetDirection":
            assert getattr(made, geometry)() == getattr(given, geometry)()
    assert mask.GetPixelID() == sitk.sitkUInt8
    assert np.array_equal(sitk.GetArrayFromImage(mask), scans[frames] <= 127)
    assert np.allclose(sitk.GetArrayFromImage(probability), 1 - scans[frames] / 255, atol=1e-5)
    with (gzip.open if suffix == ".nii.gz" else open)(tmp_path / "out" / path.name, "rb") as file:
        assert b"SECRET" not in file.read()
    row = next(csv.DictReader((tmp_path / "out/summary.csv").read_text().splitlines()))
    assert float(row["area_mm2"]) == pytest.approx(0.06 * (scans[0] <= 127).sum(), abs=1e-3)
    cases = fapr.read_cases(path, predictions=tmp_path / "out")
    assert np.array_equal(stack(load_prediction, cases).ravel(), scans[frames].ravel() <= 127)


@pytest.mark.parametrize("name", ["x.nii.gz", "x.nrrd", "raw.nrrd"])
def test_colour_depth_and_any_order_of_frames(write, scans, name):
    colours = np.stack([scans, scans // 2, scans // 3], -1)
    cases = fapr.read_cases(write(f"colour/{name}", placed(colours, True)))
    for frame in 2, 0, 3, 3, 1:
        assert np.allclose(load_image(cases[frame]).permute(1, 2, 0), colours[frame] / 255)
    for dtype in np.int16, np.float32, np.float64:
        cases = fapr.read_cases(write(f"{dtype.__name__}/{name}", placed(scans.astype(dtype))))
        assert np.allclose(stack(load_image, cases), scans / 255)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
@pytest.mark.parametrize("frames", [np.s_[0], np.s_[:2]])
def test_a_colour_scans_mask_has_one_channel(write, scans, dark_model, tmp_path, suffix, frames):
    path = write(f"x{suffix}", placed(np.stack([scans, scans // 2, scans // 3], -1)[frames], True))
    predict(dark_model(), path, tmp_path / "out")
    given, mask = sitk.ReadImage(path), sitk.ReadImage(tmp_path / "out" / path.name)
    assert mask.GetPixelID() == sitk.sitkUInt8 and mask.IsSameImageGeometryAs(given)


def test_nifti_as_nibabel_writes_it(tmp_path, scans):
    """Big-endian NIfTI-2 with a slope, in metres, whose frames are its fourth axis."""
    image = nibabel.Nifti2Image(
        scans.T[:, :, None], np.diag([2e-4, 3e-4, 1e-3, 1]), nibabel.Nifti2Header(endianness=">")
    )
    image.set_data_dtype(">i2")
    image.header.set_slope_inter(0.5, 3)
    image.header.set_xyzt_units("meter")
    image.to_filename(tmp_path / "x.nii.gz")
    cases = fapr.read_cases(tmp_path / "x.nii.gz")
    assert np.allclose(stack(load_image, cases), (scans / 2 + 3) / 255)
    assert spacing_of(cases[0]) == pytest.approx((0.3, 0.2))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_converters_spacing_of_one_gives_no_millimetres(write, scans, suffix):
    image = sitk.GetImageFromArray(scans[:1])
    image.SetSpacing((1, 1, 999))
    assert spacing_of(fapr.read_cases(write(f"x{suffix}", image))[0]) is None
    assert spacing_of(fapr.read_cases(write(f"y{suffix}", placed(scans)))[0]) == pytest.approx((0.3, 0.2))


def test_an_nnunet_set_and_its_predictions(write, scans, masks, tmp_path, cli):
    for name in "us_001", "us_002":
        write(f"set/imagesTr/{name}_0000.nii.gz", placed(scans))
        write(f"set/labelsTr/{name}.nii.gz", placed(masks))
        write(f"hard/{name}.nii.gz", placed(masks[::-1]))
        write(f"soft/{name}.nii.gz", placed(masks))
        np.savez(tmp_path / f"soft/{name}.npz", probabilities=np.stack([1 - 0.75 * masks, 0.75 * masks]))
    write("set/imagesTs/us_003_0000.nii.gz", placed(scans[:, ::-1].copy()))
    (tmp_path / "set/dataset.json").write_text(json.dumps({"labels": {"background": 0, "lesion": 1}}))
    assert not check(tmp_path / "set", predictions=tmp_path / "hard").problems
    status, said = cli("audit", tmp_path / "set", "--before", tmp_path / "soft", "--out", tmp_path / "audit")
    assert status == 0, said
    for folder, expected in ("hard", masks[::-1]), ("soft", 0.75 * masks):
        cases = fapr.read_cases(tmp_path / "set", predictions=tmp_path / folder)
        require_trainable(cases)
        cases = [case for case in cases if case.split != "test"]
        assert [case.group for case in cases] == ["us_001_0000"] * 4 + ["us_002_0000"] * 4
        assert np.array_equal(stack(load_truth, cases[4:]), masks)
        assert np.array_equal(stack(load_prediction, cases[4:]), expected)


@pytest.mark.parametrize(
    "saved",
    [
        lambda mask: mask[10:39, 8:18, 1:3],
        lambda mask: sitk.Flip(mask, (True, False, True)),
        lambda mask: sitk.PermuteAxes(mask[8:50, 5:30], (1, 0, 2)),
        lambda mask: sitk.Expand(mask, (2, 2, 1), sitk.sitkNearestNeighbor),
        lambda mask: sitk.GetImageFromArray(sitk.GetArrayFromImage(mask)),
    ],
    ids=["cropped", "flipped", "transposed", "finer", "without geometry"],
)
@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
def test_a_mask_lies_where_its_geometry_says(write, scans, masks, tmp_path, saved, suffix):
    write("set/x.nii.gz", placed(scans))
    write(f"set/x_mask{suffix}", saved(placed(masks)))
    write(f"tool/x{suffix}", saved(placed(masks)))
    cases = fapr.read_cases(tmp_path / "set", predictions=tmp_path / "tool")
    assert np.array_equal(stack(load_truth, cases), masks)
    assert np.array_equal(stack(load_prediction, cases) > 0.5, masks)


def test_a_mask_that_lies_elsewhere_is_refused(write, scans, masks, tmp_path):
    write("x.nrrd", placed(scans))
    (mask := placed(masks)).SetOrigin((-10, 40.25, 7))
    write("x_mask.nrrd", mask)
    with pytest.raises(ValueError, match="does not lie on the pixels"):
        load_truth(fapr.read_cases(tmp_path)[1])


def segments(*layers_and_values, offset="0 0 0"):
    tags = {"Segmentation_ReferenceImageExtentOffset": offset}
    for row, (layer, value) in enumerate(layers_and_values):
        own = {"ID": f"Segment_{row}", "Name": ("lesion", "gland")[row], "Layer": layer, "LabelValue": value}
        tags |= {f"Segment{row}_{name}": str(text) for name, text in own.items()}
    return tags


def test_slicers_cropped_and_empty_segmentations(write, save, scans, masks, tmp_path):
    write("volume.nrrd", placed(scans))
    write("volume.seg.nrrd", placed(masks)[10:30, 8:18, 1:2], **segments((0, 1), offset="10 8 1"))
    save("picture.png", scans[0])
    write("picture.seg.nrrd", placed(masks)[10:30, 8:18, 1:2], **segments((0, 1), offset="10 8 0"))
    write("normal.nrrd", placed(scans[:1]))
    write("normal.seg.nrrd", sitk.Image(1, 1, 1, sitk.sitkUInt8), **segments((0, 1)))
    assert np.array_equal(stack(load_truth, fapr.read_cases(tmp_path)), masks[[0, 1, 0, 1, 0, 0]])


def test_a_folder_for_each_patient(write, scans, masks, tmp_path):
    """As 3D Slicer saves a scene, and as CAMUS ships."""
    for number in 1, 2:
        write(f"slicer/case{number}/{number + 4} Unnamed Series.nrrd", placed(scans[number]))
        write(f"slicer/case{number}/Segmentation.seg.nrrd", placed(masks[number]))
        for view in "2CH_ED", "4CH_ES":
            write(f"camus/patient000{number}/patient000{number}_{view}.nii.gz", placed(np.float32(scans[number])))
            write(f"camus/patient000{number}/patient000{number}_{view}_gt.nii.gz", placed(np.float32(masks[number])))
    assert np.array_equal(stack(load_truth, fapr.read_cases(tmp_path / "slicer")), masks[1:3])
    cases = fapr.read_cases(tmp_path / "camus")
    assert np.array_equal(stack(load_truth, cases), masks[[1, 1, 2, 2]])
    assert [case.group for case in cases] == ["patient0001", "patient0001", "patient0002", "patient0002"]


def test_stacks_are_judged_by_all_their_frames(write, scans, masks, tmp_path):
    write("set/x.nrrd", placed(scans))
    write("set/x_anna.nrrd", placed(masks))
    write("set/x_ben.nrrd", placed(np.roll(masks, 3, 1)))
    with pytest.raises(ValueError, match="several kinds"):
        fapr.read_cases(tmp_path / "set")
    soft = np.uint8(255 * ndimage.gaussian_filter(masks * 1.0, (0, 2, 2)))
    soft[0] = masks[1]  # a probability of 1 in 255, and no mask
    write("tool/x.nrrd", placed(soft))
    cases = fapr.read_cases(tmp_path / "set/x.nrrd", predictions=tmp_path / "tool")
    assert np.allclose(stack(load_prediction, cases), soft / 255)


def test_overlapping_segments_are_named_and_picked(write, scans, masks, tmp_path):
    write("x.nrrd", sitk.GetImageFromArray(scans))
    gland = masks | np.roll(masks, 4, 1)
    tags = segments((0, 1), (1, 1)) | {"kinds": ["list", "domain", "domain", "domain"], "space": "LPS"}
    tags["space directions"] = np.vstack([np.full(3, np.nan), np.eye(3)])
    nrrd.write(str(tmp_path / "x.seg.nrrd"), np.stack([masks.T, gland.T]), tags)
    with pytest.raises(ValueError, match=r"1 \(lesion\), 2 \(gland\).*--label"):
        load_truth(fapr.read_cases(tmp_path)[0])
    for label, expected in (1, masks), (2, gland):
        assert np.array_equal(stack(load_truth, fapr.read_cases(tmp_path, label=label)), expected)


@pytest.mark.parametrize("name", ["x.nii", "x.nii.gz", "x.nrrd", "raw.nrrd"])
def test_damage_is_named_and_costs_one_scan(write, scans, dark_model, tmp_path, name):
    whole = write(f"in/{name}", placed(scans)).read_bytes()
    damaged = {"empty": b"", "header": whole[:100], "cut": whole[:-50], "text": b"no volume\n" * 99}
    if name in ("x.nii.gz", "x.nrrd"):
        damaged["changed"] = whole[:2000] + bytes([whole[2000] ^ 1]) + whole[2001:]
    for kind, content in damaged.items():
        (tmp_path / "in" / f"{kind}.{name.partition('.')[2]}").write_bytes(content)
    summary = predict(dark_model(), tmp_path / "in", tmp_path / "out")
    assert summary.written == 4 and len(summary.failed) == len(damaged)
    assert all(reason.count("cannot read") == 1 and f"{kind}.n" in reason for kind, reason in summary.failed.items())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("dimension: 2\nsizes: 9000 9000", "64 megapixels"),
        ("dimension: 3\nsizes: 2 2 2000000000", "100,000"),
        ("dimension: 3\nsizes: 4000 4000 9000", "16 GiB"),
        ("dimension: 4\nsizes: 8 8 8 8", "neither one picture nor one stack"),
        ("dimension: 2\nsizes: 8 8\ndata file: other.raw", "one .nrrd file"),
    ],
)
def test_limits_are_refused_from_the_header(tmp_path, fields, message):
    (tmp_path / "x.nrrd").write_text(f"NRRD0004\ntype: uchar\nencoding: raw\n{fields}\n\n")
    (case,) = fapr.read_cases(tmp_path / "x.nrrd")
    with pytest.raises(ValueError, match=message):
        load_image(case)


def test_a_stack_with_a_failed_frame_is_set_aside(write, scans, masks, masks_only_run, tmp_path):
    masks[0, 30:40, :9], masks[0, 30:40, 9:20] = 1, 2
    write("tool/x.nrrd", placed(masks))
    cases = fapr.read_cases(write("in/x.nrrd", placed(scans)), predictions=tmp_path / "tool")
    summary = predict(masks_only_run, cases, tmp_path / "out", stage="base")
    assert list(summary.failed) == ["x_frame0000"] and not (tmp_path / "out/x.nrrd").exists()
    masks[0] = 0
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "out/incomplete/x.nrrd")), masks)
