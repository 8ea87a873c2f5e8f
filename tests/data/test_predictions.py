import numpy as np
import pytest
from PIL import Image

from fapr_fast.data import Case, load_prediction, read_cases, with_predictions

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
    save("found.png", (PROBABILITY * 255).astype(np.uint8))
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
