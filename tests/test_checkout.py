"""Copies of the source that have no C++ modules."""

import shutil
import subprocess
import sys
from pathlib import Path

import onnx.parser
import torch

import fapr_fast as fapr

ROOT = Path(__file__).parents[1]


def run_in_copy(folder, kernels, script):
    for source, target in ("fapr_fast", "fapr_fast"), ("kernels/fapr_kernels", kernels):
        shutil.copytree(ROOT / source, folder / target, ignore=shutil.ignore_patterns("*.so", "*.pyd"))
    start = f"""
import sys, torch, pytest
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in type(finder).__name__]
sys.path[:] = [{str(folder)!r}, *(path for path in sys.path if not path.endswith("kernels"))]
import fapr_fast as fapr
"""
    subprocess.run([sys.executable, "-c", start + script], cwd=folder, check=True)


def test_a_checkout_that_is_not_built_gives_the_command(tmp_path):
    script = """
for op in fapr.ops.context, fapr.ops.corrupt:
    with pytest.raises(ImportError, match="python setup.py build_ext --inplace"):
        op(torch.rand(1, 1, 4, 4))
"""
    run_in_copy(tmp_path, "kernels/fapr_kernels", script)


def test_an_installation_without_a_compiler_gives_the_same_results_and_one_warning(tmp_path):
    base = fapr.attach(fapr.bases.UKAN(widths=(8, 8, 8)), size=64)
    models, images = [fapr.FAPR(base, preset).eval() for preset in ("reader", "compact")], torch.rand(2, 3, 48, 80)
    with torch.no_grad():
        expected = [fapr.ops.corrupt(images[:, :1]), *(model(images).probability for model in models)]
    graph = "g (float[1, 1, 32, 32] x) => (float[1, 1, 32, 32] y) { y = Sigmoid(x) }"
    onnx.save(onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 18]> ' + graph), tmp_path / "base.onnx")
    torch.save((models, images, expected), tmp_path / "job.pt")
    script = """
models, images, expected = torch.load("job.pt", weights_only=False)
with pytest.warns(RuntimeWarning, match="could not be built") as caught, torch.no_grad():
    results = [fapr.ops.corrupt(images[:, :1]), *(model(images).probability for model in models)]
assert len(caught) == 1
torch.testing.assert_close(results, expected, atol=1e-4, rtol=0)
base, scans = fapr.bases.open_base("base.onnx", preprocess="none"), images[:, :1, :32, :32]
torch.testing.assert_close(base.mask_only(scans).probability, scans.sigmoid())
"""
    run_in_copy(tmp_path, "fapr_kernels", script)
