"""Writes the case tables that the methods are compared on: python -m benchmarks.methods.tables DATA STUDY"""

import sys
from pathlib import Path

import pandas as pd

from benchmarks.accuracy.tables import FOLDS, parts, with_whole_paths

WHOLE = {"busi": "busi256/lesions.csv", "normal": "busi256/cases.csv", "ddti": "ddti256/lesions.csv"}


def folds(lesions: pd.DataFrame) -> list[pd.DataFrame]:
    """Fold 0 is the fixed split. All folds share its validation cases, so that none of those is ever tested."""
    tables, untested = [lesions], lesions.assign(split=lesions.split.replace("test", "train"))
    for test in parts(lesions[lesions.split == "train"], FOLDS - 1, 0):
        tables.append(untested.copy())
        tables[-1].loc[test, "split"] = "test"
    return tables


def causes(lesions: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """BUSI as it might have been split to give the paper's gain: at random, or in halves for base and repair."""
    drawn = lesions.assign(split=lesions.split.sample(frac=1, random_state=0).to_numpy())
    train, val, test = (drawn[drawn.split == split] for split in ("train", "val", "test"))
    first, second = parts(lesions[lesions.split == "train"], 2, 0)
    return {
        # Training refuses a table whose splits share a scan, so the test cases, twins and all, have their own.
        "random": pd.concat([train, val[~val.group.isin(train.group)]]),
        "random-test": test.assign(twin=test.group.isin(train.group)),
        "half": lesions.drop(second),
        "other-half": lesions.drop(first),
    }


def main(data: Path, study: Path) -> None:
    study.mkdir(parents=True, exist_ok=True)
    tables = {name: with_whole_paths(data / path) for name, path in WHOLE.items()}
    tables |= {f"breast{k}": table for k, table in enumerate(folds(with_whole_paths(data / "breast256/lesions.csv")))}
    for name, table in (tables | causes(tables["busi"])).items():
        table.to_csv(study / f"{name}.csv", index=False)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
