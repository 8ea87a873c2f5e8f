"""How a learned baseline is scaled."""

from collections.abc import Mapping

from fapr_fast.ops.checks import check_count


def resolve_width(width: int | None, preset: str, presets: Mapping[str, int]) -> int:
    """The width given, or else the preset's."""
    if preset not in presets:
        raise ValueError(f"unknown preset {preset!r}: choose from {', '.join(presets)}")
    width = presets[preset] if width is None else width
    check_count("width", width, 8)
    if width % 8:
        raise ValueError(f"width must be a multiple of 8, got {width}")
    return width
