"""`compile()` on a GPU, where inference runs from CUDA graphs."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import fapr_fast as fapr
from fapr_fast.ops.backends import warn_once
from fapr_fast.repair import replay
from fapr_fast.repair.confidence import soft_dice
from tests.ops.oracle import assert_near, device  # noqa: F401

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("device"),
    pytest.mark.filterwarnings("error:fapr_fast"),
]
SMALL = {"side": 56, "depth": 1, "width": 64}


class Steep(nn.Conv2d):
    def forward(self, images):
        return 40 * super().forward(images - 0.5)


class Peeking(Steep):
    def forward(self, images):
        return super().forward(images if images.mean() > 0.25 else 1 - images)


def voting(base, **options):
    model = fapr.FAPR(base, reader=SMALL, **options).cuda().eval()
    model.consensus.share.fill_(0.5)
    twin = copy.deepcopy(model)
    torch.compiler.reset()
    twin.compile()
    return model, twin


def scans(batch=4, side=32):
    return torch.rand(batch, 1, side, side, device="cuda") * torch.linspace(0.3, 1, batch).view(-1, 1, 1, 1).cuda()


def test_the_default_gives_its_uncompiled_results_through_every_change():
    plain, compiled = voting(fapr.attach(Steep(1, 1, 3, padding=1), size=32))
    batches = [scans(), scans(side=45), scans()]
    middle = soft_dice(plain.base.mask_only(batches[0]).probability).sort().values[1:3].mean()
    changes = [
        lambda model: model.consensus.read_below.fill_(middle),
        lambda model: setattr(model, "route", "all"),
        lambda model: model.consensus.reader.logit.bias.data.add_(3),
        lambda model: setattr(model.consensus.reader.logit, "bias", nn.Parameter(torch.tensor([-4.0]).cuda())),
        lambda model: setattr(model, "accepted", False),
    ]
    for number, change in enumerate(changes):
        change(plain), change(compiled)
        results = [compiled(images) for images in batches]
        assert_near(results, [plain(images) for images in batches], 1e-3)
        assert results[0].routed.sum() == (4 if number else 2)
    assert all(compiled.compiled.replay.graphs.values())


@pytest.mark.parametrize("options", [{}, {"stranger": True}], ids=["fitted", "ready"])
def test_saved_predictions_are_replayed_too(options):
    plain, compiled = voting(fapr.bases.PredictionsBase(32), **options)
    for _ in range(3):
        images, masks = scans(side=40), scans(side=40)
        assert_near(compiled(images, masks), plain(images, masks), 1e-3)
    assert len(compiled.compiled.replay.graphs) == 1


def test_a_base_that_branches_on_values_is_not_replayed():
    plain, compiled = voting(fapr.attach(Peeking(1, 1, 3, padding=1), size=32))
    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="without a CUDA graph"):
        for images in (scans(), scans() / 4):
            assert_near(compiled(images), plain(images), 1e-3)


def through(layer, inputs):
    return layer(inputs)


def test_graphs_are_few_and_shared_by_threads_and_modes():
    layer, run = nn.Linear(8, 8).cuda(), replay.Replay()
    batches = [torch.rand(1 + size, 8, device="cuda") for size in range(replay.MOST_GRAPHS + 3)]
    with torch.inference_mode():
        assert_near([run(through, layer, batch) for batch in batches], list(map(layer, batches)))
    assert len(run.graphs) == replay.MOST_GRAPHS
    with torch.autocast("cuda"):
        assert [run(through, layer, batches[-1]).dtype for _ in range(2)] == [torch.float16] * 2

    def on_own_stream(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            return run(through, layer, batch).cpu()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert_near(list(pool.map(on_own_stream, batches * 5)), list(map(layer, batches)) * 5)
