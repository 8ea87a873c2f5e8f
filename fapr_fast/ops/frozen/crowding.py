"""Fewer threads, while another program holds one of the cores.

The system may then run two of our threads on one core. Each would spin through a whole time slice, at every layer, as
it waits for the other.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic

import torch

from fapr_fast.ops.frozen import native

# Waking a thread takes a tenth of this, and a time slice several times as long.
STALL_SECONDS = 1e-3
PATIENCE_SECONDS = 0.5


class _Limit(threading.local):
    threads, until = 1, 0.0


_limit = _Limit()


@contextmanager
def uncrowded() -> Iterator[None]:
    """Within the block, this thread's kernels and PyTorch's use only as many threads as run at once."""
    asked = torch.get_num_threads()
    if monotonic() >= _limit.until:
        _limit.threads = asked
        while _limit.threads > 1 and all(native.kernels.team_seconds(_limit.threads) > STALL_SECONDS for _ in range(2)):
            _limit.threads, _limit.until = _limit.threads // 2, monotonic() + PATIENCE_SECONDS
    native.kernels.set_threads(min(asked, _limit.threads))
    try:
        yield
    finally:
        native.kernels.set_threads(asked)
