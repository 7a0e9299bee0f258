"""Fixtures that time and record a case, and the hook that prints each suite's ``report``."""

import time
from importlib import import_module
from types import SimpleNamespace

import pytest

from bench import results
from bench.data import MissingDataError
from bench.machine import describe_machine
from bench.options import OPTIONS
from bench.peers import NotRun
from bench.timing import measure

_RUN = time.strftime("%Y-%m-%d %H:%M:%S")
_suites = {}  # those that have recorded a row in this run


def pytest_addoption(parser):
    for flag, settings in OPTIONS.items():
        parser.addoption(flag, **settings)


def pytest_configure(config):
    config.option.benchmark_quiet = True  # the suites print their own tables


def _is_quick(config):
    return config.getoption("quick") or config.getoption("emulated")


@pytest.fixture(scope="session")
def quick(pytestconfig):
    return _is_quick(pytestconfig)


@pytest.fixture
def record(request, quick):
    """``record(**fields)`` adds to this case's row, which is saved when the case ends.

    ``record.row`` is that row, and ``record.saved`` the case's row from an earlier run, or None.
    """
    suite, case, row = request.path.stem.removeprefix("test_"), request.node.name, {}

    def add(**fields):
        row.update(fields)

    add.row, add.saved = row, results.load(suite, quick).get(case)
    yield add
    if row:
        _suites[suite] = request.module.__name__
        results.save(suite, quick, case, {**row, "run": _RUN, "machine": describe_machine()})


@pytest.fixture
def timed(request, record, quick):
    """``timed(function)`` records the best time and the peak memory, and returns the result."""
    if request.config.pluginmanager.hasplugin("benchmark"):
        benchmark = request.getfixturevalue("benchmark")
    else:
        benchmark = SimpleNamespace(pedantic=lambda function: function(), stats=None)

    def run(function, **options):
        if quick:
            options["budget"] = 0
        found = measure(function, first=benchmark.pedantic, **options)
        # pytest-benchmark fixes the number of rounds in advance, so it is told of the later ones.
        for seconds in found.times[1:] if benchmark.stats else ():
            benchmark.stats.update(seconds)
        record(seconds=min(found.times), rounds=len(found.times), peak=found.peak)
        return found.result

    return run


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Turn a missing data set, or a peer that cannot run, into a note and a skip."""
    try:
        return (yield)
    except (MissingDataError, NotRun) as error:
        if "record" in item.funcargs:
            is_data = isinstance(error, MissingDataError)
            item.funcargs["record"](note="skipped: no data file" if is_data else str(error))
        pytest.skip(str(error))


def pytest_terminal_summary(terminalreporter, config):
    write, quick = terminalreporter.write_line, _is_quick(config)
    if _suites:
        write(f"\n{describe_machine()}")
    for suite, module in _suites.items():
        rows = results.Rows(results.load(suite, quick).values())
        write(f"\n## {suite}" + " (quick: tiny sizes, so the figures mean nothing)" * quick)
        for block in import_module(module).report(rows):
            write(f"\n{block}")
        if earlier := results.Rows(row for row in rows if row["run"] != _RUN):
            models = ", ".join(earlier.distinct("model"))
            write(f"\n{len(earlier)} of these results were saved by an earlier run: {models}.")
