"""Writes the case tables of the accuracy study: python benchmarks/accuracy/tables.py BUSI256 OUT"""

import sys
from pathlib import Path

import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

FOLDS = 5
VALIDATION_CASES = 65


def parts(cases: pd.DataFrame, count: int, seed: int) -> list[pd.Index]:
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
    return [cases.index[rows] for _, rows in splitter.split(cases, cases["class"], cases["group"])]


def folds(lesions: pd.DataFrame) -> list[pd.DataFrame]:
    """Fold 0 is the fixed split. Its test cases are in no fold's validation split, so nothing is tuned on them."""
    rest, tables = lesions[lesions.split != "test"], [lesions]
    for number, test in enumerate(parts(rest, FOLDS - 1, 0), 1):
        table, pool = lesions.assign(split="train"), rest.drop(test)
        table.loc[test, "split"] = "test"
        table.loc[parts(pool, round(len(pool) / VALIDATION_CASES), number)[0], "split"] = "val"
        tables.append(table)
    return tables


def with_whole_paths(path: Path) -> pd.DataFrame:
    table = pd.read_csv(path)
    return table.assign(**{column: [str(path.parent / name) for name in table[column]] for column in ("image", "mask")})


def main(data: Path, out: Path) -> None:
    lesions = with_whole_paths(data / "lesions.csv")
    out.mkdir(parents=True, exist_ok=True)
    for number, table in enumerate(folds(lesions)):
        table.to_csv(out / f"fold{number}.csv", index=False)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
