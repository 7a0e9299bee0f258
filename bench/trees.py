"""Copies of a commit or of the working tree, and processes that import gpuelm from them."""

import multiprocessing
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=True).stdout


def resolve(commit):
    """Return the full hash of a commit, given any name for it."""
    try:
        return _git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
    except subprocess.CalledProcessError:
        raise SystemExit(f"There is no commit {commit!r}.") from None


def _copy_working_tree(folder):
    listing = _git("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listing.decode().split("\0"):
        if (ROOT / name).is_file():  # the listing includes deleted files
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)


@contextmanager
def exported(commit):
    """Yield a temporary copy of a commit, or for None of the working tree.

    The working tree is copied too, so that it can be edited during a run.
    """
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path).resolve() / "tree"
        folder.mkdir()
        if commit is None:
            _copy_working_tree(folder)
        else:
            archive = _git("archive", resolve(commit))
            subprocess.run(["tar", "-x"], cwd=folder, input=archive, check=True)
        if (folder / "setup.py").exists():
            build = [sys.executable, "setup.py", "build_ext", "--inplace"]
            subprocess.run(build, cwd=folder, capture_output=True, check=True)
        (folder / "gpuelm" / "kernels").symlink_to("../kernels")
        yield folder


def _gpuelm_file():
    import gpuelm

    return Path(gpuelm.__file__)


@contextmanager
def worker(commit):
    """Yield ``call(function, *args)``, which runs in a process that has the commit's gpuelm.

    The process has the working tree's ``bench``, so that all commits are measured alike.
    """
    context = multiprocessing.get_context("spawn")
    with exported(commit) as folder, ProcessPoolExecutor(1, context) as pool:
        shutil.rmtree(folder / "bench", ignore_errors=True)

        def call(function, *args, **options):
            return pool.submit(function, *args, **options).result()

        # The first call starts the process, which takes our sys.path before it imports anything.
        sys.path.insert(0, str(folder))
        try:
            imported = call(_gpuelm_file)
        finally:
            sys.path.remove(str(folder))
        if not imported.is_relative_to(folder):
            raise RuntimeError(f"The worker imported {imported}, not the copy in {folder}.")
        yield call
