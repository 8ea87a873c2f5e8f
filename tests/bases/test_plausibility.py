"""`fit` refuses a base that is misread."""

import pytest
import torch
from torch import nn

import fapr_fast as fapr


class Dark(nn.Module):
    """Right for images scaled to -1 to 1, where it draws the pixels below 0.2 of full brightness."""

    def __init__(self, finish=nn.Identity):
        super().__init__()
        self.conv, self.finish = nn.Conv2d(1, 1, 1), finish()
        self.conv.load_state_dict({"weight": torch.full((1, 1, 1, 1), -20.0), "bias": torch.tensor([-12.0])})

    def forward(self, images):
        return self.finish(self.conv(images))


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    from PIL import Image

    folder, generator = tmp_path_factory.mktemp("squares"), torch.Generator().manual_seed(0)
    rows = ["image,mask,split"]
    for number in range(24):
        mask = torch.zeros(32, 32, dtype=torch.bool)
        mask[number : number + 8, 4:14] = True
        image = torch.where(mask, 20, torch.randint(60, 255, (32, 32), generator=generator))
        for name, pixels in ("s", image), ("m", 255 * mask):
            Image.fromarray(pixels.byte().numpy()).save(folder / f"{name}{number}.png")
        rows.append(f"s{number}.png,m{number}.png,{'val' if number % 2 else 'train'}")
    (folder / "cases.csv").write_text("\n".join(rows))
    return fapr.read_cases(folder / "cases.csv")


def fit(cases, model, **options):
    return fapr.fit(fapr.baselines.Threshold(fapr.attach(model, size=32, **options)), cases, progress=False)


@pytest.mark.parametrize("wrong", ["none", "imagenet", lambda images: images - 2])
def test_a_clearly_better_preprocessing_is_named(cases, wrong):
    with pytest.raises(ValueError, match=r"but 100\.0 with symmetric.*--preprocess symmetric"):
        fit(cases, Dark(), preprocess=wrong)


def test_logits_that_happen_to_lie_within_0_and_1_are_fitted(cases):
    model = nn.Conv2d(1, 1, 1)
    model.load_state_dict({"weight": torch.full((1, 1, 1, 1), 0.001), "bias": torch.tensor([0.5])})
    assert fit(cases, model).base_dice == pytest.approx(2 * 80 / (80 + 32 * 32))


@pytest.mark.parametrize("finish", [lambda logits: (logits / 10).tanh() / 2 + 0.5, torch.relu])
def test_scores_that_are_never_negative_cannot_be_fitted_as_logits(cases, finish):
    with pytest.raises(ValueError, match="every pixel would be lesion"):
        fit(cases, Dark(lambda: finish), preprocess="symmetric")


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_a_probability_is_seen_and_cannot_be_fitted_as_logits(cases):
    assert not fit(cases, Dark(nn.Sigmoid), preprocess="symmetric").accepted
    with pytest.raises(ValueError, match='output="probability"'):
        fit(cases, Dark(nn.Sigmoid), preprocess="symmetric", output="logits")
    with pytest.raises(ValueError, match='output="probability"'):
        fit(cases, Dark(lambda: torch.jit.script(nn.Sigmoid())), preprocess="symmetric", output="logits")
    with pytest.raises(ValueError, match='output="probability"'):
        fit(cases, Dark(lambda: nn.Hardtanh(0, 1)), preprocess="symmetric")
