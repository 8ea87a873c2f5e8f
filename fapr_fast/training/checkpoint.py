"""An unfinished run: a folder beside the output, with the last whole epoch and the metrics so far."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from fapr_fast.bases.networks.folder import write_tensors
from fapr_fast.files import clear_leftovers, require_new_folder, staged_file, staged_folder
from fapr_fast.training.history import TABLE, History, write_table
from fapr_fast.training.recipe import Recipe

Tensors = Mapping[str, Tensor]


class Checkpoint:
    """The way to the folder `out`. That folder is finished once it holds the JSON file named `record`."""

    def __init__(self, out: str | Path, record: str, resume: bool) -> None:
        self.record = Path(out) / record
        self.finished = resume and self.record.exists()
        self.out = (Path(out) if self.finished else require_new_folder(out)).resolve()
        self.folder = self.out.with_name(f"{self.out.name}.checkpoint")
        self.file = self.folder / "checkpoint.safetensors"
        self.identity: dict[str, Any] = {}
        if not resume and self.folder.exists() and any(self.folder.iterdir()):
            raise FileExistsError(f"{self.folder} holds an unfinished run: pass --resume, or delete that folder")

    def stored(self) -> dict[str, Any]:
        """The identity of the run that is being resumed; empty for a new one."""
        if self.finished:
            return json.loads(self.record.read_bytes()).get("identity", {})
        if not self.file.exists():
            return {}
        with self._opened() as file:
            return json.loads(file.metadata()["notes"])["identity"]

    def begin(self, identity: dict[str, Any], recipe: Recipe) -> None:
        """`identity` holds all that decides the result. A run resumes only where it is unchanged."""
        self.identity = identity
        if self.finished or self.file.exists():
            saved = self.stored()
            self._require_same(saved | recipe.stored(saved))

    def save(self, groups: Mapping[str, Tensors], history: History, scaler: Mapping[str, Any]) -> None:
        tensors = {f"{group}/{name}": value for group, members in groups.items() for name, value in members.items()}
        notes = {"identity": self.identity, "history": history, "scaler": scaler}
        try:
            with staged_file(self.file) as scratch:
                write_tensors(tensors, scratch, {"notes": json.dumps(notes)})
            write_table(history, self.folder)
        except OSError as error:
            advice = "mend that, then repeat the command with --resume"
            raise OSError(f"epoch {len(history)} could not be saved in {self.folder} ({error}): {advice}") from error

    def load(self) -> tuple[dict[str, dict[str, Tensor]], History, dict[str, Any]]:
        """What `save` was given."""
        groups: dict[str, dict[str, Tensor]] = {}
        with self._opened() as file:
            notes = json.loads(file.metadata()["notes"])
            for key in file.keys():  # noqa: SIM118
                group, _, name = key.partition("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key).clone()
        return groups, notes["history"], notes["scaler"]

    @contextmanager
    def publishing(self) -> Iterator[Path]:
        """Yield a scratch folder that becomes `out`, after which the checkpoint is deleted."""
        with staged_folder(self.out) as folder:
            yield folder
        clear_leftovers(self.folder)
        for path in (self.file, self.folder / TABLE, *self.folder.glob(".partial-*.*")):
            path.unlink(missing_ok=True)
        with suppress(OSError):  # it was never made, or the user put something there
            self.folder.rmdir()

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with safetensors.safe_open(self.file, "pt") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise ValueError(f"{self.file} is damaged ({error}): delete its folder to start again") from error

    def _require_same(self, saved: Mapping[str, Any]) -> None:
        for name, value in json.loads(json.dumps(self.identity)).items():
            if saved.get(name) != value:
                hashed = name in ("cases", "base")
                change = f"the {name} changed" if hashed else f"{name} was {saved.get(name)} and is now {value}"
                raise ValueError(f"cannot resume {self.out}: {change}")
