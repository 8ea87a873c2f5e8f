import os
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="session")
def real_data():
    if "FAPR_DATA" not in os.environ:
        pytest.skip("set FAPR_DATA to the folder of real scans")
    return Path(os.environ["FAPR_DATA"]).resolve()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
