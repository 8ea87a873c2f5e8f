import pytest
import torch


@pytest.fixture(scope="session", params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def lesions():
    """Makes bool (N, 1, H, W) ellipses, some cut by the image's edge."""

    def make(count, height, width, seed=0):
        y, x, a, b = torch.rand(4, count, 1, 1, 1, generator=torch.Generator().manual_seed(seed))
        rows, columns = (torch.arange(height)[:, None] + 0.5) / height, (torch.arange(width) + 0.5) / width
        return ((rows - 0.2 - 0.6 * y) / (0.15 + 0.15 * a)) ** 2 + (
            (columns - 0.2 - 0.6 * x) / (0.15 + 0.15 * b)
        ) ** 2 < 1

    return make


@pytest.fixture(scope="session")
def noise():
    """Makes (N, 1, H, W) probabilities, of which about `density` are foreground."""

    def make(count, height, width, density, seed=0):
        uniform = torch.rand(count, 1, height, width, generator=torch.Generator().manual_seed(seed))
        return (uniform + density - 0.5).clamp(0, 1)

    return make


@pytest.fixture
def many_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)
