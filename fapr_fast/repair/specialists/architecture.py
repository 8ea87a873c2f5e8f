"""The sizes that the paper leaves open, and the presets that fill them in."""

from dataclasses import dataclass

from fapr_fast.ops.checks import check_count
from fapr_fast.ops.context import check_radius


@dataclass(frozen=True)
class Architecture:
    widths: tuple[int, ...]  # of the decoder levels, coarse to fine
    groups: int = 8
    band_radius: int = 2
    head_width: int = 16
    router_width: int = 32

    def __post_init__(self) -> None:
        object.__setattr__(self, "widths", tuple(self.widths))
        for name in ("groups", "head_width", "router_width"):
            check_count(name, getattr(self, name), 1)
        check_radius(self.band_radius)
        for width in self.widths:
            check_count("a width", width, 1)
        if not self.widths or any(width % self.groups for width in self.widths):
            raise ValueError(f"widths must be multiples of the {self.groups} groups, got {self.widths}")

    def widths_for(self, levels: int) -> tuple[int, ...]:
        """A shallower pyramid drops the coarsest widths; a deeper one repeats the coarsest."""
        return (self.widths[:1] * levels + self.widths)[-levels:]


PRESETS = {
    "paper": Architecture(widths=(320, 192, 96, 48, 32)),
    "compact": Architecture(widths=(64, 48, 32, 16, 16)),
}


def resolve(preset: str | Architecture) -> Architecture:
    if isinstance(preset, Architecture):
        return preset
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}: choose from {', '.join(PRESETS)}")
    return PRESETS[preset]
