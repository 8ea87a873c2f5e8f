"""The settings of a training run."""

import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from fapr_fast.data.splits import VALIDATION_GROUPS

AUTO = "auto"
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
# How runs behaved before a setting existed, where that is not its default.
_BEFORE_THE_SETTING = {"validation_groups": 0}


@dataclass(frozen=True)
class Recipe:
    """The settings that all training has. The defaults are the paper's, where it gives them."""

    epochs: int = 80
    epoch_scans: int = 0  # an epoch repeats the training cases until it has about this many
    batch_size: int = 16
    learning_rate: float = 8e-5
    final_learning_rate: float = 1e-6
    warmup: float = 0.0  # the share of the steps over which the rate first rises
    rate_factor: float = 1.0  # for a task's `fast_weights`
    weight_decay: float = 1e-4
    decoupled_decay: bool = False  # AdamW's
    clip_norm: float = 5.0
    seed: int = 2981
    split_seed: int = 0  # apart from `seed`, so that runs with several seeds hold out the same cases
    validation_groups: int = VALIDATION_GROUPS  # that drawn splits aim for
    precision: str = "fp32"
    augment: bool = False
    cache_gb: float = 8.0
    keep_best: bool = True  # the epoch with the best validation Dice, rather than the last
    confidence: float = 0.92  # one-sided, that a gain needs; at 0.9, over one useless repair in ten can pass

    owner: ClassVar[str] = ""  # the presets that read a subclass's settings
    positive: ClassVar[tuple[str, ...]] = ("epochs", "batch_size", "learning_rate", "rate_factor", "clip_norm")
    shares: ClassVar[tuple[str, ...]] = ("warmup",)

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            kind: Any = field.type
            accepted = int | float if kind is float else kind
            if not isinstance(value, accepted) or isinstance(value, bool) != (kind is bool):
                raise TypeError(f"{name} must be of type {kind.__name__}, got {value!r}")
            if kind in (int, float) and not (0 <= value < math.inf and (value > 0 or name not in self.positive)):
                raise ValueError(f"{name} must be {'above' if name in self.positive else 'at least'} 0, got {value}")
            if name in self.shares and value > 1:
                raise ValueError(f"{name} must lie in [0, 1], got {value}")
        if not 0.5 < self.confidence < 1:
            raise ValueError(f"confidence must lie between 0.5 and 1, got {self.confidence}")
        if self.precision not in (AUTO, *PRECISIONS):
            raise ValueError(f"precision must be one of {AUTO}, {', '.join(PRECISIONS)}, got {self.precision!r}")

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        for name in sorted(settings.keys() - cls.names()):
            for other in Recipe.__subclasses__():
                if name in other.names():
                    raise ValueError(f"the setting {name} needs {other.owner}, and has no meaning here")
            raise ValueError(f"unknown setting {name!r}: choose from {', '.join(cls.names())}")
        return cls(**settings)

    @classmethod
    def stored(cls, record: Mapping[str, Any]) -> dict[str, Any]:
        """These settings among a run's fields. One that is newer than the run says how the run behaved."""
        known = {**_BEFORE_THE_SETTING, **record}
        return {field.name: known.get(field.name, field.default) for field in fields(cls)} if record else {}

    def rate_at(self, peak: float, progress: float) -> float:
        """A linear rise to `peak` and a cosine decay from it, as `progress` goes from 0 to 1."""
        final = min(self.final_learning_rate, peak)
        if progress < self.warmup:
            return final + (peak - final) * progress / self.warmup
        return final + (peak - final) * (1 + math.cos(math.pi * (progress - self.warmup) / (1 - self.warmup))) / 2


def read_settings(path: str | Path, kind: type[Recipe]) -> dict[str, Any]:
    """The settings in a TOML or JSON file. A run's run.json gives those of its recipe that `kind` has."""
    content = _read(Path(path))
    settings = content.get("recipe", content)
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must map names of settings to values")
    return {name: settings[name] for name in kind.names() if name in settings} if "identity" in content else settings


def read_preset(path: str | Path) -> str | None:
    """The preset that the recipe in a run.json was for."""
    return _read(Path(path)).get("identity", {}).get("preset")


def _read(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        content = json.loads(text) if path.suffix.lower() == ".json" else tomllib.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML or JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must map names of settings to values")
    return content
