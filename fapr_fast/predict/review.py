"""`review.html`: one self-contained page of every mask on its scan, the least trusted first."""

import base64
import bisect
import heapq
import io
import math
import re
from functools import partial
from html import escape
from importlib.resources import files
from itertools import accumulate
from pathlib import Path
from string import Template
from typing import NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from fapr_fast.data.case import printable
from fapr_fast.metrics import HARD_DICE
from fapr_fast.predict.outlines import Outline
from fapr_fast.predict.summary import Finding, Summary

PAGE = "review.html"
MAX_BYTES = 19_000_000
# The least trusted scans get large pictures, and the others share the rest of the page.
LARGE_CARDS, LARGE_SIDE, LEAST_SIDE = 300, 256, 40
_LARGE_BYTES, _TEXT_BYTES, _BYTES_A_PIXEL = 13_000, 850, 0.2  # of speckled scans, measured
_QUALITY = 50

# Greater for the less trusted: flagged, then unconfident, then much changed.
Doubt = tuple[bool, float, float]


class Card(NamedTuple):
    doubt: Doubt
    case: str
    small: bytes
    large: bytes | None  # only for a scan that may be among the least trusted


class Review:
    """Keeps no more than the page can show. Any thread may call `card`."""

    def __init__(self, count: int) -> None:
        room = (MAX_BYTES - LARGE_CARDS * _LARGE_BYTES) / max(count - LARGE_CARDS, 1) - _TEXT_BYTES
        self.small_side = int(min(max(math.sqrt(max(room, 0) / _BYTES_A_PIXEL), LEAST_SIDE), LARGE_SIDE))
        # Heaps, with the most trusted on top.
        self.small: list[tuple[Doubt, str, bytes]] = []
        self.large: list[tuple[Doubt, str, bytes]] = []
        self.small_bytes = 0

    def card(self, finding: Finding, image: Tensor, before: np.ndarray | None, after: np.ndarray) -> Card:
        """`before` is the base's mask, where the repair changed it."""
        doubt = bool(finding.flag), -finding.confidence, finding.change
        scan = Image.fromarray((255 * image.permute(1, 2, 0).squeeze(2).numpy()).astype(np.uint8))
        outlines = {kind: Outline(mask) for kind, mask in (("b", before), ("a", after)) if mask is not None}
        figure = partial(_figure, finding, scan, after.shape[1] / after.shape[0], outlines)
        small, large = figure(self.small_side), None
        if self.small_side < LARGE_SIDE and (len(self.large) < LARGE_CARDS or doubt >= self.large[0][0]):
            large = figure(LARGE_SIDE)
        return Card(doubt, finding.case, small, large)

    def add(self, card: Card) -> None:
        if card.large:
            push = heapq.heappush if len(self.large) < LARGE_CARDS else heapq.heappushpop
            push(self.large, (card.doubt, card.case, card.large))
        heapq.heappush(self.small, (card.doubt, card.case, card.small))
        self.small_bytes += len(card.small)
        while self.small_bytes > 3 * MAX_BYTES:
            self.small_bytes -= len(heapq.heappop(self.small)[2])

    def write(self, path: Path, summary: Summary) -> None:
        large = {case: figure for _, case, figure in self.large}
        figures = [large.get(case, small) for _, case, small in sorted(self.small, reverse=True)]
        # Scans that compress badly can overfill the page. The most trusted then keep only their outlines.
        excess = sum(map(len, figures)) - MAX_BYTES
        for place in reversed(range(len(large), len(figures))):
            if excess > 0:
                bare = re.sub(rb"<img [^>]*>", b"", figures[place], count=1)
                excess, figures[place] = excess - len(figures[place]) + len(bare), bare
        del figures[bisect.bisect(list(accumulate(map(len, figures))), MAX_BYTES) :]
        sentences = summary.sentences()
        if len(figures) < summary.written:
            sentences.append(f"This page has room for the {len(figures)} least trusted; summary.csv lists them all.")
        template = Template(files(__package__).joinpath(PAGE).read_text(encoding="utf-8"))
        notes = "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences)
        path.write_text(template.substitute(notes=notes, figures=b"".join(figures).decode()), encoding="utf-8")


def _figure(finding: Finding, scan: Image.Image, aspect: float, outlines: dict[str, Outline], side: int) -> bytes:
    # Averaging whole blocks is several times faster than resampling, and the browser stretches the result.
    jpeg = io.BytesIO()
    scan.reduce((math.ceil(scan.width / side), math.ceil(scan.height / side))).save(
        jpeg, "JPEG", quality=_QUALITY, optimize=side < LARGE_SIDE
    )
    grid, points = 2 * side, max(16, side // 2)
    paths = "".join(f'<path class={kind} d="{line.path(grid, points)}"/>' for kind, line in outlines.items())
    size = f"{finding.area_px:,} px" if finding.longest_mm is None else f"{finding.longest_mm:.1f} mm"
    facts = [size, f"{finding.lesions} lesions" * (finding.lesions > 1)] if finding.lesions else ["empty"]
    facts += [] if finding.dice is None else [f"Dice {100 * finding.dice:.0f}"]
    warning = finding.flag or "cleared" * finding.cleared
    grade = "mark" if finding.confidence < HARD_DICE else "b"
    # The page sorts by these. Sizes in pixels and in millimetres do not compare, so it takes the pixels.
    keys = f"{finding.confidence:.4f} {finding.change:.4f} {finding.area_px}"
    return (
        f'<figure data-k="{keys}"><div style="--r:{aspect:.2f}">'
        f'<img loading=lazy alt="" src="data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}">'
        f'<svg viewBox="0 0 {grid} {grid}" preserveAspectRatio=none>{paths}</svg></div>'
        f"<h2>{escape(printable(finding.case))}</h2>"
        f"<p>confidence <{grade}>{finding.confidence:.2f}</{grade}>, change {finding.change:.2f}<br>"
        f"{', '.join(filter(None, facts))}{warning and f' <em>{warning}</em>'}</p></figure>\n"
    ).encode()
