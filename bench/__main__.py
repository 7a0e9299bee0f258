"""``python -m bench [suite ...] [--quick] [-k expr]``."""

import argparse
import sys
from pathlib import Path

import pytest

from bench.options import OPTIONS

FOLDER = Path(__file__).parent
SUITES = sorted(path.stem.removeprefix("test_") for path in FOLDER.glob("test_*.py"))


def main(arguments):
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Run benchmark suites and print their tables. Other options go to pytest.",
        epilog="The growing estimators have their own: python -m bench.smp_elm",
        allow_abbrev=False,
    )
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}")
    parser.add_argument("-k", default="", help="select cases; -k gpuelm leaves out the peers")
    for flag, settings in OPTIONS.items():
        parser.add_argument(flag, **settings)
    options, rest = parser.parse_known_args(arguments)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; the suites are {', '.join(SUITES)}")

    rest += [str(FOLDER / f"test_{suite}.py") for suite in options.suites or SUITES]
    rest += ["-k", options.k, "-q", "-rfE", "--disable-warnings", "-p", "no:cacheprovider"]
    for flag in OPTIONS:
        if value := getattr(options, flag[2:].replace("-", "_")):
            rest.append(flag if value is True else f"{flag}={value}")
    return pytest.main(rest)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
