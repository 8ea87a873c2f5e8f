import importlib

import pytest
import torch

from fapr_fast.ops.frozen import native

BUILDS = ["baseline", "avx2", "avx512", "avx512_vnni"]


@pytest.fixture(scope="module", autouse=True, params=BUILDS[: BUILDS.index(native.BUILD) + 1])
def build(request):
    """Every test here runs on each build that this processor can run."""
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(native, "kernels", importlib.import_module(f"fapr_fast._frozen_{request.param}"))
        yield request.param
    torch.set_num_threads(threads)
