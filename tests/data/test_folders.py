"""Pairing by names and contents: public sets as they ship, and what must be refused."""

import os
import re
import shlex
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from scipy import ndimage

from fapr_fast.data import load_truth, read_cases, with_predictions


@pytest.fixture
def write(save, scan, lesion):
    """Writes scans, masks of one lesion, and masks of another that lies apart from it."""

    def files(scans=(), masks=(), others=()):
        for seed, name in enumerate(scans):
            save(name, scan(seed))
        for name in masks:
            save(name, lesion * np.uint8(255))
        for name in others:
            save(name, lesion[::-1] * np.uint8(255))

    return files


def pairs(root, **options):
    def inside(path):
        return path.relative_to(root).as_posix()

    return {inside(case.image): [*map(inside, case.masks)] for case in read_cases(root, **options)}


NUMBERS, HASHES = ["1", "2", "11"], ["cju0qk35p", "cju2xd4k9", "ck2bx"]
SHIPPED = {  # the scans' pattern, the masks', and the ids
    "BrEaST": ("BrEaST-images_and_masks/case@.png", "BrEaST-images_and_masks/case@_tumor.png", NUMBERS),
    "BUS-BRA": ("Images/bus_@.png", "Masks/mask_@.png", ["0001-l", "0001-r", "0002-s"]),
    "UDIAT": ("original/00000@.png", "GT/00000@.png", NUMBERS),
    "DDTI": ("stage1/p_image/@.PNG", "stage1/p_mask/@.PNG", NUMBERS),
    "BUS-UCLM": ("images/@.png", "masks/@.png", ["ALWI_000", "ALWI_001", "ANAT_000"]),
    "BUS_UC": ("@/images/01.png", "@/masks/01.png", ["All", "Benign", "Malignant"]),
    "STU": ("Hospital/Test_Image_@.png", "Hospital/mask_@.png", NUMBERS),
    "HC18": ("training_set/@HC.png", "training_set/@HC_Annotation.png", ["000_", "010_", "010_2"]),
    "Kvasir": ("images/@.jpg", "masks/@.jpg", HASHES),
    "ISIC": ("Task1-2_Training_Input/ISIC_@.jpg", "Task1_Training_GroundTruth/ISIC_@_segmentation.png", NUMBERS),
    "nnU-Net": ("imagesTr/s_@_0000.png", "labelsTr/s_@.png", ["0000", "0001", "0002"]),
    "mmseg": ("img_dir/@.png", "ann_dir/@.png", ["train/1", "val/1", "val/2"]),
    "labelme": ("@_json/img.png", "@_json/label.png", ["a", "b", "s1"]),
    "PH2": ("IMD@/IMD@_Dermoscopic_Image/IMD@.bmp", "IMD@/IMD@_lesion/IMD@_lesion.bmp", NUMBERS),
    "nerves": ("train/@.tif", "train/@_mask.tif", ["1_2", "2_1", "1_12"]),
    "a word inside": ("P@_image_s3.png", "P@_mask_s3.png", NUMBERS),
    "no known word": ("X/@.png", "Y/@-roi.png", HASHES),
    "punctuation": ("images/@.png", "masks/@.png", ["1-2", "1_2", "1.2"]),
    "Chinese": ("病例@.png", "病例@_标注.png", NUMBERS),
    "zeros": ("images/@.png", "masks/00@.png", NUMBERS),
    "zeros that matter": ("@.png", "@_mask.png", ["7", "07", "007"]),
    "a prefix": ("@.tif", "p@.tif", NUMBERS),
    "masks under images": ("images/@.png", "images/@_contorno.png", ["ana", "eva", "ines"]),
    "suffixes alone": ("@.jpg", "@.png", NUMBERS),
    "masks named as scans": ("a/@.png", "b/@.png", NUMBERS),
    "scans named as masks": ("seg_study/GT_@.png", "seg_study/GT_@_m.png", NUMBERS),
}


@pytest.mark.parametrize("layout", SHIPPED)
def test_sets_as_they_ship(layout, tmp_path, write):
    scans, masks, ids = SHIPPED[layout]
    expected = {scans.replace("@", one): [masks.replace("@", one)] for one in ids}
    write(expected, [mask for (mask,) in expected.values()])
    assert pairs(tmp_path) == expected
    # Without its own mask, a scan gets no other.
    (tmp_path / expected[lacking := next(iter(expected))][0]).unlink()
    assert pairs(tmp_path) == expected | {lacking: []}


def test_pictures_beside_a_scan_are_no_cases(tmp_path, write):
    write(
        [f"{n} Benign {kind}.bmp" for n in "12" for kind in ("Image", "Lesion")],
        ["1 Benign Mask.tif", "2 Benign Mask.tif"],
    )
    write([f"s{n}/{name}.png" for n in "12" for name in ("img", "label_viz")], ["s1/label.png", "s2/label.png"])
    assert pairs(tmp_path) == {
        **{f"{n} Benign Image.bmp": [f"{n} Benign Mask.tif"] for n in "12"},
        **{f"s{n}/img.png": [f"s{n}/label.png"] for n in "12"},
    }


def test_further_lesions_and_copies_of_a_mask_are_united(tmp_path, write):
    tumours = [f"case{n}_tumor{copy}.png" for n in "1234" for copy in ("", "_binary")]
    write([f"case{n}.png" for n in "12345"], tumours, ["case2_other1.png", "case2_other2.png"])
    assert [int(load_truth(case).sum()) for case in read_cases(tmp_path, unmasked="normal")] == [200, 400, 200, 200, 0]
    assert len(read_cases(tmp_path, unmasked="skip")) == 4
    cases = read_cases(tmp_path, masks="{id}_tumor.png", images="{id}.png")
    assert [len(case.masks) for case in cases] == [1, 1, 1, 1, 0]


def test_predictions_beside_scans(tmp_path, write):
    write(["s1-img.png", "s2-img.png"], ["s1-mask.png", "s2-mask.png"], ["s1-pred.png", "s2-pred.png"])
    found = [(case.image.stem, case.masks[0].stem, case.prediction.stem) for case in read_cases(tmp_path)]
    assert found == [("s1-img", "s1-mask", "s1-pred"), ("s2-img", "s2-mask", "s2-pred")]


DOUBTS = {  # scans, masks, other masks
    "two raters": (["@.png"], ["@_rater1.png"], ["@_rater2.png"]),
    "two classes": (["images/@.png"], ["masks/0/@.png"], ["masks/1/@.png"]),
    "no shared name": (["us/left_@.png"], ["roi/right_@.png"], []),
    "channels": (["imagesTr/s@_0000.png", "imagesTr/s@_0001.png"], ["labelsTr/s@.png"], []),
    "a field of view": (["images/@_training.tif"], ["manual/@_manual1.gif"], ["mask/@_training_mask.gif"]),
    "two views": (["@_long.png", "@_trans.png"], ["@_mask.png"], []),
}


@pytest.mark.parametrize("doubt", DOUBTS)
def test_a_doubt_is_one_message_whose_options_settle_it(doubt, tmp_path, write, cli):
    write(*([name.replace("@", one) for one in NUMBERS for name in names] for names in DOUBTS[doubt]))
    status, said = cli("check", tmp_path)
    assert status == 1 and len(said.splitlines()) == 1
    options = shlex.split(re.search(r"(--images '.*?' )?--masks '.*?'", said)[0])
    status, said = cli("check", tmp_path, *options)
    assert status == 0 and "Pairing: 3 with one mask\n" in said, said


def test_a_mask_is_never_a_scan(tmp_path, write):
    write(
        ["set/1.png", "set/2.png"],
        ["set/1_tumor.png", "set/2_tumor.png", "set/3_tumor.png", "masks/1.png", "masks/2.png"],
    )
    assert list(pairs(tmp_path / "set")) == ["1.png", "2.png"]
    with pytest.raises(ValueError, match="only masks"):
        read_cases(tmp_path / "masks")
    assert len(read_cases(tmp_path / "masks", images="*")) == 2


def test_probability_maps_and_visualisations_are_no_scans(tmp_path, write, save, lesion):
    write([f"{kind}/{n}.jpg" for n in "12" for kind in ("JPEGImages", "SegmentationClassVisualization")])
    for n in "12":
        save(f"SegmentationClass/{n}.png", np.uint8(255 * ndimage.gaussian_filter(lesion * 1.0, 4)))
    assert pairs(tmp_path) == {f"JPEGImages/{n}.jpg": [f"SegmentationClass/{n}.png"] for n in "12"}


def test_dim_scans_under_bright_text_are_no_masks(tmp_path, write, save, scan):
    for n in range(3):
        save(f"{n}.png", np.pad(scan(n) // 6, ((0, 3), (0, 0)), constant_values=255))
    write(masks=[f"{n}_roi.png" for n in range(3)])
    assert pairs(tmp_path) == {f"{n}.png": [f"{n}_roi.png"] for n in range(3)}


def test_masks_that_only_a_number_sets_apart(tmp_path, write):
    write([f"{n}_0.png" for n in NUMBERS], [f"{n}_1.png" for n in NUMBERS])
    with pytest.raises(ValueError, match="--masks"):
        read_cases(tmp_path)
    assert pairs(tmp_path, images="{id}_0.png", masks="{id}_1.png") == {f"{n}_0.png": [f"{n}_1.png"] for n in NUMBERS}


def test_blank_and_drawn_frames_stay_scans(tmp_path, write, save):
    write(["images/1.png", "images/2.png"], ["masks/1.png", "masks/2.png", "masks/3.png", "images/square.png"])
    save("images/3.png", np.zeros((48, 64), np.uint8))
    assert pairs(tmp_path) == {f"images/{n}.png": [f"masks/{n}.png"] for n in "123"} | {"images/square.png": []}


def test_patterns(tmp_path, write):
    write(["set/a/us.png", "set/b/us.png"], ["set/a/x7.png", "set/a/y.png", "set/b/z.png", "drawn/b.png"])
    found = pairs(tmp_path, images="set/{id}/us.png", masks=["set/{id}/x*.png", "drawn/{id}.PNG"])
    assert found == {"set/a/us.png": ["set/a/x7.png"], "set/b/us.png": ["drawn/b.png"]}
    cases = read_cases(tmp_path / "set", images="{id}/us.png", masks="../drawn/{id}.png")
    assert [case.masks for case in cases] == [(), (tmp_path / "drawn/b.png",)]
    with pytest.raises(ValueError, match=r"matches no image.*set/a/"):
        read_cases(tmp_path, images="scan_{id}.png")


@pytest.mark.parametrize("name", ["seg_c@", "c@_unet", "sam2_c@", "c@_pred_v2", "C@.png"])
def test_predictions_with_any_decoration(name, tmp_path, write):
    write([f"set/c{n}.png" for n in "123"], [f"theirs/{name.replace('@', n)}.png" for n in "13"])
    write([f"theirs/c{n}_overlay.png" for n in "123"])
    found = [
        case.prediction and case.prediction.stem
        for case in read_cases(tmp_path / "set", predictions=tmp_path / "theirs")
    ]
    assert found == [name.replace("@", "1"), None, name.replace("@", "3")]


def test_predictions_of_other_scans_are_not_taken(tmp_path, write):
    write(["set/benign (1).png", "set/benign (2).png"], ["theirs/malignant (1).png", "theirs/malignant (2)_mask.png"])
    with pytest.raises(ValueError, match=r"no case has a prediction.*malignant \(\{id\}"):
        read_cases(tmp_path / "set", predictions=tmp_path / "theirs")


def test_a_stem_of_two_splits_needs_the_split(tmp_path, write):
    write(
        [f"set/{part}-image/{n}.png" for part in ("test", "trainval") for n in "01"], ["theirs/0.png", "theirs/1.png"]
    )
    cases = read_cases(tmp_path / "set")
    with pytest.raises(ValueError, match=r"ambiguous.*--split"):
        with_predictions(cases, tmp_path / "theirs")
    assert [bool(case.prediction) for case in with_predictions(cases, tmp_path / "theirs", "test")] == [1, 1, 0, 0]


def test_names_that_are_other_scans_stems(tmp_path, write):
    write(["0.png", "1.png"], ["theirs/0.png", "theirs/1.png"])
    (tmp_path / "c.csv").write_text("case,image\n1,0.png\n0,1.png\n")
    with pytest.raises(ValueError, match=r"ambiguous.*\{id\}.*\{case\}"):
        read_cases(tmp_path / "c.csv", predictions=tmp_path / "theirs")
    for field, stems in (("{id}", "01"), ("{case}", "10")):
        cases = read_cases(tmp_path / "c.csv", predictions=tmp_path / f"theirs/{field}.png")
        assert [case.prediction.stem for case in cases] == list(stems)


def test_a_workbook_that_names_files_in_a_subfolder(tmp_path, write):
    write([f"files/case{n}.png" for n in "123"], ["files/case1_tumor.png", "files/case2_tumor.png"])
    write(others=["files/case1_other1.png", "files/case1_other2.png"])
    book = openpyxl.Workbook()
    book.active.append(["About this data"])
    sheet = book.create_sheet()
    for row in (
        ["CaseID", "Image_filename", "Mask_tumor_filename", "Mask_other_filename", "Age"],
        [1, "case1.png", "case1_tumor.png", "case1_other1.png&case1_other2.png", 57],
        [2, "case2.png", "case2_tumor.png", None, "not available"],
        [3, "case3.png", None, None, 40.5],
    ):
        sheet.append(row)
    book.save(tmp_path / "clinical.xlsx")
    cases = read_cases(tmp_path / "clinical.xlsx", unmasked="normal")
    found = [(case.name, int(load_truth(case).sum()), case.metadata["age"]) for case in cases]
    assert found == [("case1", 400, "57"), ("case2", 200, "not available"), ("case3", 0, "40.5")]


def test_a_table_of_ids_takes_its_files_from_the_folder(tmp_path, write, cli):
    ids = ["0001-l", "0001-r", "0002-s"]
    write([f"Images/bus_{one}.png" for one in ids], [f"Masks/mask_{one}.png" for one in ids])
    (table := tmp_path / "bus_data.csv").write_text("ID,Case\n" + "".join(f"bus_{one},{one[3]}\n" for one in ids))
    assert "--column 'image=ID'" in cli("check", table)[1]
    assert "--column group=case" in cli("check", table, "--column", "image=ID")[1]
    status, said = cli("check", table, "--column", "image=ID", "--column", "group=case")
    assert status == 0 and "3, in 2 groups" in said and "3 with one mask" in said


@pytest.mark.parametrize("image", ["filename", "image-path", "img", "File Name"])
@pytest.mark.parametrize(("split", "group"), [("Set", "patient_id"), ("stage", "PatientID"), ("data split", "Subject")])
def test_columns_are_found_by_what_they_hold(image, split, group, tmp_path):
    rows = "a.png,a_m.png,Train,p,61\nb.png,b_m.png,test,q,61\n"
    (tmp_path / "c.csv").write_text(f"{image},gt,{split},{group},patient_age\n{rows}")
    found = [(case.name, case.masks[0].name, case.split, case.group) for case in read_cases(tmp_path / "c.csv")]
    assert found == [("a", "a_m.png", "train", "p"), ("b", "b_m.png", "test", "q")]


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("image,fold\na.png,0\nb.png,1\n", {"split": ""}),
        ("image,is_test\na.png,yes\nb.png,no\n", {"split": ""}),
        ("image,old,new\na.png,train,test\nb.png,test,train\n", {"split": "new"}),
        ("image,group,patient\na.png,benign,p\nb.png,malignant,p\n", {"group": "patient"}),
    ],
)
def test_a_column_of_splits_or_patients_is_never_ignored(text, column, tmp_path):
    (tmp_path / "c.csv").write_text(text)
    ((role, heading),) = column.items()
    with pytest.raises(ValueError, match=f"--column '?{role}={heading}"):
        read_cases(tmp_path / "c.csv")
    assert len(read_cases(tmp_path / "c.csv", column=column)) == 2


def test_odd_names_do_not_sink_the_rest(tmp_path, write, cli, monkeypatch):
    latin = os.fsdecode(b"caf\xe9")
    write([f"set/{latin}/{latin}.png", "set/a.png"], [f"set/{latin}/{latin}_mask.png", "set/a_mask.png"])
    write(others=[f"theirs/{latin}.png", "theirs/a.png"])
    assert cli("audit", tmp_path / "set", "--before", tmp_path / "theirs", "--out", tmp_path / "audit")[0] == 0
    assert "caf\\xe9" in (tmp_path / "audit/cases.csv").read_text("utf-8")

    (locked := tmp_path / "set/IM0001").touch()
    opened = Path.open
    monkeypatch.setattr(Path, "open", lambda path, *a, **k: opened(path if path != locked else tmp_path, *a, **k))
    status, said = cli("check", tmp_path / "set", "--out", tmp_path / "checked")
    assert status == 1 and "2 with one mask" in said and "IM0001" in said


@pytest.mark.parametrize(
    "saved",
    [lambda scan: np.pad(scan, 400, constant_values=255), lambda scan: scan // 16 * 17],
    ids=["page", "16 greys"],
)
def test_scans_that_are_mostly_flat_are_no_masks(saved, tmp_path, save, scan, write):
    for n in range(3):
        save(f"{n}.png", saved(scan(n)))
    write(masks=[f"{n}_roi.png" for n in range(3)])
    assert pairs(tmp_path) == {f"{n}.png": [f"{n}_roi.png"] for n in range(3)}


def test_a_masks_ending_may_be_a_word_of_the_scans(tmp_path, write):
    expected = {f"{name}.png": [f"{name}_lesion.png"] for name in ("lesion1", "lesion2", "cyst1")}
    write(expected, [mask for (mask,) in expected.values()])
    assert pairs(tmp_path) == expected


@pytest.mark.parametrize("patterns", [{}, {"images": "a/{id}.png", "masks": "b/{id}.png"}])
def test_a_table_whose_scans_and_masks_bear_one_name(patterns, tmp_path, write):
    write(["a/1.png", "a/2.png"], ["b/1.png", "b/2.png"])
    (tmp_path / "c.csv").write_text("Image Name,Mask Name\n1.png,1.png\n2.png,2.png\n")
    found = [(case.image, *case.masks) for case in read_cases(tmp_path / "c.csv", **patterns)]
    assert found == [(tmp_path / f"a/{n}.png", tmp_path / f"b/{n}.png") for n in "12"]
