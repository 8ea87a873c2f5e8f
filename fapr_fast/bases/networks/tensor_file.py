"""The tensors in a file of weights. Whatever else it holds is passed over, and no code that it names is imported."""

import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

MAX_BYTES = 2**33
ADVICE = "save its weights with torch.save(model.state_dict(), ...), or open it in a file.py:function"
# Beside classes, these are what a pickle calls to rebuild plain values, such as a score or a path.
VALUE_BUILDERS = re.compile(
    r"(numpy|collections|datetime|pathlib|functools)\..*|builtins\.(dict|list|frozenset|range|slice|getattr)"
)
# PyTorch fills no other kinds of container than its own few.
CONTAINERS = {"dict": OrderedDict, "deque": list}


class _Refusal(ValueError):
    pass


class _Skipped:
    """Takes the place of an object, such as Lightning's hyperparameters."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _stand_in(name: str) -> Any:
    class Uncallable(_Skipped):
        def __init__(self, *args: Any) -> None:
            raise _Refusal(f"it asks to run {name}, and only tensors are read: {ADVICE}")

    last = name.rpartition(".")[2]
    if not (last.lstrip("_")[:1].isupper() or VALUE_BUILDERS.fullmatch(name)):
        return Uncallable
    filled = next((kind for ending, kind in CONTAINERS.items() if last.lower().endswith(ending)), None)
    return type(last, (), {"__new__": lambda *_: filled()}) if filled else _Skipped


def read_tensors(path: Path) -> dict[str, Tensor]:
    """By their dotted paths through nested dictionaries and lists."""
    try:
        _require_within_limit(path.stat().st_size)
        content = load_file(path) if path.suffix.lower() == ".safetensors" else _unpickled(path)
        tensors = dict(_named(content, "", set()))
    except _Refusal as error:
        raise ValueError(f"cannot open {path}: {error}") from None
    except OSError:
        raise
    except Exception as error:  # a broken pickle raises any kind
        # PyTorch's own message advises loading the file with every protection off.
        reason = str(error.__context__ or error) if isinstance(error, pickle.UnpicklingError) else str(error)
        cause = re.split(r"\n|\. ", reason)[0][:200] or type(error).__name__
        raise ValueError(f"{path} is damaged, or holds more than tensors ({cause}): {ADVICE}") from None
    if not tensors:
        raise ValueError(f"{path} holds no state dict. A whole model is never unpickled: {ADVICE}")
    return tensors


def _require_within_limit(size: int) -> None:
    if size > MAX_BYTES:
        raise _Refusal(f"it holds {size / 2**30:.1f} GiB, and the limit is {MAX_BYTES / 2**30:g} GiB")


def _unpickled(path: Path) -> Any:
    names = []
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            _require_within_limit(sum(entry.file_size for entry in archive.infolist()))
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise _Refusal(f"it is a TorchScript program: export the model to ONNX, or {ADVICE}")
            if broken := archive.testzip():  # PyTorch ignores the checksums
                raise zipfile.BadZipFile(f"the checksum of {broken} is wrong")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stand_ins: list[Any] = [(_stand_in(name), name) for name in names]
    with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True)


def _named(item: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(item, Tensor) and path:
        yield path[:-1], item
    elif isinstance(item, dict | list | tuple) and id(item) not in seen:
        seen.add(id(item))
        for key, part in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _named(part, f"{path}{key}.", seen)
