import pytest

from tests.ops.oracle import device, poisoned_memory  # noqa: F401


@pytest.fixture(autouse=True)
def every_element_is_written(poisoned_memory):  # noqa: F811
    """Results start as NaN in every op test."""
