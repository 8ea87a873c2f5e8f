from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score, precision_score

from fapr_fast.data import load_truth
from fapr_fast.repair.scans import resize
from fapr_fast.repair.specialists.miss_router import NEVER
from fapr_fast.repair.specialists.rollback import FAMILIES
from fapr_fast.training.augment import augmented
from fapr_fast.training.dataset import Batch, Dataset
from fapr_fast.training.session import Session
from fapr_fast.training.specialists.miss import best_threshold, corrupted, gross_miss
from fapr_fast.training.specialists.recipe import SpecialistsRecipe
from fapr_fast.training.specialists.rollback import Outcomes, choose_rollback, fit_families


def outcomes(count, harm_above=1.0):
    descriptors = torch.randn(count, 10) * torch.logspace(-1, 1, 10)
    harmed = descriptors[:, 3] / descriptors[:, 3].std() + 0.1 * torch.randn(count) > harm_above
    return Outcomes(descriptors, torch.where(harmed, -0.3, 0.05) * torch.rand(count))


def test_tensors_predict_what_scikit_learn_fitted():
    unseen, families = outcomes(200).descriptors, []
    for classifier, rollback in fit_families(outcomes(150), seed=0):
        if rollback.family in ("tree", "forest"):
            expected = classifier.predict_proba(unseen.numpy())[:, 1]
        else:
            expected = classifier.decision_function(unseen.numpy())
        np.testing.assert_allclose(rollback.score(unseen), expected, atol=1e-4)
        families.append(rollback.family)
    assert families == list(FAMILIES[1:])


def test_at_most_a_twentieth_is_rolled_back_and_only_for_a_gain():
    val = outcomes(119)
    rollback = choose_rollback(outcomes(150), val, seed=0)
    restored = rollback.score(val.descriptors) > rollback.threshold
    assert 0 < restored.sum() <= 5 and val.gain[restored].sum() < 0


@pytest.mark.parametrize(("train_harm", "val_harm", "val_cases"), [(1, 99, 100), (99, 1, 100), (1, 1, 19)])
def test_never_is_chosen_without_evidence(train_harm, val_harm, val_cases):
    assert choose_rollback(outcomes(60, train_harm), outcomes(val_cases, val_harm), seed=0).family == "never"


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("least", [0, 0.75])
def test_the_miss_threshold_has_the_best_f1_of_the_precise_ones(seed, least):
    torch.manual_seed(seed)
    scores = torch.randint(1, 10, (30,)) / 10
    misses = torch.rand(30) < scores
    precise = [cut for cut in scores.unique() if precision_score(misses, scores >= cut) >= least]
    best = max((f1_score(misses, scores >= cut) for cut in precise), default=0)
    assert f1_score(misses, scores >= best_threshold(scores, misses, least)) == best


def test_a_router_that_cannot_find_the_misses_routes_nothing():
    scores, ranks = torch.linspace(0.99, 0.01, 65), torch.arange(65)
    assert best_threshold(scores, ranks == 45, SpecialistsRecipe().miss_precision) == NEVER
    assert (scores >= best_threshold(scores, ranks == 1, SpecialistsRecipe().miss_precision)).sum() == 2


def test_without_a_miss_in_validation_none_of_it_is_routed():
    scores = torch.tensor([0.2, 1.0])
    assert not (scores >= best_threshold(scores, torch.tensor([False, False]), 0.5)).any()


def test_a_gross_miss_needs_a_lesion():
    truth, prior = torch.zeros(2, 4, 1, 1, 40)
    truth[:3, ..., :20] = 1
    prior[1, ..., 19:39] = prior[2, ..., 17:37] = prior[3] = 1
    # Dice 0, 0.05 and 0.15, then a normal scan.
    assert gross_miss(prior, truth, SpecialistsRecipe()).tolist() == [
        True,
        True,
        False,
        False,
    ]
    assert gross_miss(prior, truth, SpecialistsRecipe(gross_miss_dice=0.2)).tolist() == [True, True, True, False]


@pytest.mark.parametrize("chance", [0, 0.55, 1])
def test_priors_are_corrupted_at_the_given_rate(chance):
    prior, truth = torch.full((1000, 1, 8, 8), 0.5), torch.ones(1000, 1, 8, 8)
    replaced = (
        (corrupted(prior, Batch([], truth, truth), SpecialistsRecipe(corruption=chance)) != prior).flatten(1).any(1)
    )
    assert replaced.float().mean() == pytest.approx(chance, abs=0.05 * (0 < chance < 1))


@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize(("saved", "working"), [(32, 32), (32, 20), (16, 32)])
def test_a_corruption_is_as_hard_as_the_prediction_that_it_replaces(cases, tmp_path, saved, working, augment):
    given, recipe = [], SpecialistsRecipe(corruption=1)
    for number, case in enumerate(case for case in cases if case.split != "test"):
        mask = resize(load_truth(case)[None].float(), (saved, saved))[0, 0].round()
        np.save(tmp_path / f"{number}.npy", 0.1 + 0.8 * mask if number % 2 else mask)
        given.append(replace(case, prediction=tmp_path / f"{number}.npy"))
    with closing(Dataset(Session(recipe, torch.device("cpu")))) as dataset:
        dataset.read(given, (working, working), with_predictions=True)
        (batch,) = dataset.batches(range(len(given)), "")
    batch = augmented(batch) if augment else batch
    with torch.random.fork_rng([]):
        soft = corrupted(batch.prediction, batch._replace(binary_sizes=()), recipe)
    priors = corrupted(batch.prediction, batch, recipe)
    assert torch.equal(priors[1::2], soft[1::2]) and 0 < soft.min() < soft.max() < 1
    masks = (resize(soft[::2], (saved, saved)) >= 0.5).float()
    torch.testing.assert_close(priors[::2], resize(masks, (working, working)))
    if saved == working:
        assert batch.prediction[::2].unique().tolist() == priors[::2].unique().tolist() == [0, 1]
