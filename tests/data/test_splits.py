import itertools
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from fapr_fast.data import assign_splits, duplicates, load_image, load_truth, read_cases, require_trainable
from fapr_fast.data import splits as splits_module
from fapr_fast.data.case import SPLITS, Case
from fapr_fast.data.phantoms import phantom, write_phantoms


@pytest.fixture
def table(tmp_path):
    return write_phantoms(tmp_path / "set", 20, 96)


def add_row(table, row):
    table.write_text(table.read_text() + row + "\n")


def fit(cli, table):
    out = table.parent.parent / "run"
    status, said = cli("fit", table, "--base", "predictions", "--predictions", table.parent / "masks", "--out", out)
    assert status == 1 and not out.exists()
    return said


COPIES = {
    "renamed": lambda picture, path: picture.save(path, "PNG"),
    "JPEG": lambda picture, path: picture.convert("RGB").save(path, "JPEG", quality=60),
    "resized": lambda picture, path: picture.resize((144, 144)).save(path, "PNG"),
}


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_in_two_splits_is_named_before_training(kind, table, cli):
    require_trainable(read_cases(table))
    COPIES[kind](Image.open(table.parent / "images/phantom_0000.png"), table.parent / "other.jpg")
    add_row(table, "other,other.jpg,masks/phantom_0000.png,test,")
    named = "phantom_0000 (train) and other (test) are copies"
    with pytest.raises(ValueError) as error:
        require_trainable(read_cases(table))
    status, said = cli("check", table)
    assert status == 1 and named in said and named in str(error.value) and named in fit(cli, table)


def test_a_group_in_two_splits_is_named_before_training(table, cli):
    table.write_text(table.read_text().replace("class", "group"))
    with pytest.raises(ValueError, match="group lesion holds phantom_0000"):
        require_trainable(read_cases(table))
    assert "group lesion" in cli("check", table)[1] and "group lesion" in fit(cli, table)


def test_a_crop_in_another_split_is_named_but_allowed(table, caplog):
    Image.open(table.parent / "images/phantom_0000.png").crop((2, 2, 95, 95)).save(table.parent / "crop.png")
    add_row(table, "crop,crop.png,masks/phantom_0000.png,val,")
    require_trainable(read_cases(table))
    assert "phantom_0000 (train) and crop (val)" in caplog.text


def test_training_refuses_an_unreadable_image_up_front(table, cli):
    (table.parent / "images/phantom_0013.png").write_bytes(b"cut")
    (table.parent / "masks/phantom_0014.png").unlink()
    with pytest.raises(ValueError, match=r"2 of 20 .*phantom_0013.png.*phantom_0014.png"):
        require_trainable(read_cases(table))
    assert "phantom_0013.png" in fit(cli, table)


def test_drawn_splits_keep_groups_and_copies_together(table):
    cases = [replace(case, split=None, group=f"g{row // 2}") for row, case in enumerate(read_cases(table)[:8])]
    cases += read_cases(table.parent)[8:]
    COPIES["JPEG"](Image.open(cases[0].image), table.parent / "other.jpg")
    cases.append(replace(cases[0], name="other", group="other", image=table.parent / "other.jpg"))
    draws = [[case.split for case in assign_splits(cases, seed)] for seed in range(5)]
    for splits in draws:
        assert splits[0] == splits[-1] and splits[0:8:2] == splits[1:8:2]
        counts = Counter(splits)
        assert abs(counts["train"] - 14.7) < 2 and counts["val"] >= 2 and counts["test"] >= 3
    assert len({tuple(splits) for splits in draws}) > 1
    assert [case.split for case in assign_splits(cases[::-1], 0)][::-1] == draws[0]


@pytest.mark.parametrize(
    ("groups", "scans", "expected"),
    [
        (10, 1, (7, 1, 2)),
        (20, 1, (6, 10, 4)),
        (30, 3, (14, 10, 6)),
        (60, 1, (28, 20, 12)),
        (200, 1, (120, 40, 40)),
        (500, 1, (350, 50, 100)),
    ],
)
def test_a_small_set_gets_validation_enough_for_a_verdict(groups, scans, expected, monkeypatch):
    monkeypatch.setattr(splits_module, "_thumbnails", lambda cases, with_masks: cases)
    monkeypatch.setattr(duplicates, "near_duplicates", lambda cases: np.arange(len(cases)))
    cases = [Case(f"c{row}", Path(), group=f"g{row // scans}") for row in range(groups * scans)]
    drawn, plain = assign_splits(cases), assign_splits(cases, validation_groups=0)
    assert tuple(len({case.group for case in drawn if case.split == split}) for split in SPLITS) == expected
    assert {(old.split, new.split) for old, new in zip(plain, drawn, strict=True) if old != new} <= {("train", "val")}
    assert sum(case.split == "val" for case in plain) == groups * scans // 10


def test_given_splits_stay_and_a_given_test_set_does_not_grow(table):
    cases = [case if case.split == "test" else replace(case, split=None) for case in read_cases(table)]
    cases[0] = replace(cases[0], group=cases[2].group)
    drawn = assign_splits(cases)
    assert [case.split == "test" for case in drawn[1:]] == [case.split == "test" for case in cases[1:]]
    assert drawn[0].split == "test" and {case.split for case in drawn} == {"train", "val", "test"}


def test_twins_are_found_without_comparing_every_pair(monkeypatch):
    monkeypatch.setattr(duplicates, "_LEAF", 64)
    random = np.random.default_rng(0)
    originals = random.random((500, 24, 24))
    labels = duplicates.near_duplicates([*originals, *(originals + 0.15 * random.standard_normal(originals.shape))])
    assert (labels[:500] == labels[500:]).mean() > 0.98 and len(set(labels[:500])) == 500


def test_a_shared_screen_does_not_join_every_scan():
    screens = phantom(99, 96)[0].repeat(20, 1, 1, 1)
    screens[..., 16:80, 20:76] = torch.stack([phantom(seed, (64, 56))[0] for seed in range(20)])
    assert len(set(duplicates.near_duplicates([duplicates.thumbnail(screen) for screen in screens]))) >= 18


def test_several_screens_join_no_scans_but_their_twins():
    screens = torch.stack([phantom(90 + row % 3, 96)[0] for row in range(120)])
    screens[..., 20:76, 20:76] = torch.stack([phantom(row % 114, 56)[0] for row in range(120)])
    screens[114:, :, 20:76, 20:76] += 0.1 * torch.randn(6, 1, 56, 56, generator=torch.Generator().manual_seed(0))
    labels = duplicates.near_duplicates([duplicates.thumbnail(screen) for screen in screens])
    assert (labels[:6] == labels[114:]).all() and np.bincount(labels).max() <= 4


def test_ddti_screens_form_no_group(real_data):
    cases = read_cases(real_data / "ddti256/lesions.csv")
    largest = np.bincount(duplicates.near_duplicates([duplicates.thumbnail(load_image(case)) for case in cases])).max()
    print(f"the largest group of {len(cases)} scans has {largest}")
    assert largest <= 30


def test_similar_drawings_are_not_copies():
    rows, columns = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
    discs = [torch.hypot(rows - y, columns - 32) < radius for y in (30, 31) for radius in (12, 13)]
    assert len(set(duplicates.copies([duplicates.thumbnail(0.6 - 0.4 * disc[None]) for disc in discs]))) == 4


@pytest.mark.parametrize("splits", [("train", "val"), ("test",)])
def test_the_finder_against_busi_groups(splits, real_data):
    cases = [case for case in read_cases(real_data / "busi256/cases.csv") if case.split in splits]
    labels = duplicates.near_duplicates([duplicates.thumbnail(load_image(case)) for case in cases])
    pairs = Counter(
        (a.group == b.group, bool(i == j))
        for (a, i), (b, j) in itertools.combinations(zip(cases, labels, strict=True), 2)
    )
    found, missed, false = pairs[True, True], pairs[True, False], pairs[False, True]
    print(f"{splits}: {len(cases)} scans, {found} pairs found, {missed} missed, {false} false")
    assert found / (found + missed) > 0.8 and found / (found + false) > 0.95


def test_phantoms_are_seeded_and_their_lesions_dark(tmp_path):
    assert torch.equal(phantom(3, (40, 56))[0], phantom(3, (40, 56))[0])
    cases = read_cases(write_phantoms(tmp_path / "set", 30, 48, normal_share=0.3))
    scans = [(load_image(case), load_truth(case)) for case in cases]
    assert [not truth.any() for _, truth in scans] == [case.metadata["class"] == "normal" for case in cases]
    assert np.mean([image.mean() - image[truth].mean() for image, truth in scans if truth.any()]) > 0.1
