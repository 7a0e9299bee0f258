"""``python -m bench.versus COMMIT``: gpuelm's benchmark jobs at HEAD and at another commit.

Both commits are exported, and each job runs in a fresh process of one and then of the other, so
that the machine's drift is the same for both. A time is the best of all rounds.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.data import data_folder
from bench.tables import table

ROOT = Path(__file__).parents[1]


def export(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True)
    folder.mkdir()
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    (folder / "gpuelm" / "kernels").symlink_to("../kernels")
    return folder


def pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    environment = {**os.environ, "PYTHONPATH": str(folder), "GPUELM_DATA": str(data_folder())}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=True
    ).stdout


def run(folder, case, hdf5_rows):
    pytest(folder, case, f"--hdf5-rows={hdf5_rows}")
    path, name = case.split("::")
    suite = Path(path).stem.removeprefix("test_")
    return json.loads((folder / "bench" / "results" / f"{suite}.json").read_text())[name]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.versus", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--suites", nargs="+", default=["fit", "predict", "streams"])
    parser.add_argument("-k", default="gpuelm", help="select cases")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--hdf5-rows", type=int, default=1_000_000)
    options, lines = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as path:
        trees = export(options.commit, Path(path, "old")), export("HEAD", Path(path, "new"))
        files = [f"bench/test_{suite}.py" for suite in options.suites]
        listing = pytest(trees[1], *files, "--collect-only", "-k", options.k)
        for case in (line for line in listing.splitlines() if "::" in line):
            rounds = [
                [run(tree, case, options.hdf5_rows) for tree in trees]
                for _ in range(options.rounds)
            ]
            old, new = (
                min(rows, key=lambda row: row["seconds"]) for rows in zip(*rounds, strict=True)
            )
            figures = (
                old["seconds"],
                new["seconds"],
                new["seconds"] / old["seconds"],
                new["score"] - old["score"],
            )
            lines.append([new["job"], new["model"], *(f"{value:.3f}" for value in figures)])
            print(*lines[-1], sep="  ", file=sys.stderr)
    print(table(["job", "model", options.commit, "HEAD", "time ratio", "score gained"], lines))


if __name__ == "__main__":
    main()
