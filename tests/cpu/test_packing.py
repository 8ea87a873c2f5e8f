"""The cache of packed weights, on the second reader."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fapr_fast import reference
from fapr_fast.ops.frozen import crowding, native
from fapr_fast.ops.precision import low_precision
from fapr_fast.repair.reader.network import Reader, ReaderSize
from tests.ops.oracle import assert_near


def new_reader():
    return Reader(ReaderSize(side=56, depth=2, width=64)).eval()


@torch.no_grad()
def logits(reader, images):
    return reader(images)[0]


def fused_adam_step(reader):
    for weight in reader.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.Adam(reader.parameters(), 0.05, fused=True).step()


def sparse_edit_then_train(reader):
    reader.logit.weight.data[0, -1] += 9
    reader.train().eval()


EDITS = {
    "fused Adam": fused_adam_step,
    "data": lambda reader: reader.encoder.blocks[0].attn.qkv.weight.data.mul_(30),
    "one value in place": lambda reader: reader.logit.weight.detach()[0, -1].add_(9),
    "one value of data, then train": sparse_edit_then_train,
    "new parameter": lambda reader: setattr(reader.logit, "bias", torch.nn.Parameter(torch.ones(1))),
    "new layer": lambda reader: setattr(reader, "middle", new_reader().middle),
    "load": lambda reader: reader.load_state_dict(new_reader().state_dict()),
    "assign": lambda reader: reader.fine.load_state_dict(new_reader().fine.state_dict(), assign=True),
    "hook": lambda reader: reader.logit.register_forward_hook(lambda layer, inputs, output: -output),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_packed_weights_never_go_stale(edit):
    reader, images = new_reader(), torch.rand(2, 1, 60, 50)
    before = logits(reader, images)
    edit(reader)
    with reference():
        expected = logits(reader, images)
    assert (expected - before).abs().max() > 1e-2
    assert_near(logits(reader, images), expected, 1e-4)


def test_copies_and_pickles_leave_the_packs_out():
    reader, images = new_reader(), torch.rand(1, 3, 56, 56)
    empty, expected = len(pickle.dumps(reader)), logits(reader, images)
    assert len(pickle.dumps(reader)) == empty
    assert torch.equal(logits(copy.deepcopy(reader), images), expected)


def test_each_precision_has_its_own_packs_and_autocast_changes_nothing():
    reader, images = new_reader(), torch.rand(3, 1, 56, 56)
    exact = logits(reader, images)
    with low_precision():
        low = logits(reader, images)
        assert torch.equal(logits(reader, images[1:2]), low[1:2])
    assert 0 < (low - exact).abs().max() < 0.1
    with torch.autocast("cpu"):
        assert_near(logits(copy.deepcopy(reader), images), exact, 1e-2)
    assert torch.equal(logits(reader, images), exact)


def test_a_freed_weight_is_an_error():
    reader, images = new_reader(), torch.rand(1, 1, 56, 56)
    logits(reader, images)
    reader.logit.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        logits(reader, images)


def test_threads_with_small_stacks_can_share_a_reader():
    reader, images = new_reader(), torch.rand(8, 1, 1, 56, 56)
    expected = [logits(reader, image) for image in images]
    before = threading.stack_size(128 << 10)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda image: logits(reader, image), images))
    finally:
        threading.stack_size(before)
    torch.testing.assert_close(results, expected)


def test_threads_are_given_up_while_they_stall_and_taken_back(monkeypatch):
    before, now, stalled = torch.get_num_threads(), [1e9], [0.0]
    monkeypatch.setattr(crowding, "_limit", crowding._Limit())
    monkeypatch.setattr(crowding, "monotonic", lambda: now[0])
    monkeypatch.setattr(native.kernels, "stalled_seconds", lambda: stalled[0])
    torch.set_num_threads(4)
    # The seconds before a call, the threads that it gets, and how long it stalls.
    calls = [
        (0, 4, 0.005),
        (0, 4, 0.1),
        (0.5, 2, 0),
        (0.6, 4, 0.1),
        (1.5, 2, 0),
        (0.6, 4, 0),
        (60, 4, 0.1),
        (1.1, 4, 0),
    ]
    try:
        for waited, expected, stalls in calls:
            now[0] += waited
            with crowding.uncrowded():
                assert torch.get_num_threads() == expected
                stalled[0] += stalls
            assert torch.get_num_threads() == 4
    finally:
        torch.set_num_threads(before)
