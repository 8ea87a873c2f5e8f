import pytest
import torch

from tests.ops.calls import decode_call
from tests.ops.oracle import assert_matches_float64, assert_near, on_tensors


@pytest.mark.parametrize(
    ("channels", "widths", "groups", "decoders"), [((3, 5, 70), (72, 10, 6), 2, 1), ((4, 4), (3, 3), 3, 3)], ids=str
)
def test_interpreted_uneven_widths(device, channels, widths, groups, decoders):
    assert_matches_float64(*decode_call(1, (11, 13), channels, widths, decoders, groups), device)


def test_features_with_a_large_mean(device):
    function, (features, *rest) = decode_call(1, (48, 40))
    assert_matches_float64(function, ([940 + feature for feature in features], *rest), device)


def test_a_sample_ignores_the_rest_of_its_batch(device):
    function, arguments = decode_call(19, (20, 12))
    features, *rest = on_tensors(lambda tensor: tensor.to(device), arguments)
    alone = function([feature[17:18] for feature in features], *rest)
    assert_near([logits[17:18] for logits in function(features, *rest)], alone, 1e-5)


def test_frozen_features_change_no_weight_gradient(device):
    function, arguments = decode_call(2, (9, 14))
    _, grads = assert_matches_float64(function, arguments, device)
    features = [feature.to(device) for feature in arguments[0]]
    _, frozen = assert_matches_float64(
        lambda decoders: function([feature.to(decoders[0][0]) for feature in features], decoders, *arguments[2:]),
        arguments[1:2],
        device,
    )
    assert_near(frozen, grads[len(features) :], 1e-5)


def test_second_backward_pass_gives_the_same(device):
    function, arguments = decode_call(2, (9, 14))
    arguments = on_tensors(lambda tensor: tensor.to(device).requires_grad_(), arguments)
    loss = sum(logits.square().sum() for logits in function(*arguments))
    first, second = (torch.autograd.grad(loss, arguments[1][0], retain_graph=True) for _ in range(2))
    assert_near(second, first, 0)
