"""Decoding and encoding on several threads, with a bounded number of results waiting."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

_MAX_THREADS = 8
_MAX_AHEAD, _MAX_PIXELS_AHEAD = 32, 8_000_000


def map_ahead[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    ahead: int = 8,
    pixels: Callable[[Result], int] | None = None,
) -> Generator[Result, None, None]:
    """`map`, in order, running at most `ahead` items in front of its consumer.

    With `pixels`, which sizes a result, it runs further ahead on small scans and less far on large ones.
    """
    pool = ThreadPoolExecutor(min(torch.get_num_threads(), _MAX_THREADS))
    waiting: deque[Future[Result]] = deque()
    ahead = 1 if pixels else ahead
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            while len(waiting) > ahead:
                result = waiting.popleft().result()
                if pixels and (count := pixels(result)):
                    ahead = max(1, min(_MAX_AHEAD, _MAX_PIXELS_AHEAD // count))
                yield result
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
