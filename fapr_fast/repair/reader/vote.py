"""The consensus of the base and a second reader.

A base has usually been trained on the cases that a repair trains on. A rule learned there would meet few real failures
and come to trust the base, so the vote is fixed.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fapr_fast.metrics import GROSS_MISS_DICE
from fapr_fast.ops.backends import warn_once
from fapr_fast.repair.calibration import Calibrated
from fapr_fast.repair.confidence import PIXELS, mask_of
from fapr_fast.repair.reader.network import Reader, ReaderSize
from fapr_fast.repair.reader.tuned import TunedCopy
from fapr_fast.repair.result import Refined

if TYPE_CHECKING:
    from fapr_fast.bases import Base, BaseOutput

# The most that the base's logits count for. Saved masks are often 0 or 1, which no reader could outvote.
MODEL_LOGIT_LIMIT, SAVED_LOGIT_LIMIT = 10.0, 4.0
READ_ALL = 2.0  # a threshold above every soft Dice
ANY_LOOK = 1e3  # a radius above every distance between two looks


class Opinions(NamedTuple):
    prior: Tensor  # the base's probability
    first: Tensor  # its logits, or its tuned copy's
    second: Tensor  # the reader's logits, at the same size
    presence: Tensor  # (N,): the reader's logit that there is a lesion
    spared: Tensor | bool = False  # (N,): never to be cleared


def cut_vote(first: Tensor, second: Tensor, share: Tensor | float, cuts: Tensor | bool = True) -> tuple[Tensor, Tensor]:
    """The logits of a vote in which `second` has this share, and their peak before the cut."""
    vote = first.lerp(second, share)
    # Where the two disagree the vote is faint, so it is cut halfway between its background and its peak.
    peak, background = vote.amax(PIXELS, keepdim=True), vote.clamp(max=0)
    floor = background.sum(PIXELS, keepdim=True) / background.sign().sum(PIXELS, keepdim=True).abs().clamp(min=1)
    # That alone would draw on every scan, so it never fills a mask that the base and the vote left empty.
    drawn = (peak >= 0) | (first.amax(PIXELS, keepdim=True) >= 0)
    return vote - ((peak + floor) / 2).clamp(max=0) * (drawn & cuts), peak


class Consensus(Calibrated):
    share: Tensor  # the reader's, of the vote; 0 until it is trained
    least_presence: Tensor
    read_below: Tensor  # the base's soft Dice
    normal_look: Tensor  # the mean of the normal scans in training
    look_radius: Tensor  # only a scan this near to it may be cleared

    def __init__(self, base: "Base", size: ReaderSize) -> None:
        super().__init__(read_below=READ_ALL, normal_look=[0.0] * size.look_width, look_radius=ANY_LOOK)
        self.limit = SAVED_LOGIT_LIMIT if base.needs_prediction else MODEL_LOGIT_LIMIT
        self.reader = Reader(size)
        self.tuned_copy: TunedCopy | None = None
        self.register_buffer("share", torch.zeros(()))
        self.register_buffer("least_presence", torch.zeros(()))

    def forward(self, images: Tensor, output: "BaseOutput") -> Refined:
        return self.stages(self.opinions(images, output))

    def is_unsure(self, sureness: Tensor) -> Tensor:
        """Which scans to read, from the base's soft Dice. That of a binary mask is 1, which says nothing."""
        return (sureness < self.read_below) | (sureness >= 1)

    def opinions(self, images: Tensor, output: "BaseOutput") -> Opinions:
        logits, presence, look = self.reader(images)
        second = F.interpolate(logits.float(), output.logits.shape[2:], mode="bilinear")
        if second.requires_grad and not torch.compiler.is_compiling():
            second.register_hook(self._warn_if_silent)
        first = (output if self.tuned_copy is None else self.tuned_copy.mask_only(images)).logits.float()
        # At a new hospital `presence` denies many lesions, even those that the reader's own map shows.
        spared = (logits.amax(PIXELS).flatten() >= 0) | ((look - self.normal_look).norm(dim=1) > self.look_radius)
        return Opinions(output.probability, first.clamp(-self.limit, self.limit), second, presence.float(), spared)

    def _warn_if_silent(self, gradient: Tensor) -> None:
        if self.share == 0:
            warn_once('the reader has no vote, and so no gradient, before `fit`: in your own loop use preset="compact"')

    def candidate(self, opinions: Opinions, share: Tensor | float) -> tuple[Tensor, Tensor]:
        """The lesion's probability map, supposing that there is one, and the (N,) probability that there is."""
        vote, peak = cut_vote(opinions.first, opinions.second, share, self.share > 0)
        return vote.sigmoid_().to(opinions.prior.dtype), (opinions.presence + peak.flatten() / 2).sigmoid()

    def stages(self, opinions: Opinions) -> Refined:
        prior, (voted, presence) = opinions.prior, self.candidate(opinions, self.share)
        candidate = voted * ((presence >= self.least_presence) | opinions.spared).view(-1, 1, 1, 1)
        before, after = mask_of(prior.detach()), mask_of(candidate.detach())
        areas = before.sum(PIXELS), after.sum(PIXELS)
        missed = (2 * (before * after).sum(PIXELS) < GROSS_MISS_DICE * sum(areas)) & (areas[1] > 0)
        tuned = () if self.tuned_copy is None else (opinions.first.sigmoid().to(prior.dtype),)
        return Refined(
            (prior, *tuned, voted, candidate), None, missed, flag=torch.zeros_like(missed, dtype=torch.uint8)
        )
