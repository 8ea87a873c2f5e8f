"""Where a run trains, with which other processes, and what it tells the user."""

import atexit
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from fapr_fast.devices import computes_bf16
from fapr_fast.training.recipe import AUTO, PRECISIONS, Recipe


@dataclass(frozen=True)
class Session:
    recipe: Recipe
    device: torch.device
    progress: bool = False
    rank: int = 0
    ranks: int = 1

    def say(self, text: str) -> None:
        if self.progress and self.rank == 0:
            print(text, flush=True)

    def bar[Item](self, items: Iterable[Item], label: str, total: int) -> Iterable[Item]:
        # None shows the bar on a terminal and keeps it out of log files.
        return tqdm(items, label, total, leave=False, disable=None if self.progress and self.rank == 0 else True)

    def reseed(self, *keys: int) -> None:
        """Each phase draws from its own stream, so a resumed run needs no saved generator."""
        torch.manual_seed(int(np.random.SeedSequence([self.recipe.seed, *keys]).generate_state(1)[0]))

    def autocast(self) -> torch.autocast:
        dtype = PRECISIONS[self.recipe.precision]
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)

    def averaged(self, values: Tensor) -> Tensor:
        """The mean over the processes, so that all of them take the same decisions."""
        if self.ranks > 1:
            values = values.to(self.device) / self.ranks
            dist.all_reduce(values)
        return values.cpu()

    def wait_for_all(self) -> None:
        self.averaged(torch.zeros(1))


@contextmanager
def open_session(recipe: Recipe, device: torch.device, progress: bool) -> Iterator[Session]:
    """Join torchrun's other processes, if there are any. The caller's random state is put back at the end."""
    if recipe.precision == AUTO:
        recipe = replace(recipe, precision="bf16" if computes_bf16(device) else "fp32")
    on_gpu = device.type == "cuda"
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if on_gpu else []))
        stack.enter_context(torch.enable_grad())
        if on_gpu:
            stack.enter_context(torch.cuda.device(device))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if on_gpu else "gloo")
            # Kept for later calls, since joining a second group under one torchrun can hang.
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        world = (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)
        yield Session(recipe, device, progress, *world)
