"""`predict`, from the cases to a finished folder."""

import logging
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from tqdm import tqdm

from fapr_fast import runs
from fapr_fast.data import Case, read_cases
from fapr_fast.data.case import SPLIT_SPELLINGS, listing, printable, require_distinct_names
from fapr_fast.devices import choose_device
from fapr_fast.files import require_new_folder, staged_folder
from fapr_fast.ops.checks import check_count
from fapr_fast.predict.masks import Writer
from fapr_fast.predict.pipeline import pipeline
from fapr_fast.predict.review import PAGE, Review
from fapr_fast.predict.scans import chunks, read, segment
from fapr_fast.predict.stacks import Stacks, stacked_cases
from fapr_fast.predict.steady import Steadier
from fapr_fast.predict.summary import Stage, Summary, open_table, table_row
from fapr_fast.repair.method import Method

if TYPE_CHECKING:
    from fapr_fast.bases import Base

log = logging.getLogger(__name__)


def predict(
    model: Method | str | Path,
    images: Iterable[Case] | str | Path,
    out: str | Path,
    *,
    base: "Base | str | Path | None" = None,
    split: str | None = None,
    stage: Stage | None = None,
    probabilities: bool = False,
    overlays: bool = False,
    review: bool = True,
    one_file: bool = False,
    steady: bool = True,
    precision: str = "auto",
    route: str = "auto",
    device: torch.device | str = "auto",
    batch_size: int | None = None,
    progress: bool = False,
) -> Summary:
    """Write `<case>.png` for each scan, `summary.csv` and `review.html` into the new folder `out`.

    `model` is a model or a run folder. `stage` overrides the verdict of `fit` on whose masks to write.
    A NIfTI or NRRD scan gets its mask in its own format. With `one_file`, any other loop gets one TIFF.
    `steady` lets the frames of a loop that show the same tissue vote on each other's repaired masks.
    A scan that cannot be read is logged and listed in the summary, and the rest are finished.
    """
    if stage not in (None, "base", "repaired"):
        raise ValueError(f"stage is 'base' or 'repaired', not {stage!r}")
    if batch_size is not None:
        check_count("batch_size", batch_size, 1)
    require_new_folder(out)
    cases = read_cases(images) if isinstance(images, str | Path) else list(images)
    require_distinct_names(cases)
    if split is not None:
        cases = in_split(cases, split, None if isinstance(model, Method) else Path(model))
    if not cases:
        raise ValueError("there are no cases")
    if not isinstance(model, Method):
        model = runs.load(model, base, precision=precision, route=route).to(choose_device(device, torch.device("cpu")))
    elif base is not None or (precision, route, device) != ("auto",) * 3:
        raise ValueError("base, precision, route and device are for a run folder: a model already has its own")

    summary = Summary(stage or ("repaired" if model.accepted else "base"))
    if stage is None and not model.accepted:
        log.warning("The repair did not beat its base in validation: writing the base's masks (see --stage repaired).")
    with ExitStack() as stack, torch.no_grad():
        stack.callback(model.train, model.training)
        stack.callback(setattr, model, "accepted", model.accepted)
        model.eval().accepted = True
        folder = stack.enter_context(staged_folder(out))
        table, page = stack.enter_context(open_table(folder)), Review(len(cases)) if review else None
        stacked, stacks = stacked_cases(cases, one_file), stack.enter_context(Stacks(folder))
        repaired, steadier = summary.stage == "repaired", Steadier()
        segmented = partial(segment, model=model, repaired=repaired, batch_size=batch_size)
        findings = pipeline(
            chunks(cases, batch_size),
            partial(read, base=model.base, keeps_image=overlays),
            (lambda scans: steadier(segmented(scans))) if steady and repaired else segmented,
            Writer(model, folder, probabilities, page, stacked),
            overlap=not model.like.is_cpu,
        )
        # Closed first, so that no thread is still writing when a failed folder is removed.
        stack.enter_context(closing(findings))
        bar = tqdm(findings, "predict", len(cases), unit="scan", disable=None if progress else True)
        for case, finding, card, maps in bar:
            if case.name in stacked:
                stacks.add(case, maps)
            summary.add(finding)
            table.writerow(table_row(finding))
            if page and card:
                page.add(card)
        if not summary.written:
            raise ValueError(f"no mask could be made: {summary.failed[cases[0].name]}")
        if page:
            page.write(folder / PAGE, summary)
            summary.page = Path(out) / PAGE
    for lacking, reasons in ("mask", summary.failed), ("Dice", summary.unscored):
        for reason, names in groupby(sorted(reasons), reasons.get):  # the frames of a loop share theirs
            log.warning("No %s for %s", lacking, printable(f"{listing(names, limit=3)}: {reason}"))
    return summary


def in_split(cases: list[Case], split: str, run: Path | None) -> list[Case]:
    wanted = SPLIT_SPELLINGS.get(split.lower())
    if wanted is None:
        raise ValueError(f"split is train, val or test, not {split!r}")
    # Where `fit` drew the splits of these very cases, the ones that it never saw are its test cases.
    drawn = runs.development_cases(run) if run else {}
    unseen = "test" if drawn and drawn.keys() <= {case.name for case in cases} else None

    def split_of(case: Case) -> str | None:
        return case.split or (unseen and drawn.get(case.name, unseen)) or ("train" if case.development else None)

    chosen = [case for case in cases if split_of(case) == wanted]
    if not chosen:
        raise ValueError(f"none of the {len(cases)} cases is in the {wanted} split")
    return chosen
