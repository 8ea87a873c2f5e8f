import errno
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from fapr_fast.files import require_new_folder, staged_file, staged_folder

posix = pytest.mark.skipif(os.name != "posix", reason="Windows has no modes, no fcntl and no syncing of folders")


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
    with staged_folder(tmp_path / "next"):
        (kept,) = tmp_path.glob("finished-*")
    assert str(kept) in str(error.value)
    assert (kept / "mask.png").read_text() == "work"


@posix
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_weights_are_as_readable_as_the_umask_says(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        with staged_folder(tmp_path / "run") as folder, staged_file(tmp_path / "alone") as file:
            for path in folder / "weights.safetensors", file:
                save_file({"x": torch.ones(1)}, path)
    finally:
        os.umask(before)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("run/weights.safetensors", "alone")] == [mode] * 2


@posix
def test_a_private_empty_folder_stays_private(tmp_path):
    (tmp_path / "out").mkdir(0o700)
    with staged_folder(tmp_path / "out"):
        pass
    assert (tmp_path / "out").stat().st_mode & 0o777 == 0o700


def test_of_two_writers_to_one_new_file_the_first_to_finish_wins(tmp_path):
    with pytest.raises(FileExistsError, match="already exists"), staged_file(tmp_path / "x", replace=False) as slow:
        slow.write_text("slow")
        with staged_file(tmp_path / "x", replace=False) as quick:
            quick.write_text("quick")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["quick"]


@posix
def test_files_reach_the_disk_before_the_rename_and_the_rename_after_it(tmp_path, monkeypatch):
    out, synced = tmp_path / "out", {}
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.update({os.fstat(descriptor).st_ino: out.exists()}))
    with staged_folder(out) as scratch:
        (scratch / "inner").mkdir()
        (scratch / "inner/mask.png").touch()
    assert synced == {path.stat().st_ino: path == tmp_path for path in (tmp_path, *tmp_path.rglob("*"))}


@posix
def test_a_file_system_without_locks_or_syncing_still_gets_its_output(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr(os, "fsync", unsupported)
    with staged_file(tmp_path / "a") as first, staged_file(tmp_path / "b") as second:
        first.write_text("a")
        second.write_text("b")
        with staged_folder(tmp_path / "c"):
            pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]


WRITER = """
import runpy, sys
with runpy.run_path(sys.argv[1])["staged_folder"](sys.argv[2]) as scratch:
    print(flush=True)
    input()
"""


def test_a_killed_writers_scratch_is_cleared_and_a_living_ones_is_not(tmp_path):
    command = [sys.executable, "-c", WRITER, sys.modules[staged_folder.__module__].__file__, tmp_path / "killed"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        with staged_folder(tmp_path / "a"):
            pass
        assert len(list(tmp_path.glob(".partial-*/output"))) == 1
        writer.kill()
    with staged_folder(tmp_path / "b"):
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_a_place_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"cannot write .*file.deeper.out"):
        require_new_folder(tmp_path / "file/deeper/out")
