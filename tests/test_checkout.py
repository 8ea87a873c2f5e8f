import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_checkout_that_is_not_built_gives_the_command(tmp_path):
    for folder in "fapr_fast", "kernels":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    script = f"""
import sys, torch, pytest
sys.meta_path[:] = [finder for finder in sys.meta_path if "ScikitBuild" not in type(finder).__name__]
sys.path[:] = [{str(tmp_path)!r}, *(path for path in sys.path if not path.endswith("kernels"))]
from fapr_fast import ops
for op in ops.context, ops.corrupt:
    with pytest.raises(ImportError, match="python setup.py build_ext --inplace"):
        op(torch.rand(1, 1, 4, 4))
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
