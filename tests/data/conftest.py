import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

import fapr_fast as fapr
from fapr_fast import runs
from fapr_fast.cli import main
from fapr_fast.data.phantoms import phantom


class DarkIsLesion(fapr.bases.Base):
    """Its probability is 1 - grey, so a test can tell from an output what the model was shown."""

    def __init__(self, size=None):
        super().__init__(size, (8, 8, 8))
        self.batches = []

    def forward(self, images, prediction=None):
        self.batches.append(tuple(images.shape))
        probability = 1 - images.mean(1, keepdim=True)
        features = [torch.nn.functional.avg_pool2d(probability, 2**k, ceil_mode=True) for k in (1, 2, 3)]
        return fapr.bases.BaseOutput(probability, probability.logit(1e-6), [f.repeat(1, 8, 1, 1) for f in features])


@pytest.fixture
def dark_model():
    return lambda size=None: fapr.FAPR(DarkIsLesion(size), "compact")


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """The arguments that name an untrained run on a tiny network."""
    folder = tmp_path_factory.mktemp("runs")
    (folder / "network.py").write_text(
        "import fapr_fast as fapr\n"
        "import torch\n"
        "def base():\n"
        "    torch.manual_seed(0)\n"
        "    layers = [torch.nn.Conv2d(c, 8, 3, 2, 1) for c in (1, 8, 8)]\n"
        "    net = torch.nn.Sequential(*layers, torch.nn.Conv2d(8, 1, 1), torch.nn.Upsample(scale_factor=8))\n"
        "    return fapr.attach(net, size=32, taps=['0', '1', '2'])\n"
    )
    spec = f"{folder / 'network.py'}:base"
    runs.save(fapr.FAPR(fapr.bases.open_base(spec), "compact"), folder / "run")
    return [folder / "run", "--base", spec]


@pytest.fixture(scope="session")
def masks_only_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "run"
    runs.save(fapr.FAPR(fapr.bases.open_base("predictions", size=32), "compact"), folder)
    return folder


@pytest.fixture
def cli(capsys, caplog):
    """Runs `fapr`, and gives its exit status and all that it said."""

    def call(*arguments):
        caplog.clear()
        status = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        return status, printed.out + printed.err + "\n".join(caplog.messages)

    return call


@pytest.fixture
def save(tmp_path):
    def write(name, picture, **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (picture if isinstance(picture, Image.Image) else Image.fromarray(picture)).save(path, **options)
        return path

    return write


@pytest.fixture
def scan():
    return lambda seed=0, size=(48, 64): phantom(seed, size)[0][0].mul(255).round().byte().numpy()


@pytest.fixture
def lesion():
    """200 pixels, in no way symmetric."""
    mask = np.zeros((48, 64), bool)
    mask[8:18, 10:30] = True
    return mask


@pytest.fixture
def save_dicom(tmp_path):
    def write(name, values, photometric="MONOCHROME2", bits=8, syntax=None, **tags):
        dataset = pydicom.Dataset()
        dataset.SOPClassUID = pydicom.uid.UltrasoundImageStorage
        dataset.PatientName, dataset.PatientID = "Secret^Name", "SECRET-ID"
        dataset.set_pixel_data(values, photometric, bits)
        dataset.update(tags)
        if syntax == pydicom.uid.RLELossless:
            dataset.compress(syntax)
        elif syntax:
            dataset.file_meta.TransferSyntaxUID = syntax
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        dataset.save_as(path, enforce_file_format=True)
        return path

    return write
