"""Whether frozen layers may compute in fewer bits than FP32."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Mode(threading.local):
    def __init__(self) -> None:
        self.low = False


_mode = _Mode()


@contextmanager
def low_precision(enabled: bool = True) -> Iterator[None]:
    """Within the block, on this thread, the CPU kernels of frozen layers multiply integers. Tensors stay FP32."""
    before, _mode.low = _mode.low, enabled
    try:
        yield
    finally:
        _mode.low = before


def in_low_precision() -> bool:
    return _mode.low
