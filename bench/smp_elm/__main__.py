"""The command line."""

import argparse
import sys
import warnings
from pathlib import Path

from sklearn.exceptions import ConvergenceWarning

from bench.data import MissingDataError
from bench.smp_elm import defaults, sinc, speed, tables

IMAGES = Path(__file__).resolve().parents[2] / "docs" / "images"


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.smp_elm", description=__doc__)
    parser.add_argument(
        "what",
        nargs="?",
        default="paper",
        choices=["paper", "tables", "sinc", "defaults", "speed"],
        help="'paper' is 'tables' and 'sinc'; 'speed' needs an idle machine",
    )
    parser.add_argument("--trials", type=positive, default=20, help="diabetes gets 5 times as many")
    parser.add_argument("--repeats", type=positive, default=3, help="for 'speed'; the best counts")
    parser.add_argument("--images", type=Path, default=IMAGES, help="the folder for the figures")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)  # the paper caps the nodes too
    try:
        if arguments.what in ("paper", "tables"):
            tables.report(arguments.trials)
        if arguments.what in ("paper", "sinc"):
            sinc.report(arguments.trials, arguments.images)
        if arguments.what == "defaults":
            defaults.report(arguments.trials)
        if arguments.what == "speed":
            speed.report(arguments.repeats)
    except MissingDataError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
