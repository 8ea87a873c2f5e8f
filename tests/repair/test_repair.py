"""`Repair` against a plain transcription in float64, on whichever back end runs here."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks.workloads import PYRAMIDS, PlainRepair, open_repair, repair_inputs
from fapr_fast import Architecture, Repair
from fapr_fast.repair.specialists.compiled import Compiled
from tests.ops.oracle import (  # noqa: F401
    TOLERANCES,
    assert_near,
    device,
    every_dtype,
    every_layout,
    on_tensors,
    poisoned_memory,
)

# ruff: noqa: F811

CHANNELS = (8, 16, 16)
SMALL = Architecture(widths=(16, 16, 16), groups=2)


@pytest.fixture
def repair(device):
    return open_repair(CHANNELS, SMALL).to(device)


@pytest.fixture(params=["default", "compiled"] if torch.cuda.is_available() else ["default"])
def either(request, repair):
    """On a GPU, also with CUDA graphs."""
    if request.param == "compiled":
        torch.compiler.reset()
        repair.compile()
    return repair


def compile_cheaply(repair):
    torch.compiler.reset()
    repair.compile(backend="aot_eager")


def inputs(device, batch=2, size=(21, 18), seed=0):
    return repair_inputs(CHANNELS, batch, size, device, seed)


def maps_of(result, missed=False):
    """The maps that `PlainRepair` returns, in its order."""
    stages = 3 if missed else 2
    return (*result.states[::-1][:stages], *result.gates[::-1][:stages])


def plain(repair, probability, features, missed=False):
    return PlainRepair(repair, missed).cpu().double()(*(tensor.cpu().double() for tensor in (probability, *features)))


def loss_of(maps):
    return sum((index + 1) * tensor.square().mean() for index, tensor in enumerate(maps))


def assert_matches_plain(repair, probability, features, missed=False, tolerance=1e-4):
    """Compares the maps, and the gradients of the inputs and of every weight."""
    oracle = PlainRepair(repair, missed).cpu().double()
    given = [tensor.detach().requires_grad_() for tensor in (probability, *features)]
    doubled = [tensor.detach().cpu().double().requires_grad_() for tensor in given]
    route = torch.ones(len(probability), dtype=torch.bool) if missed else None
    actual, expected = maps_of(repair(given[0], given[1:], route), missed), oracle(*doubled)
    assert_near(actual, expected, tolerance)
    names, weights = zip(*oracle.named_parameters(), strict=True)
    assert_near(
        torch.autograd.grad(loss_of(actual), [*given, *map(repair.get_parameter, names)]),
        torch.autograd.grad(loss_of(expected), [*doubled, *weights]),
        tolerance,
    )


def test_interpreted_values_and_gradients(repair, device, poisoned_memory):
    probability, features = inputs(device, 1, (9, 12))
    assert_matches_plain(repair, probability, features, missed=True)
    with torch.no_grad():
        assert_near(maps_of(repair(probability, features)), plain(repair, probability, features))


@pytest.mark.parametrize(("preset", "pyramid"), [("paper", "ukan"), ("compact", "resnet")])
def test_presets(device, poisoned_memory, preset, pyramid):
    repair = open_repair(PYRAMIDS[pyramid], preset).to(device)
    assert_matches_plain(repair, *repair_inputs(PYRAMIDS[pyramid], 2, (67, 48), device))


@pytest.mark.parametrize("levels", [4, 6])
def test_any_depth(device, levels):
    repair = open_repair((16,) * levels, SMALL).to(device)
    assert_matches_plain(repair, *repair_inputs(repair.channels, 1, (40, 70), device))


@every_layout
def test_any_strides(either, device, layout):
    probability, features = on_tensors(layout, inputs(device))
    for _ in range(3):
        with torch.no_grad():
            assert_near(maps_of(either(probability, features)), plain(either, probability, features))


@every_dtype
def test_any_dtype(repair, device, dtype):
    probability, features = on_tensors(lambda tensor: tensor.to(dtype), inputs(device))
    with torch.no_grad():
        result = repair.to(dtype)(probability, features)
    assert result.probability.dtype == dtype
    assert_near(maps_of(result), plain(repair, probability, features), TOLERANCES[dtype])


def test_autocast(either, device):
    probability, features = inputs(device)
    for _ in range(3):
        either.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            result = either(probability, [feature.bfloat16() for feature in features])
        assert result.probability.dtype == torch.float32
        assert_near(maps_of(result), plain(either, probability, features), TOLERANCES[torch.bfloat16])
        result.probability.sum().backward()
        assert all(weight.grad.isfinite().all() for weight in either.complete.parameters())


def test_only_routed_samples_pass_the_miss_stage(either, device):
    probability, features = inputs(device, batch=3)
    for _ in range(3):
        with torch.no_grad():
            result = either(probability, features, torch.tensor([False, True, False], device=device))
        assert torch.equal(result.states[1][::2], probability[::2])
        assert not result.gates[0][::2].any()
        assert_near(result.probability[::2], plain(either, probability, features)[0][::2])
        assert_near(result.probability[1], plain(either, probability, features, missed=True)[0][1])


def test_an_untrained_repair_changes_little(device):
    probability, features = inputs(device)
    assert (Repair(CHANNELS, SMALL).to(device)(probability, features).probability - probability).abs().max() < 0.03


def test_empty_batch(either, device):
    probability, features = inputs(device, batch=0)
    for grad in (False, True, False, True):
        with torch.set_grad_enabled(grad):
            assert either(probability, features, torch.zeros(0, dtype=torch.bool)).probability.shape == (0, 1, 21, 18)


def test_gradients_on_every_call(either, device):
    for seed in range(4):
        assert_matches_plain(either, *inputs(device, seed=seed), missed=seed % 2 == 1)


def test_two_forward_passes_before_their_backward(either, device):
    weights = list(either.suppress.parameters())
    batches = [inputs(device, seed=seed) for seed in range(4)]
    apart = [torch.autograd.grad(either(*batch).probability.sum(), weights) for batch in batches]
    losses = [either(*batch).probability.sum() for batch in batches]
    for retain_graph in (False,) if either.compiled else (True, False):  # torch.compile refuses to retain
        assert_near([torch.autograd.grad(loss, weights, retain_graph=retain_graph) for loss in losses], apart, 1e-5)


@torch.no_grad()
def test_results_survive_later_calls(either, device):
    batches = [inputs(device, seed=seed) for seed in range(4)]
    results = [maps_of(either(*batch)) for batch in batches]
    assert_near(results, [plain(either, *batch) for batch in batches])


def fused_adam_step(repair):
    for weight in repair.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.Adam(repair.parameters(), lr=0.05, fused=True).step()


def other_weights(repair):
    return open_repair(CHANNELS, SMALL, seed=1).to(repair.router.hidden.weight.device).state_dict()


CHANGES = {
    "fused_adam": fused_adam_step,
    "data_edit": lambda repair: repair.suppress.decoder.levels[1].conv2.weight.data.neg_(),
    "data_swap": lambda repair: setattr(weight := repair.complete.decoder.levels[0].conv1.weight, "data", -weight.data),
    "load": lambda repair: repair.load_state_dict(other_weights(repair)),
    "assign": lambda repair: repair.load_state_dict(other_weights(repair), assign=True),
    "new_layer": lambda repair: setattr(repair.suppress, "decoder", copy.deepcopy(repair.recover.decoder)),
    "round_trip": lambda repair: repair.bfloat16().float(),
    "channels_last": lambda repair: repair.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_weights_never_go_stale(either, device, change):
    repair, batch = either, inputs(device)
    for _ in range(3):
        repair.eval()(*batch)
    change(repair)
    for _ in range(3):
        assert_near(maps_of(repair(*batch)), plain(repair, *batch))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda repair: pickle.loads(pickle.dumps(repair))])
@torch.no_grad()
def test_a_copy_stands_alone(either, device, duplicate):
    batch = inputs(device)
    before = [either(*batch).probability for _ in range(3)][-1]
    twin = duplicate(either)
    either.load_state_dict(other_weights(either))
    assert_near(twin(*batch).probability, before, 1e-5)


def test_state_dict_holds_the_parameters_alone(either, device):
    either(*inputs(device))
    torch.save(either.state_dict(), stored := io.BytesIO())
    stored.seek(0)
    assert list(torch.load(stored)) == [name for name, _ in Repair(CHANNELS, SMALL).named_parameters()]


def test_threads_share_a_model(either, device):
    batches = [inputs(device, size=(21, 18 + seed % 2), seed=seed) for seed in range(4)]

    @torch.no_grad()
    def repaired(batch):
        return either(*batch).probability

    with ThreadPoolExecutor(4) as pool:
        assert_near(list(pool.map(repaired, batches * 6)), [plain(either, *batch)[0] for batch in batches] * 6)


@pytest.mark.parametrize(
    ("options", "gradients", "expected"),
    [
        ({}, False, {"dynamic": True, "mode": "reduce-overhead"}),
        ({}, True, {"dynamic": True}),
        ({"mode": "max-autotune", "dynamic": False}, False, {"mode": "max-autotune", "dynamic": False}),
    ],
)
def test_on_a_gpu_compile_gets_its_options_and_results_are_copied(monkeypatch, options, gradients, expected):
    reused = torch.zeros(3)
    monkeypatch.setattr(torch, "compile", compiler := Mock(return_value=lambda *inputs: [reused.add_(1)]))
    compiled = Compiled(options)
    with torch.set_grad_enabled(gradients):
        results = [compiled(Repair.recover_all, None, Mock(is_cuda=True))[0][0] for _ in range(2)]
    compiler.assert_called_once_with(Repair.recover_all, **expected)
    assert results == [1, 2]


@torch.no_grad()
def test_compile_has_no_graph_break_and_serves_every_size(repair, device):
    counters.clear()
    compile_cheaply(repair)
    for batch, size in [(2, (40, 48)), (3, (33, 70)), (5, (64, 64))]:
        probability, features = inputs(device, batch, size)
        assert_near(maps_of(repair(probability, features)), plain(repair, probability, features))
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 1


def test_a_copy_of_a_compiled_repair_trains(repair, device):
    compile_cheaply(repair)
    twin = pickle.loads(pickle.dumps(copy.deepcopy(repair)))
    assert twin.compiled.options == repair.compiled.options
    assert_matches_plain(twin, *inputs(device))


def test_torch_compile_takes_the_whole_module(repair, device):
    torch.compiler.reset()
    compiled = torch.compile(repair, fullgraph=True, backend="aot_eager")
    probability, features = inputs(device)
    assert_near(maps_of(compiled(probability, features)), plain(repair, probability, features))
    with pytest.raises(ValueError, match="NaN"):
        compiled(probability * torch.nan, features)


def spoiled(tensor, value):
    tensor = tensor.clone()
    tensor[-1, -1, -1, -1] = value
    return tensor


BAD_CALLS = {
    "probability contains NaN": lambda mask, features: (spoiled(mask, torch.nan), features),
    "logits": lambda mask, features: (spoiled(mask, 1.5), features),
    "must lie in": lambda mask, features: (spoiled(mask, -0.1), features),
    r"features\[2\] contains": lambda mask, features: (mask, [*features[:2], spoiled(features[2], torch.inf)]),
    r"features\[0\] contains": lambda mask, features: (mask, [spoiled(features[0], torch.nan), *features[1:]]),
    "3 tensors": lambda mask, features: (mask, features[:2]),
    r"features\[0\] must have shape": lambda mask, features: (mask, features[::-1]),
    "dtype": lambda mask, features: (mask, [feature.half() for feature in features]),
    "device": lambda mask, features: (mask, [feature.to("meta") for feature in features]),
    "missed must have shape": lambda mask, features: (mask, features, torch.ones(3, dtype=torch.bool)),
    "bool": lambda mask, features: (mask, features, torch.ones(2)),
}


@torch.no_grad()
def test_bad_input_names_its_cause_and_harms_nothing(either, device):
    batch = inputs(device)
    for cause, spoil in BAD_CALLS.items():
        assert_near(maps_of(either(*batch)), plain(either, *batch))
        with pytest.raises((ValueError, TypeError), match=cause):
            either(*spoil(*batch))
