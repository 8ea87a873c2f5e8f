import pytest
import torch

from fapr_fast import ops
from tests.ops.oracle import on_tensors

MASK, X, WEIGHT, FOUR = torch.rand(2, 1, 4, 4), torch.rand(2, 4, 4, 4), torch.rand(3, 4, 3, 3), torch.rand(4)


@pytest.mark.parametrize(
    ("op", "arguments", "kind", "cause"),
    [
        (ops.context, (MASK[0],), ValueError, "shape"),
        (ops.context, (X,), ValueError, "shape"),
        (ops.context, (MASK[..., :0],), ValueError, "shape"),
        (ops.context, (MASK > 0.5,), TypeError, "dtype"),
        (ops.context, (MASK.numpy(),), TypeError, "tensor"),
        (ops.context, (MASK, -1), ValueError, "radius"),
        (ops.context, (MASK, 1.5), TypeError, "radius"),
        (ops.context, (MASK, 10**6), ValueError, "radius"),
        (ops.gated_update, (MASK, MASK[:1], MASK, FOUR[:2]), ValueError, "candidate"),
        (ops.gated_update, (MASK, MASK, MASK.half(), FOUR[:2]), TypeError, "pixel_gate"),
        (ops.gated_update, (MASK, MASK, MASK, FOUR), ValueError, "sample_gate"),
        (ops.group_norm_gelu, (X, 3, FOUR, FOUR), ValueError, "groups"),
        (ops.group_norm_gelu, (X, 0, FOUR, FOUR), ValueError, "groups"),
        (ops.group_norm_gelu, (X, 2, FOUR[:3], FOUR), ValueError, "weight"),
        (ops.group_norm_gelu, (X, 2, FOUR, None), TypeError, "bias"),
        (ops.group_norm_gelu, (X, 2, FOUR, FOUR, -1.0), ValueError, "eps"),
        (ops.upsample_conv, (X, X, WEIGHT), ValueError, "half the size"),
        (ops.upsample_conv, (X[:1, :3, :2, :2], MASK, WEIGHT), ValueError, "skip"),
        (ops.upsample_conv, (X, None, WEIGHT[:, :3]), ValueError, "weight"),
        (ops.upsample_conv, (X, None, WEIGHT.double()), TypeError, "dtype"),
    ],
)
def test_the_error_names_the_cause(device, op, arguments, kind, cause):
    with pytest.raises(kind, match=cause):
        op(*on_tensors(lambda tensor: tensor.to(device), arguments))


def test_inputs_on_two_devices(device):
    with pytest.raises(ValueError, match="device"):
        ops.upsample_conv(X.to(device), None, WEIGHT.to("cpu" if device == "cuda" else "meta"))


def test_a_second_derivative_is_refused(device):
    x = X.to(device, copy=True).requires_grad_()
    result = ops.group_norm_gelu(x, 2, FOUR.to(device), FOUR.to(device))
    (grad,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="reference"):
        grad.sum().backward()
