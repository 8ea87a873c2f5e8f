"""Whether frozen layers may compute in fewer bits than FP32."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _Mode(threading.local):
    def __init__(self) -> None:
        self.low = self.bf16 = False


_mode = _Mode()


@contextmanager
def low_precision(enabled: bool = True, bf16: bool = True) -> Iterator[None]:
    """Within the block, on this thread, the CPU kernels of frozen layers multiply integers. Tensors stay FP32.

    With `bf16`, a base that runs in OpenVINO may use that format.
    """
    before = _mode.low, _mode.bf16
    _mode.low, _mode.bf16 = enabled, enabled and bf16
    try:
        yield
    finally:
        _mode.low, _mode.bf16 = before


def in_low_precision() -> bool:
    return _mode.low


def in_bf16() -> bool:
    return _mode.bf16
