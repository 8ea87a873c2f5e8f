"""Every `torch.ops.fapr` entry, called directly with one argument spoiled: an error, or the right value."""

import threading

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from fapr_fast import Repair, ops
from fapr_fast.ops.components import largest_component
from fapr_fast.ops.corrupt import draw_plan
from tests.ops.calls import CALLS, RegisteredCalls
from tests.ops.oracle import assert_near, differentiate, on_tensors, tensors

MASK_CALLS = {
    "corrupt": ops.corrupt,
    "plan": draw_plan,
    "descriptors": lambda mask: ops.descriptors(mask, 1 - mask),
    "largest_component": largest_component,
}
REFUSED = pytest.raises((ValueError, TypeError))


def with_storage(tensor, share):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(int(share * tensor.nbytes))
    return tensor


DAMAGE = {
    "freed": lambda tensor: with_storage(tensor, 0),
    "cut short": lambda tensor: with_storage(tensor, 0.9),
    "emptied": lambda tensor: tensor.new_empty(0),
    "scalar": lambda tensor: tensor.new_ones(()),
    "another axis": lambda tensor: tensor[None],
    "int64": torch.Tensor.long,
    "float64": torch.Tensor.double,
}


@pytest.fixture(params=[*CALLS, *MASK_CALLS])
def calls(request, device):
    """The registered calls of one op's forward and backward pass."""
    with RegisteredCalls() as seen:
        if request.param in MASK_CALLS:
            MASK_CALLS[request.param](torch.rand(2, 1, 9, 14, device=device))
        else:
            differentiate(*on_tensors(lambda tensor: tensor.to(device), CALLS[request.param](2, (9, 14))))
    assert seen.calls
    return on_tensors(torch.detach, seen.calls)


def spoiled(arguments, kind, spoil):
    """The arguments, with each one of this kind spoiled in turn."""
    leaves, structure = tree_flatten(arguments)
    for index, leaf in enumerate(leaves):
        if type(leaf) is kind:
            yield tree_unflatten([*leaves[:index], spoil(leaf), *leaves[index + 1 :]], structure)


def test_a_damaged_tensor_is_refused(calls):
    for op, arguments in calls:
        for damage in DAMAGE.values():
            for bad in spoiled(arguments, torch.Tensor, damage):
                with REFUSED:
                    op(*bad)


def test_a_tensor_that_disagrees_with_the_others_is_refused(calls):
    for op, arguments in calls:
        # Nothing else fixes an op's only batch, or a convolution's number of filters.
        free = {"group_norm_gelu.default": 0, "upsample_conv.default": 2}.get(op.__name__)
        for index, bad in enumerate(spoiled(arguments, torch.Tensor, lambda tensor: tensor[1:])):
            if len(tensors(arguments)) > 1 and index != free:
                with REFUSED:
                    op(*bad)
        for index, argument in enumerate(arguments):
            for short in ([], argument[:-1]) if isinstance(argument, list) else ():
                with REFUSED:
                    op(*arguments[:index], short, *arguments[index + 1 :])


def test_a_number_out_of_range_is_refused(calls):
    for op, arguments in calls:
        for bad in (*spoiled(arguments, int, lambda _: -2), *spoiled(arguments, float, lambda _: torch.nan)):
            with REFUSED:
                op(*bad)


def test_one_tensor_in_half_precision_is_refused_or_right(calls):
    for op, arguments in calls:
        arguments = on_tensors(lambda tensor: tensor.half().float(), arguments)
        expected = op(*arguments)
        for mixed in spoiled(arguments, torch.Tensor, torch.Tensor.half):
            try:
                actual = op(*mixed)
            except (ValueError, TypeError):
                continue
            # The rest of what the decoders return is working memory.
            count = 1 if op is torch.ops.fapr.decode.default else None
            assert_near(tensors(actual)[:count], tensors(expected)[:count], 4e-3)


@pytest.mark.parametrize("damage", ["freed", "emptied"])
@pytest.mark.parametrize("when", ["inference", "before the backward pass"])
def test_any_weight_of_a_repair_may_lose_its_memory(device, damage, when):
    repair = Repair((4, 4, 4), "compact").to(device)
    features = [torch.rand(1, 4, side, side, device=device) for side in (4, 2, 1)]
    mask = torch.rand(1, 1, 8, 8, device=device)
    for weight in [*repair.suppress.parameters(), repair.router.hidden.weight]:
        whole, loss = weight.data, repair(mask, features).probability.sum()
        if when == "before the backward pass" and weight is repair.router.hidden.weight:
            continue  # PyTorch's own layer
        weight.data = DAMAGE[damage](whole)
        with pytest.raises((ValueError, RuntimeError)), torch.no_grad():
            repair(mask, features) if when == "inference" else loss.backward()
        weight.data = whole


def test_a_repair_refuses_features_without_memory(device):
    features = [with_storage(torch.rand(1, 4, side, side, device=device), 0) for side in (4, 2, 1)]
    with pytest.raises(ValueError, match="freed"):
        Repair((4, 4, 4), "compact").to(device)(torch.rand(1, 1, 8, 8, device=device), features)


def test_the_mask_ops_run_on_a_small_stack():
    mask, results = (torch.rand(2, 1, 700, 900) < 0.6).float(), []
    before = threading.stack_size(128 * 1024)
    thread = threading.Thread(target=lambda: results.extend(call(mask) for call in MASK_CALLS.values()))
    thread.start()
    threading.stack_size(before)
    thread.join()
    assert_near(results, [call(mask) for call in MASK_CALLS.values()], 0)
