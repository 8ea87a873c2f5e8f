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


def for_ablations(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Two folds' test cases to train on and three to test, since ablations differ by less than one fold can show."""
    trained = (tables[1].split == "test") | (tables[2].split == "test")
    return tables[0].assign(split=tables[0].split.replace("train", "test").mask(trained, "train"))


def causes(lesions: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """BUSI's training cases, halved at random with no regard for groups. A base learns from the first half."""
    train = lesions[lesions.split == "train"]
    first = train.sample(frac=0.5, random_state=0)
    second = train.drop(first.index)
    twin = second.group.isin(first.group)
    return {
        "half": lesions.drop(second.index),
        "other-half": lesions.drop(first.index).drop(second.index[twin]),
        "random": second.assign(split="test", twin=twin),
    }


def main(data: Path, study: Path) -> None:
    study.mkdir(parents=True, exist_ok=True)
    tables = {name: with_whole_paths(data / path) for name, path in WHOLE.items()}
    breast = folds(with_whole_paths(data / "breast256/lesions.csv"))
    tables |= {f"breast{k}": table for k, table in enumerate(breast)} | {"ablations": for_ablations(breast)}
    tables["breast"] = breast[0].assign(split="test")
    for name, table in (tables | causes(tables["busi"])).items():
        table.to_csv(study / f"{name}.csv", index=False)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
