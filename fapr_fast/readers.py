"""`ready`: a repair for any base, from a reader that is already trained. It needs no labels."""

import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from fapr_fast import runs
from fapr_fast.bases import Base, PredictionsBase
from fapr_fast.repair.reader.hub import DINOV2
from fapr_fast.repair.reader.method import SecondReader
from fapr_fast.repair.reader.packing import unpack

READY_MADE = {"breast": Path(__file__).parent / "repair" / "reader" / "breast.safetensors"}
ADVICE = "try again, or name a copy of its folder as `pretrained` (fapr repair --pretrained FOLDER)"
EQUAL_SHARE = 0.5


def ready(
    base: Base | None = None,
    reader: str | Path = "breast",
    *,
    pretrained: str | Path = DINOV2,
    clear: bool = False,
    precision: str = "auto",
) -> SecondReader:
    """A repair of `base`'s masks, in eval mode. Without a base it repairs the masks that are passed as `prediction`.

    `reader` is the name of a ready-made reader, or the folder of a run of the preset `reader`. A ready-made one is
    built on DINOv2, which comes from `pretrained`: the Hugging Face hub, or a folder with a copy. Only with `clear` may
    the reader empty the mask of a scan that it takes for normal. `precision` is that of `load`.
    """
    runs.check_shortcuts(precision=precision)
    with torch.random.fork_rng([]):  # building layers draws random numbers
        base = PredictionsBase() if base is None else base
        if isinstance(reader, str) and reader in READY_MADE:
            model = from_packed(base, READY_MADE[reader], pretrained)
        elif pretrained != DINOV2:
            raise ValueError(f"a run holds its whole reader, so pretrained does not apply to {reader}")
        else:
            model = _from_run(base, Path(reader))
    if not clear:
        model.consensus.least_presence.zero_()
    elif model.consensus.least_presence == 0:
        raise ValueError(f"the reader of {reader} cannot clear a scan: it has to be fitted with normal scans")
    model.precision = precision
    return model.eval()


def from_packed(base: Base, file: Path, pretrained: str | Path = DINOV2) -> SecondReader:
    model = SecondReader(base, stranger=True)
    model.load_state_dict(unpack(load_file(file), first_state(model, pretrained)), strict=False)
    return model


def first_state(model: SecondReader, pretrained: str | Path = DINOV2) -> dict[str, Tensor]:
    """Load DINOv2 into the model's reader, and return those tensors under the model's names for them."""
    encoder = model.consensus.reader.encoder
    encoder.load_pretrained(pretrained, ADVICE)
    return {name: value.cpu() for name, value in encoder.state_dict(prefix="consensus.reader.encoder.").items()}


def _from_run(base: Base, run: Path) -> SecondReader:
    if not run.exists():
        raise FileNotFoundError(f"{run} is neither a ready-made reader ({', '.join(READY_MADE)}) nor a run's folder")
    record = runs.read_record(run)
    settings = record["settings"]
    if settings.get("preset") != SecondReader.preset:
        raise ValueError(f"{run} has no reader: only the preset {SecondReader.preset} trains one")
    weights = runs.read_weights(run, record)
    if weights["consensus.share"] == 0:
        raise ValueError(f"the reader of {run} was never trained")
    if not weights["_extra_state"]:
        warnings.warn(f"fapr_fast: the reader of {run} did not beat the base that it was fitted with", stacklevel=3)
    # The share of the vote, the routing, the confidence and any tuned copy suited the run's own base.
    kept = ("consensus.reader.", "consensus.unfamiliar.", "consensus.least_presence", "calibration.faithful")
    model = SecondReader(base, settings["reader"], stranger=True)
    model.load_state_dict({name: value for name, value in weights.items() if name.startswith(kept)}, strict=False)
    model.consensus.share.fill_(EQUAL_SHARE)
    return model
