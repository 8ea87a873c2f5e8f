from types import SimpleNamespace

import pytest
import torch

from fapr_fast.repair.result import Refined
from fapr_fast.training import Recipe
from fapr_fast.training.dataset import Batch
from fapr_fast.training.verdict import judge


def verdict(gains, normal=0, **settings):
    """Perfect masks for every scan, from a base that was `gains` worse on lesions and drew on each normal scan."""
    lesion = [True] * len(gains) + [False] * normal
    truth = torch.tensor(lesion).float().view(-1, 1, 1, 1)
    rows = list(range(len(lesion)))
    dataset = SimpleNamespace(
        val=rows,
        has_lesion=lesion,
        cases=[SimpleNamespace(group=row) for row in rows],
        session=SimpleNamespace(recipe=Recipe(**settings)),
        batches=lambda *_: [Batch(rows, truth, truth, output=truth)],
    )
    model = SimpleNamespace(base=None, refine=lambda images, output: Refined((truth,)))
    return judge(model, dataset, torch.tensor([1 - gain for gain in gains] + [0.0] * normal), [])


@pytest.mark.parametrize(
    ("gains", "confidence", "words"),
    [
        ([0.12, 0.0] * 20, 0.975, "repair beats"),
        ([0.12, -0.08] * 20, 0.975, "does not beat"),
        ([0.12, -0.08] * 20, 0.8, "probably beats"),
        ([0.1, -0.1] * 20, 0.8, "does not beat"),
        ([0.3, 0.3, 0.3, -0.1], 0.8, "does not beat"),
    ],
)
def test_the_verdict_says_how_sure_it_is(gains, confidence, words):
    report = verdict(gains, confidence=confidence)
    assert words in report.verdict and report.accepted == (words != "does not beat")


@pytest.mark.parametrize(("loss", "accepted"), [(0.005, True), (0.02, False)])
def test_clearing_normal_scans_does_not_excuse_harm_to_lesions(loss, accepted):
    report = verdict([-loss] * 30, normal=20)
    assert report.gain_low > 0.2 and report.accepted == accepted
    assert f"lesions alone {-100 * loss:+.2f}; drawn on 20 -> 0 of 20 normal scans" in report.verdict
