"""The vote of a trained reader with a base that it has never met, on scans that nobody has labelled.

No validation cases can set the reader's share here, so the weights follow what the two opinions say of each scan.
docs/ready.md tells which cases chose the constants.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fapr_fast.bases.base import Base, BaseOutput
from fapr_fast.bases.preprocessing import with_channels
from fapr_fast.repair.confidence import PIXELS, is_drawn, mask_of
from fapr_fast.repair.reader.network import ReaderSize
from fapr_fast.repair.reader.vote import SAVED_LOGIT_LIMIT, Consensus, Opinions
from fapr_fast.repair.result import Flag, Refined
from fapr_fast.repair.scans import resize

LEAST_PEAK = 5.0  # of the reader's logits
LEAST_WEIGHT, WEIGHT_OF_AGREEMENT = 3.0, 5.0  # of the base's mask, in the reader's logits
LEAST_SHARE_OF_PEAK = 0.35  # that the vote must reach near a point, for the point to be drawn
CELLS, NEAR_CELLS = 28, 9  # nearness is a window of this many cells, on a grid of that many a side
STEEPNESS, FAINT_VOTE = 2.0, -8.0
SORTS_OF_UNFAMILIAR = 2  # another organ, and no ultrasound at all


class StrangerConsensus(Consensus):
    """`unfamiliar` gives logits that a scan is unlike the training data. Until it is trained, it flags nothing."""

    def __init__(self, base: Base, size: ReaderSize) -> None:
        super().__init__(base, size)
        self.unfamiliar = nn.Linear(self.reader.summary_width, SORTS_OF_UNFAMILIAR).requires_grad_(False)
        nn.init.zeros_(self.unfamiliar.weight)
        nn.init.zeros_(self.unfamiliar.bias)

    def forward(self, images: Tensor, output: BaseOutput) -> Refined:
        opinions, flags, unraised = self._read(images, output)
        return self.stages(opinions)._replace(flag=flags, witness=unraised.detach().sigmoid())

    def opinions(self, images: Tensor, output: BaseOutput) -> Opinions:
        return self._read(images, output)[0]

    def _read(self, images: Tensor, output: BaseOutput) -> tuple[Opinions, Tensor, Tensor]:
        # A scanner's tint means nothing, and Doppler's colour would be new to the reader.
        logits, summary = self.reader.read(with_channels(images, 1))
        presence = self.reader.presence_in(summary).float()
        maps = weighed(output, logits.float(), presence)
        first, second = F.interpolate(torch.cat(maps, 1), output.logits.shape[2:], mode="bilinear").split(1, 1)
        flags = (self.unfamiliar(summary).amax(1) > 0).to(torch.uint8) * int(Flag.UNFAMILIAR)
        return Opinions(output.probability, first, second, presence), flags, logits.float()

    def for_training(self, base: Base) -> Consensus:
        """The same reader in the usual vote. New scans would make it forget what is familiar."""
        with torch.random.fork_rng([]):
            usual = Consensus(base, self.reader.size).to(self.share.device)
        usual.reader, usual.share = self.reader, self.share
        return usual.train(self.training)


def weighed(output: BaseOutput, reader: Tensor, presence: Tensor) -> tuple[Tensor, Tensor]:
    """The base's and the reader's logits, on the reader's grid, scaled so that their sum is the vote."""
    # The coarser grid softens a binary mask's edge, so that the two outlines can meet halfway.
    support = resize((output.logits.float() / (2 * SAVED_LOGIT_LIMIT) + 0.5).clamp(0, 1), reader.shape[2:])
    # At a new hospital the reader is often faint in the right place, so it is raised if either expects a lesion.
    # If neither does, it may not draw one.
    expected = is_drawn(output.probability) | (presence > 0)
    raised = reader + (LEAST_PEAK - reader.amax(PIXELS, keepdim=True)).clamp(min=0)
    reader = raised.where(expected.view(-1, 1, 1, 1), FAINT_VOTE)
    # A base that nearly agrees with the reader is probably good, and then its outline is the finer one.
    masks = mask_of(support.detach()), mask_of(reader.detach().sigmoid())
    agreement = 2 * (masks[0] * masks[1]).sum(PIXELS) / (masks[0] + masks[1]).sum(PIXELS).clamp(min=1)
    base = (LEAST_WEIGHT + WEIGHT_OF_AGREEMENT * agreement**4).view(-1, 1, 1, 1) * (2 * support - 1)
    return base, without_faint_regions(base + reader) - base


def without_faint_regions(vote: Tensor) -> Tensor:
    """A second lesion that both have drawn is about as strong as the first. A shadow that one has drawn is not."""
    cells = F.max_pool2d(vote, max(vote.shape[2] // CELLS, 1))
    near = F.interpolate(F.max_pool2d(cells, NEAR_CELLS, 1, NEAR_CELLS // 2), vote.shape[2:], mode="bilinear")
    lead = near - LEAST_SHARE_OF_PEAK * vote.amax(PIXELS, keepdim=True)
    # Steep and bounded, so that the vote's peak and background, which set the cut, stay as they are.
    return torch.minimum(vote, (STEEPNESS * lead).clamp(min=FAINT_VOTE))
