"""The run folder: safetensors and JSON. Opening one unpickles nothing and runs no code that it names."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from fapr_fast import baselines, bases
from fapr_fast.bases.networks.folder import no_larger_than, write_tensors
from fapr_fast.bases.storage import WEIGHTS as BASE_WEIGHTS
from fapr_fast.data import Case
from fapr_fast.files import staged_folder
from fapr_fast.repair.fapr import FAPR
from fapr_fast.repair.method import Method
from fapr_fast.repair.reader.method import SecondReader
from fapr_fast.repair.specialists.method import Specialists

FORMAT = 2  # format 1 held a tuned copy whole, and had no checksum of an encoder, routing or calibrated confidence
RECORD = "run.json"
WEIGHTS = "weights.safetensors"
METHODS: dict[str, type[Method]] = {FAPR.name: FAPR, **baselines.METHODS}

_FIELDS = {"method": str, "settings": dict, "base": dict, "weights_sha256": str, "cases": dict}


def method_named(name: str) -> type[Method]:
    if name not in METHODS:
        raise ValueError(f"unknown method {name!r}: choose from {', '.join(METHODS)}")
    return METHODS[name]


def save(model: Method, out: str | Path, cases: Iterable[Case] = (), **details: Any) -> None:
    """Write a new run folder. `cases` are those the model was developed on; `details` go into its record."""
    with staged_folder(out) as folder:
        write(model, folder, cases, **details)


def write(model: Method, folder: Path, cases: Iterable[Case] = (), **details: Any) -> None:
    """The body of `save`, for a caller that stages the folder itself."""
    require_storable(model)
    write_tensors(model.own_state(), folder / WEIGHTS)
    record = {
        "format": FORMAT,
        "method": model.name,
        "settings": model.settings(),
        "base": bases.store_base(model.base, folder, model.reads_features),
        "weights_sha256": _sha256(folder / WEIGHTS),
        "encoder_sha256": _sha256(folder / BASE_WEIGHTS) if _has_encoder(model) else None,
        **details,
        "cases": {case.name: case.split for case in cases if case.split in ("train", "val")},
    }
    (folder / RECORD).write_text(json.dumps(record, indent=2, allow_nan=False), encoding="utf-8")


def _has_encoder(model: Method) -> bool:
    """Its weights are learned, so the base's fingerprint leaves them out."""
    return model.base.needs_prediction and model.reads_features


def require_storable(model: Method) -> None:
    if type(model) not in (SecondReader, Specialists, *baselines.METHODS.values()):
        raise TypeError(f"a run can hold only the built-in methods, not {type(model).__name__}: save its state_dict()")


def read_record(path: str | Path) -> dict[str, Any]:
    """A run's settings, base, recipe, report and development cases."""
    folder = Path(path)
    if not (folder / RECORD).is_file():
        problem = f"it has no {RECORD}" if folder.is_dir() else "there is no such folder"
        raise FileNotFoundError(f"{folder} is not a run: {problem}")
    with _damage(folder, RECORD):
        record = json.loads((folder / RECORD).read_bytes())
        newer = record["format"] > FORMAT
    if newer:
        raise ValueError(f"{folder} has format version {record['format']}, newer than {FORMAT}: upgrade fapr_fast")
    with _damage(folder, RECORD):
        if record["format"] not in (1, FORMAT):
            raise ValueError(f"there is no format version {record['format']}")
        for field, kind in _FIELDS.items():
            if not isinstance(record[field], kind):
                raise TypeError(f"{field} is not a {kind.__name__}")
    return record


def read_weights(folder: Path, record: Mapping[str, Any]) -> dict[str, Tensor]:
    with _damage(folder, WEIGHTS):
        if _sha256(folder / WEIGHTS) != record["weights_sha256"]:
            raise ValueError("its checksum is wrong")
        return safetensors.torch.load_file(folder / WEIGHTS)


def read_report[Built](path: str | Path, kind: Callable[..., Built]) -> Built:
    """The run's report, as `kind(**fields)`."""
    record = read_record(path)
    with _damage(Path(path), RECORD):
        return kind(**record["report"])


def development_cases(path: str | Path) -> dict[str, str]:
    """The split, train or val, of each case that shaped the run."""
    return read_record(path)["cases"]


def load(
    path: str | Path, base: nn.Module | str | Path | None = None, *, precision: str = "auto", route: str = "auto"
) -> Method:
    """Open a run, on the CPU and in eval mode. Pass `base` again if it was your own code.

    `precision="fp32"` and `route="all"` give the exact, full pass, in place of the shortcuts that `fit` found safe.
    """
    check_shortcuts(precision, route)
    folder = Path(path)
    record = read_record(folder)
    method = method_named(record["method"])
    weights = read_weights(folder, record)
    with torch.random.fork_rng([]):  # building layers draws random numbers
        restored = bases.restore_base(record["base"], folder, base)
        with _damage(folder, RECORD):
            with no_larger_than(folder / WEIGHTS):
                model = method(restored, **record["settings"])
            if odd := model.load_own_state(weights):
                raise ValueError(f"the settings and the weights disagree about {min(odd)}")
            # A setting that is left out would silently take its default.
            for name, value in json.loads(json.dumps(model.settings())).items():
                if record["settings"][name] != value:
                    raise ValueError(f"its {name} is incomplete")
            encoder = record["encoder_sha256"] if record["format"] > 1 else None
    with _damage(folder, BASE_WEIGHTS):
        if _has_encoder(model) and not record["base"].get("has_encoder", True):
            raise ValueError("the method needs an encoder, and the run has none")
        if encoder and _sha256(folder / BASE_WEIGHTS) != encoder:
            raise ValueError("its checksum is wrong")
    if record["format"] == 1:
        model.calibration.detail_lasts.fill_(1)
    model.precision, model.route = precision, route
    return model.eval()


def check_shortcuts(precision: str = "auto", route: str = "auto") -> None:
    for name, value, exact in ("precision", precision, "fp32"), ("route", route, "all"):
        if value not in ("auto", exact):
            raise ValueError(f'{name} must be "auto" or "{exact}", got {value!r}')


@contextmanager
def _damage(folder: Path, file: str) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, RuntimeError, FileNotFoundError, safetensors.SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200]
        raise ValueError(f"the run {folder} is damaged: {file}: {cause}") from error


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
