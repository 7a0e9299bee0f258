"""Benchmarks of gpuelm beside its peers. ``python -m bench --help`` lists the suites."""
