import pytest

from fapr_fast.files import staged_file, staged_folder


@pytest.mark.parametrize("staged", [staged_file, staged_folder])
def test_a_failure_leaves_nothing(tmp_path, staged):
    with pytest.raises(KeyboardInterrupt), staged(tmp_path / "out") as scratch:
        (scratch / "part" if scratch.is_dir() else scratch).write_text("half")
        raise KeyboardInterrupt
    assert not any(tmp_path.iterdir())


def test_finished_output_survives_a_folder_that_fills_meanwhile(tmp_path):
    (out := tmp_path / "out").mkdir()
    with pytest.raises(OSError, match="finished output is in") as error, staged_folder(out) as scratch:
        (scratch / "mask.png").write_text("work")
        (out / ".DS_Store").touch()
    assert str(scratch) in str(error.value)
    assert (scratch / "mask.png").read_text() == "work"
