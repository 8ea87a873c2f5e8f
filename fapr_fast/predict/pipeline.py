"""Reading, the model and writing, a chunk of scans at a time, so that memory stays flat and no core is fought over."""

from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import chain

import torch

_MAX_THREADS = 8


def pipeline[Item, Read, Computed, Written](
    chunks: Iterable[Sequence[Item]],
    read: Callable[[Item], Read],
    compute: Callable[[list[Read]], list[Computed]],
    write: Callable[[Computed], Written],
    overlap: bool,
) -> Generator[Written, None, None]:
    """`read` and `write` run on several threads, and `compute` on the caller's. The results keep their order.

    `compute` may hold some results back until it is given nothing.

    A model on the CPU stalls whenever one of its threads loses its core, so unless `overlap`, it takes turns with them.
    """
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(min(threads, _MAX_THREADS), initializer=_stay_on_one_core)
    ready: list[Read] = []
    computed: list[Computed] = []
    try:
        for chunk in chain(chunks, [(), (), ()]):
            writing, reading = [pool.submit(write, item) for item in computed], [pool.submit(read, i) for i in chunk]
            if not overlap:
                wait(writing)
                wait(reading)
            computed = compute(ready)
            yield from (future.result() for future in writing)
            ready = [future.result() for future in reading]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # the workers also set it for threads to come


def _stay_on_one_core() -> None:
    torch.get_num_threads()  # torch sets a thread's count on first use, which would undo the next line
    torch.set_num_threads(1)
