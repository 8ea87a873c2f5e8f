"""The default preset: a second reader, its consensus with the base, and their training."""

import copy
import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import fapr_fast as fapr
from fapr_fast import runs
from fapr_fast.bases import PredictionsBase, build_network, open_base, save_network
from fapr_fast.cli import main
from fapr_fast.cost.flops import count_macs
from fapr_fast.data import load_image, load_truth
from fapr_fast.data.phantoms import write_phantoms
from fapr_fast.export import export
from fapr_fast.ops.backends import warn_once
from fapr_fast.ops.precision import in_low_precision
from fapr_fast.repair.confidence import soft_dice
from fapr_fast.repair.reader.dinov2 import DINOv2
from fapr_fast.repair.reader.vote import ANY_LOOK, Opinions
from fapr_fast.repair.result import Result
from fapr_fast.training import loop
from fapr_fast.training.reader import task
from fapr_fast.training.reader.task import affordable_presence, proven_best, routing_threshold


@pytest.fixture(scope="module")
def trained(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    cases = fapr.read_cases(write_phantoms(folder / "phantoms", 150, 32, seed=2, normal_share=0.25))
    for case in cases:
        if not load_truth(case).any():  # brighter, so that a tiny reader can tell them from every lesion
            Image.fromarray((100 + 155 * load_image(case)[0]).byte().numpy()).save(case.image)
    model = toy.reader_model()
    report = fapr.fit(model, cases, folder / "run", epochs=40, device="cpu", progress=False, **toy.FROM_SCRATCH)
    held_out = [case for case in cases if case.split == "test"]
    images, truth = (torch.stack([load(case) for case in held_out]) for load in (load_image, load_truth))
    return model.requires_grad_(False), report, folder / "run", images, truth


@pytest.fixture
def stages(toy):
    """The stages on one row of pixels, from the two opinions' logits."""
    consensus = toy.reader_model().consensus
    consensus.share.fill_(0.5)

    def run(first, second, presence=9.0, least_presence=0.0):
        consensus.least_presence.fill_(least_presence)
        first, second = (torch.tensor(row, dtype=torch.float32).view(1, 1, 1, -1) for row in (first, second))
        refined = consensus.stages(Opinions(first.sigmoid(), first, second, torch.tensor([presence])))
        return Result(*[None] * 5, refined.missed, None, None, refined.states, refined.gates)

    return run


def masks(refined):
    return [(state >= 0.5).flatten().int().tolist() for state in refined.states]


def test_the_surer_opinion_wins_each_pixel(stages):
    refined = stages([9, -1, 2, -8], [9, 5, -6, -8])
    assert masks(refined) == [[1, 0, 1, 0], [1, 0, 1, 0], [1, 1, 1, 0], [1, 1, 0, 0]] and not refined.missed
    torch.testing.assert_close(refined.states[3].flatten(), torch.tensor([9.0, 2, -2, -8]).sigmoid())


def test_a_faint_vote_is_cut_at_half_its_height_and_counts_as_a_miss(stages):
    refined = stages([-8, 1, -9, -9], [6, -9, -7, -11])  # votes -1, -4, -8, -10: the cut is (-1 - 5.75) / 2
    assert masks(refined) == [[0, 1, 0, 0], [1, 1, 0, 0], [1, 1, 0, 0], [1, 0, 0, 0]] and refined.missed
    assert refined.states[3].flatten()[0].logit() == pytest.approx(-1 + 3.375, abs=1e-4)


def test_the_cut_never_fills_a_mask_that_the_base_and_the_vote_left_empty(stages):
    assert masks(stages([-8, -9, -9], [6, -9, -7]))[3] == [0, 0, 0]


@pytest.mark.parametrize(("presence", "kept"), [(-3.0, 0), (-1.0, 1)])
def test_a_scan_that_looks_normal_is_cleared_in_the_last_stage(stages, presence, kept):
    *_, completed, suppressed = masks(stages([4, -2], [4, -2], presence, least_presence=0.5))
    assert completed == [1, 0] and suppressed == [kept, 0]


@pytest.mark.parametrize(("drawn_logit", "cleared"), [(-0.5, True), (0.5, False)])
def test_the_clearing_spares_a_scan_on_which_the_reader_draws(trained, drawn_logit, cleared):
    model, _, _, images, truth = trained
    model, scans = copy.deepcopy(model), images[truth.flatten(1).any(1)]
    reader, model.route = model.consensus.reader, "all"
    for layer, bias in (reader.logit, drawn_logit), (reader.presence, -20.0):
        layer.weight.zero_()
        layer.bias.fill_(bias)
    model.consensus.least_presence.fill_(0.7)
    model.consensus.look_radius.fill_(ANY_LOOK)
    drew = model.unrepaired(scans).mask.flatten(1).any(1)
    assert drew.any() and torch.equal(model.train().eval()(scans).cleared, drew & cleared)


def test_the_clearing_spares_scans_from_another_scanner(trained):
    model, _, _, images, truth = trained
    model, normal = copy.deepcopy(model), images[~truth.flatten(1).any(1)]
    for layer in model.consensus.reader.logit, model.consensus.reader.presence:
        layer.weight.zero_()
        layer.bias.fill_(-20.0)

    def cleared(scans):
        opinions = model.consensus.opinions(scans, model.base_output(scans))
        sure = opinions._replace(first=torch.full_like(opinions.first, 30.0), presence=opinions.presence - 30)
        return model.consensus.stages(sure).states[-1].amax((1, 2, 3)) == 0

    model.train().eval()
    assert cleared(normal).float().mean() > 0.8 and not cleared(normal / 3).any()
    model.consensus.look_radius.fill_(ANY_LOOK)
    assert cleared(normal / 3).all()


def test_a_run_stored_without_a_look_clears_any_scan_as_before(toy, trained):
    state = {name: value for name, value in trained[0].state_dict().items() if "look" not in name}
    (model := toy.reader_model()).load_state_dict(state)
    assert model.consensus.look_radius == ANY_LOOK > trained[0].consensus.look_radius


def test_each_state_is_a_gated_update_towards_the_last(trained):
    model, _, _, images, _ = trained
    result = model(images)
    for before, after, gate in zip(result.states, result.states[1:], result.gates, strict=False):
        torch.testing.assert_close(after, (1 - gate) * before + gate * result.states[3])


def test_it_improves_lesions_and_clears_normal_scans(trained):
    model, report, _, images, truth = trained
    lesion = truth.flatten(1).any(1)
    before, after = (fapr.metrics.dice(call(images).mask, truth) for call in (model.unrepaired, model))
    assert after[lesion].mean() > before[lesion].mean() + 0.05 and after[~lesion].mean() > before[~lesion].mean()
    assert report.accepted and f"of {report.normal_scans} normal scans" in report.verdict


def test_the_run_opens_without_its_first_weights_and_takes_any_batch(toy, trained):
    model, _, run, images, _ = trained
    opened = fapr.load(run, toy.base())
    torch.testing.assert_close(opened(images).states, model(images).states, atol=1e-4, rtol=0)
    with fapr.reference():
        plain = model(images[:2].repeat(1, 3, 1, 1)).probability
    exact = fapr.load(run, toy.base(), precision="fp32")
    torch.testing.assert_close(plain, exact(images).probability[:2], atol=1e-4, rtol=0)
    for shape in (0, 1, 20, 30), (1, 3, 47, 56), (2, 1, 1, 1):
        assert model(torch.rand(shape)).mask.shape == (shape[0], 1, *shape[2:])
    assert copy.deepcopy(model).bfloat16()(images).probability.dtype == torch.bfloat16


def test_its_products_are_counted(trained):
    model, _, _, images, _ = trained
    macs = count_macs(model.consensus.reader, images[:1])
    assert macs.nominal == macs.cross_check and not macs.opaque
    # Winograd takes a quarter of the products of the decoder's three 3x3 convolutions, and more on small maps.
    assert macs.nominal / 2 < macs.executed < macs.nominal


def test_a_reader_that_learned_nothing_leaves_a_good_base_alone(toy, cases, quick_fit, tmp_path):
    perfect = [replace(case, prediction=case.masks[0]) for case in cases]
    model = fapr.FAPR(PredictionsBase(32, (8, 8, 8)), reader=toy.TINY_READER)
    assert not quick_fit(model, perfect, tmp_path / "run", **toy.FROM_SCRATCH).accepted
    image, truth = load_image(cases[0])[None], load_truth(cases[0])[None]
    assert torch.equal(fapr.load(tmp_path / "run")(image, truth.float()).mask, truth)


def test_without_normal_scans_nothing_is_ever_cleared(toy, cases, quick_fit):
    model = toy.reader_model()
    quick_fit(model, [case for case in cases if load_truth(case).any()], **toy.FROM_SCRATCH)
    assert model.consensus.least_presence == 0


def test_routing_does_not_take_a_spared_scan_for_a_cleared_one(toy, quick_fit, tmp_path, monkeypatch):
    cases, changes = fapr.read_cases(write_phantoms(tmp_path / "phantoms", 20, 32, seed=2, normal_share=0.4)), []
    monkeypatch.setattr(task, "LOOK_MARGIN", 0.0)  # spares every scan
    monkeypatch.setattr(task, "affordable_presence", lambda *_: 1.0)
    monkeypatch.setattr(task, "routing_threshold", lambda _, change: changes.append(change) or 1.0)
    for least_presence in 0.0, 1.0:
        quick_fit(toy.reader_model(), cases, least_presence=least_presence, **toy.FROM_SCRATCH)
    assert changes[0].min() < 1 and torch.equal(*changes)


def test_it_resumes_to_the_same_weights(toy, cases, quick_fit, same_weights, tmp_path, monkeypatch):
    whole, resumed, settings = toy.reader_model(), toy.reader_model(), {"epochs": 3, **toy.FROM_SCRATCH}
    quick_fit(whole, cases, **settings)
    train_epoch = loop.Loop.train_epoch
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(loop.Loop, "train_epoch", lambda *given: 1 / (given[2] - 3) and train_epoch(*given))
        quick_fit(toy.reader_model(), cases, tmp_path / "run", **settings)
    quick_fit(resumed, cases, tmp_path / "run", resume=True, **settings)
    assert same_weights(resumed, whole)


@pytest.mark.parametrize("arch", ["ukan", "attention-unet"])
def test_with_few_cases_a_copy_of_the_base_learns_and_the_base_does_not(toy, cases, quick_fit, tmp_path, arch):
    save_network(build_network(arch, (16, 16, 16)), tmp_path, size=32)
    model, images = fapr.FAPR(open_base(tmp_path), reader=toy.TINY_READER), torch.rand(2, 1, 32, 32)
    quick_fit(model, cases, tmp_path / "run", epochs=2, learning_rate=1e-3, **toy.FROM_SCRATCH)
    tuned = model.consensus.tuned_copy
    assert model.base.fingerprint() == open_base(tmp_path).fingerprint() != tuned.fingerprint()
    assert all(map(torch.equal, tuned.buffers(), model.base.buffers()))
    with fapr.reference():
        plain = tuned(images).logits
    torch.testing.assert_close(tuned(images).logits, plain, atol=1e-4, rtol=0)
    torch.testing.assert_close(fapr.load(tmp_path / "run")(images).states, model(images).states, atol=1e-4, rtol=0)


def test_a_base_that_passes_no_gradient_gets_no_copy(toy, cases, quick_fit, monkeypatch):
    model = toy.reader_model()
    monkeypatch.setattr(toy.Darkness, "forward", torch.no_grad()(toy.Darkness.forward))
    with pytest.warns(UserWarning, match="the reader learns alone"):
        quick_fit(model, cases, **toy.FROM_SCRATCH)
    assert model.consensus.tuned_copy is None


def test_an_interrupted_fit_leaves_the_bases_masks_and_no_copy(toy, cases, quick_fit, monkeypatch):
    def interrupt(loop):
        raise KeyboardInterrupt

    model, images = toy.reader_model(), load_image(cases[0])[None]
    monkeypatch.setattr(loop.Loop, "validate", interrupt)
    with pytest.raises(KeyboardInterrupt):
        quick_fit(model, cases, **toy.FROM_SCRATCH)
    assert torch.equal(model(images).probability, model.unrepaired(images).probability)
    assert model.consensus.tuned_copy is None


def test_a_full_disk_does_not_cost_the_judged_model_its_copy(toy, cases, quick_fit, tmp_path, monkeypatch):
    def write(*given, **details):
        raise OSError("No space left on device")

    model = toy.reader_model()
    monkeypatch.setattr(runs, "write", write)
    with pytest.raises(OSError, match="No space"):
        quick_fit(model, cases, tmp_path / "run", **toy.FROM_SCRATCH)
    assert model.consensus.tuned_copy is not None
    model.accepted = True
    with pytest.raises(ValueError, match="cannot resume"):
        quick_fit(model, cases, tmp_path / "run", resume=True, seed=1, **toy.FROM_SCRATCH)
    assert model.accepted and model.consensus.tuned_copy is not None


def test_saved_predictions_need_no_pyramid(toy):
    model = fapr.FAPR(PredictionsBase(32, (8, 8, 8)), reader=toy.TINY_READER)
    images, prediction = torch.rand(2, 1, 1, 32, 32)
    assert count_macs(model, images, prediction).executed == count_macs(model.consensus.reader, images).executed


def test_a_new_model_takes_a_fitted_ones_state(toy, trained):
    model, _, _, images, _ = trained
    new = toy.reader_model().eval()
    new.load_state_dict(model.state_dict())
    torch.testing.assert_close(new(images).probability, model(images).probability, atol=1e-4, rtol=0)


def test_what_only_specialists_can_do_is_not_ignored(toy, cases, quick_fit):
    with pytest.raises(ValueError, match="corruption needs the preset compact"):
        quick_fit(toy.reader_model(), cases, corruption=0)
    warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="no vote"):
        toy.reader_model()(torch.rand(1, 1, 32, 32)).probability.sum().backward()


def test_with_enough_cases_there_is_no_copy(toy, cases, quick_fit):
    model = toy.reader_model()
    quick_fit(model, cases, tune_copy_below=12, **toy.FROM_SCRATCH)
    assert model.consensus.tuned_copy is None


def test_another_share_must_prove_itself():
    equal = torch.full((40, 1), 0.5)
    noisy, steady = equal + 0.01 + torch.tensor([0.3, -0.3]).repeat(20)[:, None], equal + 0.005
    assert proven_best(torch.cat([equal, noisy], 1)) == 0
    assert proven_best(torch.cat([equal, noisy, steady], 1)) == 2


@pytest.mark.parametrize(
    ("lesions", "erased_by_vote", "cleared"), [(49, 0, 0), (50, 0, 1), (149, 0, 2), (100, 1, 1), (100, 3, 0), (0, 0, 0)]
)
def test_clearing_normal_scans_may_erase_one_lesion_in_fifty(lesions, erased_by_vote, cleared):
    presence, drawn = 0.8 ** torch.arange(lesions), torch.arange(lesions) >= erased_by_vote
    threshold = affordable_presence(presence, drawn, torch.ones_like(drawn))
    assert (presence[drawn] < threshold).sum() == cleared and (threshold > 0) == (lesions > 0 and erased_by_vote < 3)


def test_cleared_scans_are_shown(trained):
    model, report, _, images, truth = trained
    result, before = model(images), model.unrepaired(images).mask.flatten(1).any(1)
    assert torch.equal(result.cleared, before & ~result.mask.flatten(1).any(1))
    assert (result.cleared & ~truth.flatten(1).any(1)).any() and report.cleared_lesions == 0


def test_the_threshold_reads_nearly_all_of_the_change():
    sureness, change = torch.arange(100) / 100, (torch.arange(100) < 40).float()
    order = torch.randperm(100)
    assert routing_threshold(sureness[order], change[order]) == pytest.approx(0.385)  # 39 of the 40
    for unproven in (sureness[:19], change[:19]), (sureness, 0 * change), (0 * sureness, change):
        assert routing_threshold(*unproven) > 1


@pytest.fixture
def half_routed(trained):
    model, images = copy.deepcopy(trained[0]), trained[3][:8]
    model.consensus.read_below.fill_(soft_dice(model.unrepaired(images).probability).quantile(0.5))
    return model, images


def test_only_the_unsure_scans_are_read_whatever_their_batch(half_routed):
    model, images = half_routed
    read = []
    model.precision = "fp32"  # as `unrepaired` is
    for network in model.consensus.reader, model.consensus.tuned_copy.network:
        network.register_forward_pre_hook(lambda _, inputs: read.append(len(inputs[0])))
    result, plain = model(images), model.unrepaired(images)
    assert read == [4, 4] and result.routed.sum() == 4 and not plain.routed.any()
    for row in range(len(images)):
        alone = model(images[row : row + 1])
        for field in "probability", "confidence", "routed", "cleared", "missed":
            torch.testing.assert_close(getattr(alone, field)[0], getattr(result, field)[row], atol=1e-4, rtol=0)
    model.route = "all"
    full = model(images)
    expected = full.probability.where(result.routed.view(-1, 1, 1, 1), plain.probability)
    torch.testing.assert_close(result.probability, expected, atol=1e-4, rtol=0)
    assert full.routed.all() and len(result.states) == 4 and len(result.steps) == 1 + len(model.step_names())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_and_vmap_route_as_the_model_does(half_routed):
    model, images = half_routed
    model.precision = "fp32"

    def repaired(images):
        return model(images).probability

    # An example at the working size, of which no scan is read, shows the tracer the fewest steps.
    traced = torch.jit.trace(repaired, images[~model(images).routed], check_trace=False)
    for scans in images, torch.nn.functional.interpolate(images, (45, 38), mode="bilinear"):
        for result in traced(scans), torch.func.vmap(repaired)(scans[:, None])[:, 0]:
            torch.testing.assert_close(result, repaired(scans), atol=1e-4, rtol=0)


@torch.no_grad()
def test_torch_export_saves_a_model_that_routes(half_routed, tmp_path):
    model, images = half_routed
    model.precision = "fp32"
    torch.export.save(torch.export.export(model, (images.flip(0),)), tmp_path / "model.pt2")
    result = torch.export.load(tmp_path / "model.pt2").module()(images)
    torch.testing.assert_close(result.probability, model(images).probability, atol=1e-4, rtol=0)


def test_binary_masks_are_always_read(toy, half_routed, monkeypatch):
    model, images = half_routed
    saved = fapr.FAPR(PredictionsBase(32, (8, 8, 8)), reader=toy.TINY_READER).eval()
    saved.force_route(False)
    assert saved(images, model.unrepaired(images).mask.float()).routed.all()
    monkeypatch.setattr(type(model.base.network), "forward", lambda _, x: 1000 * (0.3 - x).sign())
    assert model(images).routed.all()


def test_the_file_routes_as_the_model_does(half_routed, tmp_path, capfd):
    import onnx
    import onnxruntime

    model, images = half_routed
    assert export(model, tmp_path / "model.onnx", confidence=True) < 1e-4
    session, routed = onnxruntime.InferenceSession(tmp_path / "model.onnx"), model(images).routed
    assert "[W:" not in capfd.readouterr().err
    for batch in images, images[routed][:1], images[~routed]:
        probability, _, missed, _, confidence = map(torch.from_numpy, session.run(None, {"images": batch.numpy()}))
        result = model(batch)
        expected = result.probability, result.missed, result.confidence
        torch.testing.assert_close((probability, missed, confidence), expected, atol=1e-3, rtol=0)
    graph = onnx.load(tmp_path / "model.onnx").graph
    (branch,) = (node for node in graph.node if node.op_type == "If")
    nodes = [*graph.node, *(node for attribute in branch.attribute for node in attribute.g.node)]
    assert "Softmax" in {node.op_type for node in nodes} - {node.op_type for node in graph.node}
    # OpenVINO ignores it.
    assert not any(attribute.i for node in nodes for attribute in node.attribute if attribute.name == "antialias")


def test_a_loaded_run_needs_no_no_grad(toy, trained):
    _, _, run, images, _ = trained
    assert not fapr.load(run, toy.base())(images).probability.requires_grad


@pytest.fixture
def coarse_kernels(toy, monkeypatch):
    """Low precision that moves the base's logits by `error[0]`."""
    forward, error = toy.Darkness.forward, [0.0]
    monkeypatch.setattr(toy.Darkness, "forward", lambda *given: forward(*given) + error[0] * in_low_precision())
    return error


@pytest.mark.parametrize(("error", "faithful"), [(1e-4, True), (3.0, False)])
def test_low_precision_is_used_only_where_fit_found_it_faithful(
    toy, cases, quick_fit, coarse_kernels, tmp_path, error, faithful
):
    coarse_kernels[0], images = error, load_image(cases[0])[None]
    report = quick_fit(toy.reader_model(), cases, tmp_path / "run", **toy.FROM_SCRATCH)
    assert report.faithful == faithful == runs.read_record(tmp_path / "run")["report"]["faithful"]
    assert ("stays in FP32" in replace(report, accepted=True).shortcuts) != faithful
    fast, exact = (fapr.load(tmp_path / "run", toy.base(), precision=precision) for precision in ("auto", "fp32"))
    fast.accepted = exact.accepted = True
    plain = toy.base()(images).probability
    assert torch.equal(fast(images).steps[0], plain) != faithful
    assert torch.equal(exact(images).steps[0], plain) and torch.equal(fast.unrepaired(images).probability, plain)
    fast.accepted = False
    assert torch.equal(fast(images).probability, plain)


@pytest.fixture
def timm_weights(tmp_path):
    from timm.models import VisionTransformer

    network = VisionTransformer(
        70, 14, num_classes=0, embed_dim=128, depth=3, num_heads=2, init_values=0.5, reg_tokens=4, no_embed_class=True
    )
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    return network


@pytest.mark.parametrize("gradients", [False, True])
def test_the_encoder_matches_timm(timm_weights, tmp_path, gradients):
    encoder, images = DINOv2(56, 2, 128), torch.rand(2, 3, 56, 56)
    encoder.load_pretrained(str(tmp_path))
    timm_weights.set_input_size((56, 56))
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    ((patches, leading),) = timm_weights.forward_intermediates(
        (images - mean) / deviation, [1], return_prefix_tokens=True, output_fmt="NLC", intermediates_only=True
    )
    with torch.set_grad_enabled(gradients):
        torch.testing.assert_close(encoder(images)[-1], torch.cat([leading, patches], 1), atol=1e-3, rtol=1e-4)


def test_the_command_starts_from_a_copy_of_the_weights_or_names_what_is_wrong(
    toy, table, timm_weights, tmp_path, capsys, monkeypatch
):
    def fit(pretrained, width=128):
        reader = json.dumps(toy.TINY_READER | {"width": width})
        flags = ["--option", f"reader={reader}", "--set", f"pretrained={pretrained}", "--set", "epoch_scans=0"]
        return main(["fit", str(table), "--base", toy.spec, "--epochs", "1", "--out", str(tmp_path / "run"), *flags])

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert fit("nobody/nothing") == fit(tmp_path, width=64) == 1
    offline, misfit = capsys.readouterr().err.splitlines()
    assert "--preset compact" in offline and "at the reader's size" in misfit and not (tmp_path / "run").exists()
    assert fit(tmp_path) == 0
    assert torch.equal(fapr.load(tmp_path / "run", toy.spec).consensus.reader.encoder.reg_token, timm_weights.reg_token)
    assert runs.read_record(tmp_path / "run")["recipe"]["precision"] in ("fp32", "bf16")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"preset": "reader", "ablation": "reversed"}, "belong to the presets compact and paper"),
        ({"preset": "paper", "reader": {}}, "has no reader"),
        ({"reader": {"side": 100}}, "side must be a multiple of 28"),
    ],
)
def test_options_of_the_wrong_preset_or_size_are_refused(toy, options, cause):
    with pytest.raises(ValueError, match=cause):
        fapr.FAPR(toy.base(), **options)


def test_the_default_is_the_reader_unless_specialists_are_sized(toy):
    assert fapr.FAPR(toy.base()).preset == "reader" and toy.model().preset == "compact"
    assert not toy.reader_model().recipe()["keep_best"]
