"""The one training loop, for repairs, baselines and bases."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fapr_fast.training.augment import augmented
from fapr_fast.training.checkpoint import Checkpoint
from fapr_fast.training.dataset import Batch, Dataset, dice_of, in_batches, shuffled
from fapr_fast.training.history import History, kept_epoch


class Task(nn.Module):
    """What the loop trains."""

    def loss(self, batch: Batch) -> Mapping[str, Tensor]:
        """Named terms, whose sum is minimised."""
        raise NotImplementedError

    def predict(self, batch: Batch) -> Tensor:
        raise NotImplementedError

    def weights(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def fast_weights(self) -> list[nn.Parameter]:
        """Those of `weights` whose learning rate is multiplied by the recipe's `rate_factor`."""
        return []

    def undecayed_weights(self) -> list[nn.Parameter]:
        """Those of `weights` that the recipe's `weight_decay` leaves alone."""
        return []

    def changing_state(self) -> dict[str, Tensor]:
        return self.state_dict()

    def load_changing_state(self, state: Mapping[str, Tensor]) -> None:
        self.load_state_dict(state, strict=False)

    def prepare(self, dataset: Dataset) -> None:
        """Work that precedes the first epoch. A resumed run has it in its checkpoint."""

    def start_epoch(self, epoch: int) -> None:
        """For a task that changes as training goes on. Epochs count from 1."""

    def forward(self, batches: Sequence[Batch]) -> dict[str, Tensor]:
        cases = sum(len(batch.indices) for batch in batches)
        terms: dict[str, Tensor] = {}
        for batch in batches:
            for name, term in self.loss(batch).items():
                terms[name] = terms.get(name, 0) + term.float() * (len(batch.indices) / cases)
        return terms


class Loop:
    """Trains `task` on `examples`, indices into `dataset` that may repeat."""

    def __init__(self, task: Task, dataset: Dataset, examples: Sequence[int], checkpoint: Checkpoint | None) -> None:
        self.task, self.dataset, self.examples, self.checkpoint = task, dataset, examples, checkpoint
        self.session = dataset.session
        self.recipe = recipe = dataset.session.recipe
        self.weights, undecayed, fast = task.weights(), task.undecayed_weights(), task.fast_weights()
        self.peaks = recipe.learning_rate, recipe.learning_rate, recipe.learning_rate * recipe.rate_factor
        special = {*undecayed, *fast}
        usual = [weight for weight in self.weights if weight not in special]
        # A checkpoint numbers the weights in this order.
        groups: list[dict[str, Any]] = [{"params": usual}, {"params": undecayed, "weight_decay": 0}, {"params": fast}]
        self.optimiser = torch.optim.Adam(
            groups, weight_decay=recipe.weight_decay, decoupled_weight_decay=recipe.decoupled_decay, fused=True
        )
        self.scaler = torch.amp.GradScaler(self.session.device.type, enabled=recipe.precision == "fp16")
        self.history: History = []
        self.best: dict[str, Tensor] = {}

    def run(self) -> History:
        """Leaves the task in eval mode, with the weights of the epoch that the recipe keeps."""
        if self.checkpoint and self.checkpoint.file.exists():
            self.restore(self.checkpoint)
            self.session.say(f"Resuming after epoch {len(self.history)}.")
        else:
            self.session.reseed(0)
            self.task.prepare(self.dataset)
        # A step that routes no sample to the miss stage leaves that stage's parameters unused.
        shared = self.session.ranks > 1
        module = DistributedDataParallel(self.task, find_unused_parameters=True) if shared else self.task
        for epoch in range(len(self.history) + 1, self.recipe.epochs + 1):
            start = time.perf_counter()
            losses, dice = self.train_epoch(module, epoch), self.validate()
            row = {"epoch": epoch, "val_dice": dice, "seconds": round(time.perf_counter() - start, 2), **losses}
            self.history.append(row)
            if self.recipe.keep_best and kept_epoch(self.history, best=True) is row:
                self.best = {name: value.to("cpu", copy=True) for name, value in self.task.changing_state().items()}
            if self.checkpoint and self.session.rank == 0:
                self.save(self.checkpoint)
            self.session.say(
                f"epoch {epoch}/{self.recipe.epochs}: loss {row['loss']:.4f}, "
                f"validation Dice {100 * dice:.1f}, {row['seconds']:.1f} s"
            )
        self.optimiser.zero_grad()
        if self.best:
            self.task.load_changing_state(self.best)
        self.task.eval()
        return self.history

    def plan(self, epoch: int) -> list[Sequence[int]]:
        """This process's share of each step's batch. A short batch is repeated, so that no process is idle."""
        rank, ranks = self.session.rank, self.session.ranks
        self.session.reseed(epoch)
        batches = in_batches(shuffled(self.examples), self.recipe.batch_size)
        return [batch[rank::ranks] or batch[-1:] for batch in batches]

    def train_epoch(self, module: nn.Module, epoch: int) -> dict[str, float]:
        plan = self.plan(epoch)
        self.session.reseed(epoch, self.session.rank + 1)
        self.task.train().start_epoch(epoch)
        means: dict[str, float] = defaultdict(float)
        steps = self.dataset.steps(plan, outputs=not self.recipe.augment)
        for step, batches in enumerate(self.session.bar(steps, f"epoch {epoch}", len(plan))):
            for group, peak in zip(self.optimiser.param_groups, self.peaks, strict=True):
                group["lr"] = self.recipe.rate_at(peak, (epoch - 1 + step / len(plan)) / self.recipe.epochs)
            if self.recipe.augment:
                batches = [augmented(batch) for batch in batches]
            for name, value in self.step(module, batches).items():
                means[name] += value / len(plan)
        return means

    def step(self, module: nn.Module, batches: Sequence[Batch]) -> dict[str, float]:
        self.optimiser.zero_grad()
        with self.session.autocast():
            terms = module(batches)
        loss = torch.stack(list(terms.values())).sum()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimiser)
        norm = nn.utils.clip_grad_norm_(self.weights, self.recipe.clip_norm, foreach=True)
        slope, *losses = self.session.averaged(torch.stack([norm, loss, *terms.values()]).detach()).tolist()
        # In fp16 the scaler expects some gradients to overflow, and skips those steps.
        if not math.isfinite(losses[0]) or not (math.isfinite(slope) or self.scaler.is_enabled()):
            kept = (
                f"; epoch {len(self.history)} is intact in {self.checkpoint.folder}"
                if self.checkpoint and self.history
                else ""
            )
            raise FloatingPointError(
                f"the loss or its gradient is not finite in epoch {len(self.history) + 1}: lower learning_rate{kept}"
            )
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return dict(zip(["loss", *terms], losses, strict=True))

    @torch.no_grad()
    def validate(self) -> float:
        """In full precision, as the result will be used."""
        self.task.eval()
        batches = self.dataset.batches(self.dataset.val, "validation")
        dice = torch.cat([dice_of(self.task.predict(batch), batch.truth) for batch in batches])
        return self.session.averaged(dice.mean()).item()

    def save(self, checkpoint: Checkpoint) -> None:
        moments = {str(index): state for index, state in self.optimiser.state_dict()["state"].items()}
        groups = {"current": self.task.changing_state(), "best": self.best, **moments}
        checkpoint.save(groups, self.history, self.scaler.state_dict())

    def restore(self, checkpoint: Checkpoint) -> None:
        groups, self.history, scaler = checkpoint.load()
        self.task.load_changing_state(groups.pop("current"))
        self.best = groups.pop("best", {})
        moments = {int(index): state for index, state in groups.items()}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        # Fused Adam pairs a weight with its moments by their place in memory, and the file holds them contiguous.
        for weight, state in self.optimiser.state.items():
            state.update({name: torch.empty_like(weight).copy_(state[name]) for name in ("exp_avg", "exp_avg_sq")})
        self.scaler.load_state_dict(scaler)
