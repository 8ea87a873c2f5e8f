import pytest
import torch

import fapr_fast as fapr
from fapr_fast.repair.specialists.ablations import ABLATIONS, AblatedRepair
from fapr_fast.repair.specialists.losses import map_loss, repair_losses
from fapr_fast.training.specialists.recipe import SpecialistsRecipe

CHANNELS, SIZES = (4, 4, 4), fapr.Architecture((8,), groups=2)
MISSED = torch.tensor([True, False, True])


@pytest.fixture
def inputs():
    return torch.rand(3, 1, 16, 16), [torch.randn(3, 4, side, side) for side in (8, 4, 2)], MISSED


@pytest.fixture
def whole():
    repair = fapr.Repair(CHANNELS, SIZES).requires_grad_(False)
    for specialist in repair.recover, repair.complete, repair.suppress:
        specialist.gate_head.logit.bias.zero_()
    return repair


def ablated(whole, ablation):
    repair = AblatedRepair(CHANNELS, SIZES, ablation).requires_grad_(False)
    repair.load_state_dict(whole.state_dict(), strict=False)
    return repair


def alone(whole, stage, mask, features):
    """One stage's gate and candidate, from the whole repair with the stages before it shut."""
    shut = fapr.Repair(CHANNELS, SIZES).requires_grad_(False)
    shut.load_state_dict(whole.state_dict())
    for specialist in (shut.recover, shut.complete)[:stage]:
        specialist.gate_head.logit.bias.fill_(-100)
    result = shut(mask, features, torch.ones(3, dtype=torch.bool))
    return result.gates[stage] * (MISSED.view(-1, 1, 1, 1) | (stage > 0)), result.steps[stage].candidate_logit.sigmoid()


@pytest.mark.parametrize(
    ("ablation", "stages"),
    [
        ("no-recovery", (None, 1, 2)),
        ("no-completion", (0, None, 2)),
        ("no-suppression", (0, 1, None)),
        ("reversed", (2, 1, 0)),
        ("conditioned-on-m0", (0, 1, 2)),
        ("parallel", (0, 1, 2)),
    ],
)
def test_each_state_follows_its_equation(whole, inputs, ablation, stages):
    first, features, _ = inputs
    states = [first]
    for stage in stages:
        mask = states[-1]
        if stage is not None:
            gate, candidate = alone(
                whole, stage, first if ablation in ("parallel", "conditioned-on-m0") else mask, features
            )
            mask = (mask + gate * (candidate - (first if ablation == "parallel" else mask))).clamp(0, 1)
        states.append(mask)
    torch.testing.assert_close(ablated(whole, ablation)(*inputs).states, tuple(states), atol=1e-5, rtol=0)


def test_the_shared_refiner_is_one_specialist_three_times(whole, inputs):
    shared = ablated(whole, "shared-refiner")
    size, one = (sum(weight.numel() for weight in part.parameters()) for part in (whole, whole.complete))
    assert sum(weight.numel() for weight in shared.parameters()) == size - 2 * one
    whole.load_state_dict(shared.state_dict())
    torch.testing.assert_close(shared(*inputs).states, whole(*inputs).states, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("ablation", "stage", "read"), [("reversed", 0, 0), ("parallel", 2, 0), ("no-recovery", 2, 2)])
def test_the_loss_follows_the_wiring(whole, inputs, ablation, stage, read):
    repair, truth = ablated(whole, ablation), (torch.rand(3, 1, 16, 16) > 0.5).float()
    result = repair(*inputs)
    false = (result.states[read] >= 0.5) & (truth == 0)
    steps = [None] * 3
    steps[stage] = result.steps[stage]._replace(gate_logit=torch.where(false, 50.0, -50.0))
    terms = repair_losses(result._replace(steps=tuple(steps)), truth, SpecialistsRecipe(), repair)
    assert terms["gate"] < 1e-6 and terms["final"] == pytest.approx(map_loss(result.probability, truth))


@pytest.mark.parametrize("ablation", ABLATIONS)
def test_it_trains_and_opens_again(toy, cases, quick_fit, tmp_path, ablation):
    model, images = fapr.FAPR(toy.base(), ablation=ablation, **toy.TINY), torch.rand(2, 1, 32, 32)
    untrained = model(images).states[3]
    quick_fit(model, cases, tmp_path / "run")
    opened = fapr.load(tmp_path / "run", toy.base())
    assert opened.repair.ablation == ablation and not torch.equal(model(images).states[3], untrained)
    assert torch.equal(opened(images).states[3], model(images).states[3])


def test_an_unknown_ablation_is_refused(toy):
    with pytest.raises(ValueError, match="unknown ablation 'backwards'"):
        fapr.FAPR(toy.base(), ablation="backwards")
