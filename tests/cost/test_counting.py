import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fapr_fast as fapr
from fapr_fast.bases import UKAN
from fapr_fast.cost import count_executed, count_macs
from fapr_fast.cost.fused import ELEMENT_WISE, MACS_OF

pytest.importorskip("fvcore")


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize(
    ("module", "shapes", "macs"),
    [
        (nn.Conv2d(3, 8, 3, padding=1), [(1, 3, 16, 16)], 55_296),
        (nn.Conv2d(3, 8, 3, padding="same"), [(1, 3, 16, 16)], 55_296),
        (nn.Conv2d(8, 8, 3, 2, 1, groups=8), [(2, 8, 16, 16)], 2 * 8 * 9 * 64),
        (nn.ConvTranspose2d(4, 6, 2, 2), [(1, 4, 5, 5)], 4 * 6 * 4 * 25),
        (nn.Linear(5, 7), [(2, 3, 5)], 6 * 35),
        (Call(torch.matmul), [(3, 4), (6, 4, 5)], 6 * 3 * 4 * 5),
        (Call(F.scaled_dot_product_attention), [(1, 2, 5, 4)] * 3, 2 * 2 * 25 * 4),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), [(1, 5, 8)], 5 * (4 * 64 + 2 * 128) + 2 * 25 * 8),
    ],
)
def test_both_counters_match_worked_examples(module, shapes, macs):
    counted = count_macs(module, *map(torch.rand, shapes))
    assert (counted.nominal, counted.cross_check, counted.executed, counted.opaque) == (macs, macs, macs, ())


def test_what_is_uncounted_is_listed_and_the_module_is_untouched():
    module = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.GELU(), nn.AdaptiveAvgPool2d(4))
    counted = count_macs(module, torch.rand(1, 3, 16, 16))
    assert counted.nominal == counted.cross_check == 55_296
    assert {"native_batch_norm", "gelu", "_adaptive_avg_pool2d"} <= set(counted.uncounted)
    assert module.training and module[1].num_batches_tracked == 0


def test_work_whose_result_is_dropped_still_counts():
    module = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), Call(lambda x: torch.zeros(1)))
    assert count_macs(module, torch.rand(1, 3, 16, 16))[:3] == (55_296,) * 3


def test_a_fused_op_counts_its_partial_winograd_tiles():
    inputs = torch.rand(2, 5, 5, 3), torch.rand(2, 3, 9, 6), torch.rand(4, 8, 3, 3)
    counted = count_macs(Call(fapr.ops.upsample_conv), *inputs)
    assert counted.nominal == counted.cross_check == 2 * 8 * 4 * 9 * (9 * 6)
    assert counted.executed == 2 * 8 * 4 * 36 * (3 * 2)


@pytest.mark.parametrize("missed", [0, 1, 2])
def test_repair_executes_a_quarter_of_its_decoders_convolutions(missed):
    repair = fapr.Repair((4, 6, 8), fapr.Architecture(widths=(16, 8, 8)))
    features = [torch.rand(2, count, side, side) for count, side in ((4, 16), (6, 8), (8, 4))]
    counted = count_macs(repair, torch.rand(2, 1, 32, 32), features, torch.arange(2) < missed)
    convolutions = 9 * (64 * 16 * (14 + 16) + 256 * 8 * (20 + 8) + 1024 * 8 * (8 + 8))
    logit_and_heads, routers, stages = 1024 * (8 + 2 * 16 * 37), 4 * 32 * (19 + 2), 4 + missed
    assert counted.nominal == counted.cross_check == stages * (convolutions + logit_and_heads) + routers
    assert counted.executed == stages * (convolutions // 4 + logit_and_heads) + routers


def test_ukan_saves_by_winograds_tiles_and_by_the_splines_that_a_relu_leaves_at_zero():
    network = UKAN((16, 24, 32))
    counted = count_macs(network, torch.rand(1, 3, 128, 128))
    edges_after_a_relu = 2 * (256 * 16**2 + 2 * 64 * 24**2 + 16 * 32**2)
    pairs = {"encoder1": 128, "encoder2": 64, "encoder3": 32, **{f"decoder{k}": 2 * 2**k for k in range(1, 6)}}
    weights = [(getattr(network, name).conv[i].weight, side) for name, side in pairs.items() for i in (0, 3)]
    assert counted.nominal == counted.cross_check
    # A 4x4 tile takes 36 products for 144, and a 2x2 tile 16 for 36. The smallest maps have no tiles.
    saved = [
        weight.numel() * side**2 * (3 / 4 if side > 12 else 5 / 9)
        for weight, side in weights
        if weight.shape[1] >= 8 and side > 4
    ]
    assert counted.nominal - counted.executed == 2 * edges_after_a_relu + round(sum(saved))


def test_every_fused_op_has_a_formula_or_needs_none():
    assert fapr.FAPR
    names = {name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("fapr::")}
    assert {name for name in names if not name.endswith("_backward")} <= MACS_OF.keys() | ELEMENT_WISE


def test_a_packed_convolution_is_not_zero():
    module = Call(lambda x, weight: torch.mkldnn_convolution(x, weight, None, (1, 1), (1, 1), (1, 1), 1))
    assert count_executed(module, torch.rand(1, 3, 16, 16), torch.rand(8, 3, 3, 3)).macs == 55_296


def test_an_op_without_a_formula_is_named():
    library = torch.library.Library("theirs", "FRAGMENT")
    library.define("mystery(Tensor x) -> Tensor")
    library.impl("mystery", lambda x: x @ x, "CPU")
    assert count_executed(Call(lambda x: torch.ops.theirs.mystery(x)), torch.rand(3, 3)).opaque == ("theirs.mystery",)
    assert count_executed(nn.LSTM(4, 4), torch.rand(3, 1, 4)).opaque == ("mkldnn_rnn_layer",)
