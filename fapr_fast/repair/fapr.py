"""`FAPR(base, preset)`: the name under which both methods are made and stored."""

from abc import ABCMeta
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fapr_fast.repair.method import Method
from fapr_fast.repair.reader.method import SecondReader
from fapr_fast.repair.reader.network import ReaderSize
from fapr_fast.repair.specialists.architecture import PRESETS, Architecture
from fapr_fast.repair.specialists.method import Specialists

if TYPE_CHECKING:
    from fapr_fast.bases import Base


class FAPR(Method, metaclass=ABCMeta):
    """Makes the method that repairs the masks of `base`, which comes from `attach`.

    The preset `reader`, the default, gives a `SecondReader`, which takes `reader` and `tuned_copy`. `compact` and
    `paper` give the paper's `Specialists`, which take `architecture`, `miss_widths` and `ablation`; with any of those
    three, the default is `compact`. Both count as instances of this class.
    """

    name = "fapr"

    def __new__(
        cls,
        base: "Base",
        preset: str | None = None,
        architecture: Architecture | Mapping[str, Any] | None = None,
        miss_widths: Sequence[int] | None = None,
        ablation: str | None = None,
        reader: ReaderSize | Mapping[str, Any] | None = None,
        tuned_copy: bool = False,
        stranger: bool = False,
    ) -> Any:
        if cls is not FAPR:
            raise TypeError("FAPR only picks a class: subclass SecondReader or Specialists")
        sizes_specialists = any(option is not None for option in (architecture, miss_widths, ablation))
        if preset is None:
            preset = "compact" if sizes_specialists else SecondReader.preset
        if preset == SecondReader.preset:
            if sizes_specialists:
                raise ValueError("architecture, miss_widths and ablation belong to the presets compact and paper")
            return SecondReader(base, reader, tuned_copy, stranger)
        if preset not in PRESETS:
            raise ValueError(f"unknown preset {preset!r}: choose from {', '.join((SecondReader.preset, *PRESETS))}")
        if reader is not None or tuned_copy or stranger:
            raise ValueError(f"the preset {preset} has no reader or tuned copy")
        return Specialists(base, preset, architecture, miss_widths, ablation)


FAPR.register(SecondReader)
FAPR.register(Specialists)
