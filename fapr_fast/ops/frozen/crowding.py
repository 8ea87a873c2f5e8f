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

# A call is crowded if it stalls for this share of its time, beyond what one hiccup of the machine takes.
STALLED_SHARE, HICCUP_SECONDS = 0.2, 0.01
# Trying all the threads again costs a slow call, so the wait doubles while the crowding lasts.
LEAST_PATIENCE, MOST_PATIENCE = 1.0, 8.0


class _Limit(threading.local):
    threads, until, patience = 1, -MOST_PATIENCE, LEAST_PATIENCE


_limit = _Limit()


@contextmanager
def uncrowded() -> Iterator[None]:
    """Within the block, this thread's kernels and PyTorch's use half the threads of a recent block that stalled."""
    asked, start, stalled = torch.get_num_threads(), monotonic(), native.kernels.stalled_seconds()
    threads = min(asked, _limit.threads) if start < _limit.until else asked
    native.kernels.set_threads(threads)
    try:
        yield
    finally:
        native.kernels.set_threads(asked)
    end = monotonic()
    if native.kernels.stalled_seconds() - stalled > STALLED_SHARE * (end - start) + HICCUP_SECONDS:
        lasts = start < _limit.until + MOST_PATIENCE
        _limit.patience = min(2 * _limit.patience, MOST_PATIENCE) if lasts else LEAST_PATIENCE
        _limit.threads, _limit.until = max(threads // 2, 1), end + _limit.patience
