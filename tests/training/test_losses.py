import pytest
import torch
import torch.nn.functional as F

import fapr_fast as fapr
from fapr_fast.repair.losses import balanced_bce, tversky
from fapr_fast.repair.specialists.losses import TERMS, repair_losses
from fapr_fast.training.specialists.recipe import SpecialistsRecipe


def by_definition(result, truth, recipe):
    """Every term in float64, one sample at a time."""

    def bce(probability, target, weight=None):
        return F.binary_cross_entropy(probability.double(), target.double(), weight)

    def index(probability, target, recall):
        hit, false, lost = (
            (a * b).sum() for a, b in [(probability, target), (probability, 1 - target), (1 - probability, target)]
        )
        return 1 - (hit + 1) / (hit + (1 - recall) * false + recall * lost + 1)

    terms, truth = dict.fromkeys(TERMS, 0.0), truth.double()
    for stage, step in enumerate(result.steps):
        needed = []
        for place, row in enumerate(range(len(truth)) if step.rows is None else step.rows):
            target, drawn, after = (
                truth[row],
                (result.states[stage][row] >= 0.5).double(),
                result.states[stage + 1][row],
            )
            region = drawn * (1 - target) if stage == 2 else target * (1 - drawn)
            weight, candidate = 1 + recipe.region_emphasis * region, step.candidate_logit[place].double().sigmoid()
            recall = 1 - recipe.tversky if stage == 2 else recipe.tversky
            terms["candidate"] += bce(candidate, target, weight) + index(candidate, target, recall)
            terms["state"] += (state := bce(after, target) + index(after, target, 0.5))
            terms["final"] += state * (stage == 2)
            terms["gate"] += bce(step.gate_logit[place].double().sigmoid(), region, weight)
            terms["sparsity"] += result.gates[stage][row].mean()
            needed.append(region.sum() > recipe.needed_above * target.sum())
        if stage:
            needed, route = torch.stack(needed), step.route_logit.sigmoid()
            classes = [bce(route[needed == label], needed[needed == label]) for label in needed.unique()]
            terms["router"] += len(truth) * sum(classes) / len(classes)
    correct = (result.states[0] >= 0.5) == truth
    terms["preservation"] = (result.probability - result.states[0]).abs()[correct].sum() / truth[0].numel()
    return {name: getattr(recipe, f"{name}_weight") * term.item() / len(truth) for name, term in terms.items()}


@pytest.mark.parametrize(
    "settings",
    [{}, {"tversky": 0.5, "region_emphasis": 0}, {"gate_weight": 0, "final_weight": 3}, {"needed_above": 0.9}],
)
def test_every_term_matches_its_definition(settings):
    truth, prior = (torch.rand(4, 1, 16, 16) > 0.7).float(), torch.rand(4, 1, 16, 16)
    truth[1], prior[2] = 0, 0.1 + 0.8 * truth[2]
    features = [torch.randn(4, 4, side, side) for side in (8, 4, 2)]
    result = fapr.Repair((4, 4, 4), "compact")(prior, features, torch.tensor([True, False, False, True]))
    terms = {name: term.item() for name, term in repair_losses(result, truth, SpecialistsRecipe(**settings)).items()}
    assert terms == pytest.approx(by_definition(result, truth, SpecialistsRecipe(**settings)), rel=1e-4)


def test_a_certain_mistake_has_a_finite_gradient():
    repair, truth = fapr.Repair((4, 4, 4), "compact"), torch.ones(1, 1, 8, 8)
    result = repair(1 - truth, [torch.randn(1, 4, side, side) for side in (4, 2, 1)], torch.tensor([True]))
    sum(repair_losses(result, truth, SpecialistsRecipe()).values()).backward()
    assert all(weight.grad.isfinite().all() for weight in repair.parameters())


def test_worked_examples():
    truth, drawn = torch.tensor([[1.0, 1, 1, 0], [1, 0, 0, 1]]).view(2, 1, 1, 1, 4)
    assert tversky(drawn, truth, recall=0.75).item() == pytest.approx(1 - 2 / (2 + 0.25 * 1 + 0.75 * 2))
    logit, label = torch.tensor([0.8, 0.5, 0.5, 0.5]).logit(), torch.tensor([True, False, False, False])
    assert balanced_bce(logit, label).item() == pytest.approx((0.22314 + 0.69315) / 2, rel=1e-4)
