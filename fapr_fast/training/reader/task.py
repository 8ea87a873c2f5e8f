"""Training the second reader, and setting its share of the vote, its clearing and its routing."""

import math
import warnings
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from fapr_fast.metrics import MASK_THRESHOLD
from fapr_fast.repair.confidence import PIXELS, mask_of, soft_dice
from fapr_fast.repair.losses import tversky
from fapr_fast.repair.reader.method import SecondReader
from fapr_fast.repair.reader.stranger import StrangerConsensus
from fapr_fast.repair.reader.tuned import can_be_tuned, tuned_copy
from fapr_fast.repair.reader.vote import ANY_LOOK, READ_ALL
from fapr_fast.repair.scans import average_to
from fapr_fast.training.dataset import Batch, Dataset, dice_of
from fapr_fast.training.reader.recipe import ReaderRecipe
from fapr_fast.training.tasks import MethodTask

FIRST_SHARE, SHARES = 0.5, (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
STANDARD_ERRORS = 1.5
MOST_CLEARED = 0.02  # of the validation lesions
LOOK_QUANTILE, LOOK_MARGIN = 0.9, 1.1  # new scans lie a little further out than those that the reader learned
KEPT_CHANGE, LEAST_CASES_TO_ROUTE = 0.97, 20


class ReaderTask(MethodTask):
    """The reader learns from scans and true masks alone: the base's masks of its own training scans are too good."""

    model: SecondReader
    recipe: ReaderRecipe
    recipe_kind = ReaderRecipe
    side: int | None = None
    tries_low_precision = True

    def size_for(self, dataset: Dataset) -> bool:
        """A few cases teach the reader little, but are enough to adapt what the base knows."""
        if isinstance(self.model.consensus, StrangerConsensus):
            self.model.consensus = self.model.consensus.for_training(self.model.base)
        consensus, base = self.model.consensus, self.model.base
        if (
            consensus.tuned_copy is not None
            or len(dataset.train) >= self.recipe.tune_copy_below
            or not can_be_tuned(base)
        ):
            return False
        copy, ((batch,),) = tuned_copy(base), dataset.steps([dataset.train[:1]])
        try:
            with dataset.session.autocast():
                logits = copy.train().mask_only(batch.images).logits
            logits.sum().backward()
        except RuntimeError as error:
            cause = str(error).partition("\n")[0][:120]
            warnings.warn(f"fapr_fast: the reader learns alone, as no gradient passes the base: {cause}", stacklevel=3)
            return False
        copy.zero_grad()
        consensus.tuned_copy = copy.eval()
        return True

    def size_back(self) -> None:
        self.model.consensus.tuned_copy = None

    def prepare(self, dataset: Dataset) -> None:
        consensus = self.model.consensus
        if self.recipe.pretrained and consensus.share == 0:
            dataset.session.say(f"Reader: starting from {self.recipe.pretrained}")
            consensus.reader.encoder.load_pretrained(self.recipe.pretrained)
        if consensus.tuned_copy is not None:
            dataset.session.say("A copy of the base is tuned too, and the run stores its difference from the base")
        consensus.share.fill_(FIRST_SHARE)
        consensus.read_below.fill_(READ_ALL)
        consensus.look_radius.fill_(ANY_LOOK)
        consensus.least_presence.fill_(self.recipe.least_presence * bool(normal_in_training(dataset)))

    def start_epoch(self, epoch: int) -> None:
        self.round_as_stored()
        self.side = self.recipe.side_in(epoch, self.model.consensus.reader.size.side)

    def frozen_weights(self) -> dict[str, Tensor]:
        """The first blocks' weights, detached, so that the backward pass stops short of them."""
        blocks = self.model.consensus.reader.encoder.blocks
        count = int(self.recipe.frozen_share * len(blocks)) if self.recipe.pretrained else 0
        return blocks[:count].state_dict(prefix="encoder.blocks.")

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        consensus = self.model.consensus
        logits, presence, _ = functional_call(consensus.reader, self.frozen_weights(), (batch.images, self.side))
        has_lesion = batch.truth.amax((1, 2, 3))
        terms = {
            "reader": mask_loss(logits, average_to(batch.truth, logits.shape[2:]), has_lesion),
            "presence": self.recipe.presence_weight * F.binary_cross_entropy_with_logits(presence.float(), has_lesion),
        }
        if consensus.tuned_copy is not None:
            terms["copy"] = mask_loss(consensus.tuned_copy.mask_only(batch.images).logits, batch.truth, has_lesion)
        return terms

    def fast_weights(self) -> list[nn.Parameter]:
        """Those that start from nothing."""
        named = self.model.consensus.reader.named_parameters()
        return [weight for name, weight in named if weight.requires_grad and not name.startswith("encoder.")]

    def undecayed_weights(self) -> list[nn.Parameter]:
        """Decay would write a multiple of the base's weights into the difference that a run stores."""
        copy = self.model.consensus.tuned_copy
        return [] if copy is None else [weight for weight in copy.parameters() if weight.requires_grad]

    def round_as_stored(self) -> None:
        """The base plus a stored difference may be a last bit off the copy, and a resumed run must not be."""
        self.model.load_own_state(self.model.own_state())

    def calibrate(self, dataset: Dataset) -> None:
        self.round_as_stored()
        self.measure_normal_look(dataset)
        consensus, rows = self.model.consensus, []
        shares = consensus.share.item(), *SHARES  # another has to prove itself against the one that the run began with
        for batch in dataset.batches(dataset.val, "calibration"):
            opinions = consensus.opinions(batch.images, batch.through(self.model).output)
            maps, presence = zip(*(consensus.candidate(opinions, share) for share in shares), strict=True)
            base_mask, has_lesion = mask_of(opinions.prior), batch.truth.amax(PIXELS).bool()
            for_each_share = (
                [dice_of(candidate, batch.truth) for candidate in maps],
                [1 - dice_of(candidate, base_mask) for candidate in maps],
                [candidate.amax(PIXELS) >= MASK_THRESHOLD for candidate in maps],
                presence,
            )
            for_all_shares = has_lesion, soft_dice(opinions.prior), opinions.spared
            rows.append((*for_all_shares, *(torch.stack(each, 1) for each in for_each_share)))
        lesion, sureness, spared, dice, *of_shares = (torch.cat(column).cpu() for column in zip(*rows, strict=True))
        best = proven_best(dice[lesion])
        change, drawn, presences = (column[:, best] for column in of_shares)
        consensus.share.fill_(shares[best])
        # Spared lesions count here too, since `ready` clears by this threshold and spares none.
        consensus.least_presence.clamp_(max=affordable_presence(presences[lesion], drawn[lesion], sureness[lesion] > 0))
        cleared = drawn & ~spared & (presences < consensus.least_presence.item())
        consensus.read_below.fill_(routing_threshold(sureness, change.where(~cleared, (sureness > 0).float())))

    def measure_normal_look(self, dataset: Dataset) -> None:
        consensus = self.model.consensus
        if normal := normal_in_training(dataset):
            batches = dataset.batches(normal, "normal scans", outputs=False)
            looks = torch.cat([consensus.reader(batch.images)[2] for batch in batches])
            consensus.normal_look.copy_(looks.mean(0))
            distances = (looks - consensus.normal_look).norm(dim=1)
            consensus.look_radius.copy_(LOOK_MARGIN * distances.quantile(LOOK_QUANTILE))


def normal_in_training(dataset: Dataset) -> list[int]:
    return [index for index in dataset.train if not dataset.has_lesion[index]]


def mask_loss(logits: Tensor, truth: Tensor, has_lesion: Tensor) -> Tensor:
    """BCE + Dice. A normal scan counts through BCE alone: its Dice would teach the reader to draw less everywhere."""
    drawn = logits.float().sigmoid() * has_lesion.view(-1, 1, 1, 1)
    return F.binary_cross_entropy_with_logits(logits.float(), truth) + tversky(drawn, truth)


def proven_best(dice: Tensor) -> int:
    """The column of (cases, choices) that is most surely better than the first, or else the first."""
    if len(dice) < 2:
        return 0
    gain = dice - dice[:, :1]
    return int((gain.mean(0) - STANDARD_ERRORS * gain.std(0) / math.sqrt(len(gain))).argmax())


def affordable_presence(presence: Tensor, drawn: Tensor, base_drew: Tensor) -> float:
    """The highest threshold that erases at most `MOST_CLEARED` of these lesions, with those that the vote erased."""
    allowed = int(MOST_CLEARED * len(presence)) - int((base_drew & ~drawn).sum())
    if not 0 <= allowed < drawn.sum():
        return 0.0
    # Well below the first lesion that has to stay, so that low precision cannot clear it.
    return 0.9 * presence[drawn].sort().values[allowed].item()


def routing_threshold(sureness: Tensor, change: Tensor) -> float:
    """The base's soft Dice below which nearly all of the reader's changes to the masks lie.

    The gain in Dice would be the natural guide, but a few cases decide it. Changes count whether they help or harm.
    """
    if len(sureness) < LEAST_CASES_TO_ROUTE or change.sum() == 0:
        return READ_ALL
    sureness, order = sureness.sort()
    last = sureness[int((change[order].cumsum(0) < KEPT_CHANGE * change.sum()).sum())]
    surer = sureness[sureness > last]
    return (last + surer[0]).item() / 2 if len(surer) else READ_ALL
