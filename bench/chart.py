"""``python -m bench.chart``: the README's chart, from the saved results of the `tables` suite."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench import results

MODELS = {
    "elm": ("ELM", "#56b4e9"),
    "auto": ("AutoELM", "#0b4f98"),
    "catboost": ("CatBoost", "#e69f00"),
}
_REACH = 0.04  # larger differences are drawn at the edge


def draw(rows):
    """Each table's score and time beside boosting's, and each model's medians."""
    names, figure = rows.distinct("job"), Figure(figsize=(8.5, 4), layout="constrained")
    axes = figure.subplots()

    def means(field, model):
        return np.array([rows.mean(field, job=name, model=model) for name in names])

    for model, (label, color) in MODELS.items():
        time = means("seconds", model) / means("seconds", "boosting")
        gain = means("score", model) - means("score", "boosting")
        axes.scatter(time, gain.clip(-_REACH, _REACH), 16, color, alpha=0.55, linewidths=0)
        middle = np.nanmedian(time), np.nanmedian(gain)
        axes.scatter(*middle, 170, color, edgecolors="white", label=label, zorder=3)
    axes.scatter(1, 0, 120, "#555555", marker="D", edgecolors="white", label="HistGradientBoosting")
    axes.axhline(0, color="#bbbbbb", linewidth=0.8, zorder=0)
    axes.set(
        xscale="log",
        xlabel="time to fit, over HistGradientBoosting's",
        ylabel="gain in test R² or accuracy",
    )
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_title(f"{len(names)} raw tables, every model at its defaults", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center", labelspacing=0.9)
    footer = (
        f"A small dot is a table, drawn no further out than ±{_REACH}. A large one is the median."
    )
    figure.supxlabel(footer, fontsize=8, color="#555555")
    return figure


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    default = Path(__file__).parents[1] / "docs" / "images" / "tables.png"
    parser.add_argument("output", nargs="?", type=Path, default=default)
    output, rows = parser.parse_args().output, results.Rows(results.load("tables").values())
    if not rows.values("score", model="boosting"):
        raise SystemExit("There are no results to draw. Run `python -m bench tables` first.")
    draw(rows).savefig(output, dpi=150)
    print(output)


if __name__ == "__main__":
    main()
