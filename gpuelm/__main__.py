"""The command line: ``python -m gpuelm demo`` and ``python -m gpuelm check``."""

import argparse
import sys

from gpuelm._demo import run_demo
from gpuelm._diagnosis import run_check
from gpuelm.backend.errors import CudaUnavailableError


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m gpuelm")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="fit and score real data that scikit-learn bundles")
    demo.add_argument("--device", default="cuda", help="default: cuda, or the CPU without a GPU")
    commands.add_parser("check", help="report the devices, and test each against float64 NumPy")
    options = parser.parse_args(arguments)
    try:
        return run_check() if options.command == "check" else run_demo(options.device)
    except (CudaUnavailableError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
