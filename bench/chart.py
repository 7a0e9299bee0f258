"""``python -m bench.chart``: the README's chart, from the saved fit and large results."""

import argparse
from pathlib import Path

from matplotlib.figure import Figure

from bench import results
from bench.fixed import PEERS

JOBS = ("protein, L = 2,000", "letter, L = 2,000", "mnist5k, L = 4,000", "Friedman #1, L = 4,000")
MODELS = ("gpuelm", *sorted(PEERS))
_OURS, _OTHERS = "#0b6fb8", "#aab2ba"


def _panel(axes, rows):
    """One job's bars. A star marks a fit that fell back to the SVD."""
    for position, model in enumerate(MODELS):
        row = next(iter(rows.where(model=model)), {})
        seconds, is_ours = row.get("seconds", 0), model == "gpuelm"
        bars = axes.barh(position, seconds, height=0.7, color=_OURS if is_ours else _OTHERS)
        label = f"{seconds:.{2 if seconds < 1 else 1}f} s" if seconds else "not run"
        label += "*" * ("SVD" in row.get("note", ""))
        axes.bar_label(bars, [label], padding=3, fontweight="bold" if is_ours else None)
    axes.set_title(f"{rows[0]['job']}\n{rows.most('rows'):,} rows", loc="left", fontsize=10)
    axes.set(xticks=[], xlim=(0, 1.4 * rows.most("seconds")))
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(rows):
    """Return the figure: a panel for each job that gpuelm has a time on."""
    jobs = [job for job in JOBS if rows.values("seconds", job=job, model="gpuelm")]
    if not jobs:
        raise SystemExit("There are no results to draw. Run `python -m bench fit large` first.")
    rows = rows.where(job=tuple(jobs))
    figure = Figure(figsize=(2 + 2.2 * len(jobs), 3.4), layout="constrained")
    panels = figure.subplots(1, len(jobs), sharey=True, squeeze=False)[0]
    for axes, job in zip(panels, jobs, strict=True):
        _panel(axes, rows.where(job=job))
    panels[0].set_yticks(
        range(len(MODELS)), [name.replace("-float32", ", float32") for name in MODELS]
    )
    panels[0].invert_yaxis()
    figure.suptitle("Time to fit on a CPU, with every parameter fixed", fontweight="bold")
    footer = "Each panel has its own scale. " + " / ".join(rows.distinct("machine")) + "."
    footer += " * Fell back to SVD." * any("SVD" in note for note in rows.values("note"))
    figure.supxlabel(footer, fontsize=8, color="#555555")
    return figure


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    default = Path(__file__).parents[1] / "docs" / "images" / "speed.png"
    parser.add_argument("output", nargs="?", type=Path, default=default)
    output = parser.parse_args().output
    figure = draw(results.Rows([*results.load("fit").values(), *results.load("large").values()]))
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=150)
    print(output)


if __name__ == "__main__":
    main()
