import numpy as np
import pytest
from PIL import Image

from fapr_fast.audit import audit
from fapr_fast.data import Case, load_prediction, load_truth, read_cases, with_predictions
from fapr_fast.predict import predict

PROBABILITY = np.random.default_rng(0).random((48, 64), np.float32)
SOFTMAX = np.stack([1 - PROBABILITY, PROBABILITY])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("x.png", lambda path: Image.fromarray((PROBABILITY * 255).round().astype(np.uint8)).save(path)),
        ("x.png", lambda path: Image.fromarray((PROBABILITY * 65535).round().astype(np.uint16)).save(path)),
        ("x.tif", lambda path: Image.fromarray(PROBABILITY).save(path)),
        ("x.npy", lambda path: np.save(path, PROBABILITY)),
        ("x.npy", lambda path: np.save(path, PROBABILITY[None, None].astype(np.float16))),
        ("x.npy", lambda path: np.save(path, SOFTMAX.transpose(1, 2, 0))),
        ("x.npz", lambda path: np.savez_compressed(path, probabilities=SOFTMAX[:, None])),
    ],
)
def test_probabilities_are_kept(name, write, masks_only_run, tmp_path, save, scan, cli):
    (tmp_path / "theirs").mkdir()
    write(tmp_path / "theirs" / name)
    np.testing.assert_allclose(load_prediction(tmp_path / "theirs" / name)[0], PROBABILITY, atol=2e-3)
    options = ["--predictions", tmp_path / "theirs", "--stage", "base", "--probabilities"]
    assert cli("predict", masks_only_run, save("x.png", scan()), "--out", tmp_path / "out", *options)[0] == 0
    np.testing.assert_allclose(load_prediction(tmp_path / "out/probabilities/x.png")[0], PROBABILITY, atol=2e-3)


@pytest.mark.parametrize("one", [True, np.uint8(1), np.uint8(255), np.uint16(1), np.uint16(255), np.uint16(65535)])
def test_a_hard_mask_is_certain(one, tmp_path, save, lesion):
    np.save(tmp_path / "x.npy", lesion * one)
    for path in (save("x.png", lesion * one), tmp_path / "x.npy"):
        assert np.array_equal(load_prediction(path)[0], lesion)


def test_a_probability_map_that_found_nothing_is_not_a_mask(save, lesion):
    for name in ("found.png", "found too.png"):
        save(name, (PROBABILITY * 255).astype(np.uint8))
    assert load_prediction(save("nothing.png", lesion.astype(np.uint8))).max() == pytest.approx(1 / 255)


def test_several_classes_need_the_label(tmp_path, save, scan):
    classes = np.stack([1 - PROBABILITY, 0.25 * PROBABILITY, 0.75 * PROBABILITY])
    np.savez(tmp_path / "x.npz", probabilities=classes[:, None])
    labels = (PROBABILITY * 3).astype(np.uint8)
    for path, expected in ((tmp_path / "x.npz", classes[2]), (save("x.png", labels), labels == 2)):
        with pytest.raises(ValueError, match="--label"):
            load_prediction(path)
        case = Case("x", save("scans/x.png", scan()), prediction=path, labels=(2,))
        assert np.array_equal(load_prediction(case)[0], expected)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (8 * PROBABILITY - 4, "sigmoid"),
        (PROBABILITY * np.nan, "nan"),
        (PROBABILITY[0], "shaped"),
        (np.zeros((40, 48, 64)), "shaped"),
        (np.array([[{}] * 2] * 2), "object"),
        (PROBABILITY[:, :48], "aspect"),
    ],
)
def test_what_is_not_a_prediction_is_refused(values, cause, tmp_path):
    np.save(tmp_path / "x.npy", values)
    with pytest.raises(ValueError, match=f"x.npy.*{cause}"):
        load_prediction(tmp_path / "x.npy", (48, 64))


def test_pairing_by_name(tmp_path, save, scan, lesion):
    for name in ("a_0000", "B", "c", "d", "e", "one/f", "two/f"):
        save(f"scans/{name}.png", scan())
    for name in ("a", "b", "c_pred", "overlays/d", "probabilities/d", "deep/e", "one/f", "two_f"):
        save(f"theirs/{name}.png", lesion)
    np.savez(tmp_path / "theirs/a.npz", probabilities=SOFTMAX)
    cases = with_predictions(read_cases(tmp_path / "scans"), tmp_path / "theirs")
    found = {
        case.name: case.prediction and case.prediction.relative_to(tmp_path / "theirs").as_posix() for case in cases
    }
    assert found == {
        "a_0000": "a.npz",
        "B": "b.png",
        "c": "c_pred.png",
        "d": None,
        "e": "deep/e.png",
        "one_f": "one/f.png",
        "two_f": "two_f.png",
    }
    save("theirs/other/e.png", lesion)
    with pytest.raises(ValueError, match="several predictions"):
        with_predictions(cases, tmp_path / "theirs")


def test_scans_and_predictions_are_not_mistaken_for_each_other(tmp_path, save, scan, lesion):
    image, prediction = save("images/x.png", scan()), save("sam/x.png", lesion)
    (case,) = read_cases(tmp_path, predictions=tmp_path / "sam")
    assert (case.name, case.image, case.prediction) == ("x", image, prediction)
    assert with_predictions([case], image.parent)[0].prediction is None


def all_read_as(cases, expected):
    return all(np.array_equal(load_prediction(case)[0], expected) for case in cases)


def test_pictures_that_are_no_predictions_do_not_make_masks_faint(tmp_path, save, scan, lesion):
    for name in "abc":
        save(f"scans/{name}.png", scan())
        save(f"theirs/{name}.png", lesion.astype(np.uint8))
    save("theirs/preview.png", scan())
    assert all_read_as([tmp_path / "theirs/a.png"], lesion)
    for name in "abc":
        save(f"theirs/{name}_overlay.png", scan())
    assert all_read_as(read_cases(tmp_path / "scans", predictions=tmp_path / "theirs"), lesion)


@pytest.mark.parametrize("ending", ["_pred", "_unet"])
@pytest.mark.parametrize("listed", ["a", "abc"])
def test_scans_beside_masks_do_not_make_them_faint(listed, ending, tmp_path, save, scan, lesion):
    for name in "abcdefg":
        save(f"{name}.png", scan())
    for name in "abc":
        save(f"{name}{ending}.png", lesion.astype(np.uint8))
    (tmp_path / "c.csv").write_text("image,prediction\n" + "".join(f"{n}.png,{n}{ending}.png\n" for n in listed))
    assert all_read_as(read_cases(tmp_path / "c.csv"), lesion)


@pytest.fixture
def predicted(tmp_path, save, scan):
    """Cases with the given pictures as their predictions."""

    def cases(*pictures, **options):
        for number, picture in enumerate(pictures):
            save(f"scans/{number}.png", scan())
            save(f"theirs/{number}.png", np.uint8(picture))
        return read_cases(tmp_path / "scans", predictions=tmp_path / "theirs", **options)

    return cases


def test_masks_mixed_with_probability_maps_are_refused(predicted, lesion):
    with pytest.raises(ValueError, match=r"both kinds.*--prediction-label"):
        load_prediction(predicted(lesion, PROBABILITY * 255)[0])
    assert all_read_as(predicted(lesion, PROBABILITY * 255, prediction_label=1)[:1], lesion)


@pytest.mark.parametrize(("organ", "label"), [(1, 2), (255, 128), (128, 255), (38, 75)])
def test_a_label_map_gives_its_label_or_nothing(organ, label, predicted, lesion):
    both, organ_only = predicted(np.where(lesion, label, organ * lesion[::-1]), organ * lesion, label=label)
    assert all_read_as([both], lesion) and not load_prediction(organ_only).any()


@pytest.mark.parametrize(("one", "label"), [(38, ()), (255, 2), (38, 2), (255, 128), (1, 255), (255, "#ff0000")])
def test_a_binary_prediction_is_a_mask_whatever_the_references_label(one, label, predicted, lesion):
    assert all_read_as(predicted(one * lesion, label=label), lesion)


def test_a_label_that_no_prediction_holds_is_asked_for(predicted, lesion, tmp_path, save, cli):
    with pytest.raises(ValueError, match=r"holds 0, 1.*label 2.*--prediction-label"):
        load_prediction(predicted(lesion, lesion, label=2)[0])
    assert all_read_as(predicted(lesion, lesion, label=2, prediction_label=1), lesion)
    assert all_read_as(predicted(lesion, lesion, label=2, prediction_label=2), lesion & False)
    save("scans/0_mask.png", lesion * np.uint8(2))
    save("scans/1_mask.png", lesion * np.uint8(2))
    command = ["check", tmp_path / "scans", "--predictions", tmp_path / "theirs", "--label", 2]
    assert cli(*command)[0] == 1 and cli(*command, "--prediction-label", 1)[0] == 0


def test_arrays_under_a_label(tmp_path, save, scan, lesion):
    one_hot = np.uint8([~lesion, lesion & False, lesion])
    arrays = {"a": (SOFTMAX, PROBABILITY), "b": (one_hot, lesion), "c": (2.0 * lesion, lesion), "d": (1.0 * lesion, 0)}
    for name, (values, _) in arrays.items():
        save(f"{name}.png", scan())
        np.save(tmp_path / name, values)
    for case in read_cases(tmp_path, predictions=tmp_path, label=2):
        assert (load_prediction(case)[0].numpy() == arrays[case.name][1]).all()


def test_a_folder_of_predictions_is_no_part_of_the_truth(tmp_path, save, scan, lesion, cli):
    data, theirs = tmp_path / "data", tmp_path / "data/masks"
    save("data/images/x.png", scan())
    save("data/gt/x.png", lesion)
    for name in ("masks/x", "masks/spare", "repaired/x"):
        save(f"data/{name}.png", ~lesion)
    (case,) = read_cases(data, predictions=theirs, skip=data / "repaired")
    assert (case.masks, case.prediction) == ((data / "gt/x.png",), theirs / "x.png")
    sentence = "from 0.0 to 0.0 on 1 lesion scan"
    assert sentence in audit(data, theirs, data / "repaired", out=tmp_path / "a")["verdict"]["sentence"]
    assert sentence in cli("audit", data, "--before", theirs, "--after", data / "repaired", "--out", tmp_path / "b")[1]
    with pytest.raises(ValueError, match="part of the reference"):
        with_predictions(read_cases(data, skip=data / "repaired"), theirs)
    (data / "repaired/x.png").unlink()
    assert cli("check", data, "--predictions", theirs)[0] == 0


@pytest.mark.parametrize("scans", ["", "../"])
def test_a_reference_does_not_stand_in_for_a_missing_prediction(scans, tmp_path, save, scan, lesion):
    for name in "ab":
        save(f"set/{name}_mask.png", lesion)
        save(f"set/{scans}{name}.png", scan())
    kept = save("set/a_pred.png", lesion)
    (tmp_path / "set/c.csv").write_text(f"image,mask\n{scans}a.png,a_mask.png\n{scans}b.png,b_mask.png\n")
    assert [case.prediction for case in read_cases(tmp_path / "set/c.csv", predictions=kept.parent)] == [kept, None]
    assert with_predictions(read_cases(tmp_path / "set/c.csv")[1:], kept.parent)[0].prediction is None


@pytest.mark.parametrize("orientation", [2, 3, 6])
@pytest.mark.parametrize("suffix", ["png", "npy"])
def test_predictions_are_turned_with_their_scan(suffix, orientation, dark_model, tmp_path, save, lesion):
    exif = Image.Exif()
    exif[274] = orientation
    save("set/x.png", ~lesion, exif=exif)
    save("set/x_mask.png", lesion)
    theirs = save("theirs/x.png", lesion).parent
    if suffix == "npy":
        np.save(theirs / "x.npy", lesion.astype(np.float32))
    (case,) = read_cases(tmp_path / "set", predictions=theirs, mask_orientation="stored")
    truth = load_truth(case)[0]
    assert all_read_as([case], truth) and not np.array_equal(truth, lesion)
    if orientation < 5:
        with pytest.raises(ValueError, match="--mask-orientation"):
            load_prediction(read_cases(tmp_path / "set", predictions=theirs)[0])
    predict(dark_model(), [case], tmp_path / "ours", stage="base")
    assert all_read_as(with_predictions([case], tmp_path / "ours"), truth)
