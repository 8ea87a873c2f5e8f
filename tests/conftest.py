import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch


@pytest.fixture(scope="session")
def real_data():
    if "FAPR_DATA" not in os.environ:
        pytest.skip("set FAPR_DATA to the folder of real scans")
    return Path(os.environ["FAPR_DATA"]).resolve()


class Changes:
    """One repair's changes in Dice. A sample of them is a change and a group number for each scan."""

    def __init__(self, splits):
        self.groups = [group for split in splits.values() for group in split]
        self.mean = float(np.concatenate(self.groups).mean())
        self.validation = self.sample(splits["val"])

    def draw(self, generator, count):
        return self.sample([self.groups[index] for index in generator.integers(len(self.groups), size=count)])

    @staticmethod
    def sample(groups):
        return np.concatenate(groups), np.repeat(np.arange(len(groups)), [len(group) for group in groups])


@pytest.fixture(scope="session")
def real_changes():
    measured = json.loads((Path(__file__).parents[1] / "benchmarks/results/changes.json").read_bytes())
    return {name: Changes(splits) for name, splits in measured.items()}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
