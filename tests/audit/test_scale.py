import tracemalloc

import numpy as np
import pandas as pd
from PIL import Image

import fapr_fast as fapr
from fapr_fast import audit
from fapr_fast.audit.job import write_report
from fapr_fast.audit.scores import Scores
from fapr_fast.audit.sources import describe_data
from fapr_fast.audit.summary import Questions, summarise
from fapr_fast.audit.systems import Systems
from fapr_fast.data import Case, with_predictions


def test_masks_are_not_kept_once_scored(tmp_path):
    Image.new("L", (256, 256)).save(path := tmp_path / "mask.png")

    def peak_bytes(count):
        cases = [Case(str(number), path, (path,), prediction=path) for number in range(count)]
        tracemalloc.start()
        try:
            audit.score_cases({"before": cases})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(20) + 180 * 256**2 / 2 > peak_bytes(200)


def test_the_page_of_ten_thousand_cases_stays_small(write_study, tmp_path):
    source, *folders = write_study(tmp_path, [{"before": (4, 5 + n), "after": (n, 14)} for n in range(10)])
    paired = (with_predictions(fapr.read_cases(source), folder) for folder in folders)
    systems = dict(zip(("before", "after"), paired, strict=True))
    few, numbers = audit.score_cases(systems), np.arange(10_000)

    def repeated(table):
        return table.iloc[numbers % 10].reset_index(drop=True)

    scores = Scores(
        repeated(few.cases).assign(group=(numbers // 20).astype(str)),
        pd.DataFrame({"note": [f"{number} " + "long " * 100 for number in numbers]}),
        {name: repeated(table) for name, table in few.systems.items()},
    )
    questions = Questions(by=["note"])
    summary = summarise(scores, questions)
    assert sum(row["cases"] for row in summary["lesions"]["subgroups"]["note"]) == 10_000
    saved, labels = {name: cases * 1000 for name, cases in systems.items()}, {name: name for name in systems}
    summary["sources"] = {"version": "", "data": describe_data(None), "split": None, "masks": labels, "run": None}
    write_report(tmp_path, summary, scores, Systems(saved["before"], labels, saved, {}, None), questions)
    assert (tmp_path / "report.html").stat().st_size < 2e6
