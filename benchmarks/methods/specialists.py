"""The tables of docs/accuracy.md that are about the paper's method alone."""

from benchmarks.methods.contenders import BASE
from benchmarks.methods.pool import Pool, interval
from benchmarks.methods.score import TRUE_ROUTES
from benchmarks.report import table

# The paper's U-KAN on its split of BUSI, and the change with FAPR.
PUBLISHED = {
    "U-KAN in the paper": {"change": "Dice 81.2", "very hard": "17.0", "hard": "42.6", "easy": "89.2"},
    "FAPR in the paper": {"change": "+2.5", "very hard": "+18.7", "hard": "+11.1", "easy": "+0.9"},
}
WHOLE = "compact"
ABLATIONS = ("no-recovery", "no-completion", "no-suppression", "no-replay", "no-corruption", "no-augmentation")


def stages(line: dict) -> dict[str, str]:
    """A step's column takes the last word of its name."""
    gains = {step.split()[-1]: f"{100 * gain:+z.1f}" for step, gain in line["steps"].items()}
    return gains | {"miss route": f"{line['missed'] * len(line['dice']):.0f} of {len(line['dice'])}"}


def beside_the_paper() -> str:
    pool = Pool(["ukan"])
    rows = {
        "our U-KAN": (pool, BASE),
        "flip averaging": (pool, "flip averaging"),
        "our `paper`": (pool, "paper"),
        "the same, with every true miss routed": (Pool(["ukan"], scores=TRUE_ROUTES), "paper"),
    }
    ours = {label: {"change": each.change(name)} | each.strata(name) for label, (each, name) in rows.items()}
    return table([{f"{len(pool.base)} lesions": label} | row for label, row in (ours | PUBLISHED).items()])


def causes() -> str:
    halves, rows = Pool(["half"]), []
    settings = {
        "`paper`, as above": (Pool(["ukan"]), "paper"),
        "`paper` at 128x128": (Pool(["ukan-128"]), "paper"),
        "the base's own half": (halves, "seen"),
        "the same, tested on a random split": (Pool(["random"]), "seen"),
        "the other half": (halves, "unseen"),
    }
    for label, (pool, name) in settings.items():
        line = pool.tables[0][name]
        base = f"{100 * line['base where fitted']:.1f}, {100 * pool.base.mean():.1f}"
        rows.append({"fit": label, "base where fitted, and tested": base, "change": pool.change(name)} | stages(line))
    return table(rows)


def twins() -> str:
    pool = Pool(["random"], having="twin")
    return (
        f"On the {len(pool.base)} test scans of the random split that have a near-duplicate in training, the base "
        f"reaches {pool.change(BASE)}, and the repair adds {pool.change('seen')}."
    )


def ablations() -> str:
    pool, rows = Pool(["ablations"]), []
    for name in (WHOLE, *ABLATIONS):
        against = {} if name == WHOLE else {"against the whole": interval(pool.lead(name, WHOLE))}
        label = {f"{len(pool.base)} lesions": name.replace("no-", "without "), "change": pool.change(name)}
        rows.append(label | against | pool.strata(name, "very hard", "easy"))
    return table(rows)
