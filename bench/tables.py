"""Markdown tables of measurements and of targets."""

import math
import operator

_RELATIONS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}


def show(value, spec=".3g", unit=""):
    return "–" if value is None or math.isnan(value) else f"{value:{spec}}{unit}"


def megabytes(size):
    return show(size and size / 1e6, ",.0f")


def table(header, lines):
    rows = [header, ["---"] * len(header), *lines]
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)


def target(claim, value, relation, bound, spec=".2f", unit="×"):
    """One line of `targets`."""
    verdict = "met" if _RELATIONS[relation](value, bound) else "NOT MET"
    verdict = "not measured" if math.isnan(value) else verdict
    return claim, show(value, spec, unit), f"{relation} {show(bound, spec, unit)}", verdict


def margin(claim, value, relation, bound):
    """A target on a score, or on a difference of scores."""
    return target(claim, value, relation, bound, ".4f", "")


def share(claim, value, relation, bound):
    return target(claim, value, relation, bound, ".1%", "")


def targets(lines):
    return table(["claim", "measured", "target", "verdict"], lines)


def speeds(rows, ours="gpuelm", memory=True):
    """Every model's speed, score and memory on each job, and its time over that of `ours`."""
    lines = []
    for job in rows.distinct("job"):
        base = rows.least("seconds", job=job, model=ours)
        for i, row in enumerate(rows.where(job=job)):
            seconds = row.get("seconds", math.nan)
            lines.append(
                [
                    "" if i else job,
                    row["model"],
                    show(seconds),
                    show(row.get("rows", math.nan) / seconds, ",.0f"),
                    show(row.get("score"), ".4f"),
                    *[megabytes(row.get("peak"))] * memory,
                    show(seconds / base, ".2f", "×"),
                    row.get("note", ""),
                ]
            )
    header = ["job", "model", "seconds", "rows/s", "test score", *["peak MB"] * memory]
    return table([*header, f"time ÷ {ours}", "note"], lines)
