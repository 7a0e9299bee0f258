"""The sizes of kernel models: their centres, their pilots and their memory."""

import math

import numpy as np

from gpuelm.planner.budget import Budget
from gpuelm.planner.memory import FLOAT64
from gpuelm.planner.rows import PILOT_NODES, pilot_size, sample_rows

_PILOT_CENTERS = 320
_MOST_COMMITTEE_NODES, _MOST_RAMPS = 3000, 2000
_MOST_TEACHING_ROWS, _MOST_TEACHING_BYTES = 16_000, 400 * 10**6


def norm_bytes(n_centers: int) -> int:
    """The centres' kernel matrix, and its factor."""
    return 2 * FLOAT64 * n_centers**2


def affordable_centers(budget: Budget) -> int:
    """With their norm and a solver's five squares, they take half of the budget."""
    return max(4, math.isqrt(budget.limit // (2 * 7 * FLOAT64)))


def kernel_pilot_size(n_inputs: int, n_outputs: int, budget: Budget) -> tuple[int, int]:
    """A pilot's rows and centres."""
    n_rows, n_nodes = pilot_size(n_inputs, n_outputs, budget)
    return n_rows, min(n_nodes * _PILOT_CENTERS // PILOT_NODES, affordable_centers(budget))


def committee_nodes(n_rows: int) -> int:
    """AutoELM's kernel nodes."""
    return int(np.clip(n_rows // 7, 1200, _MOST_COMMITTEE_NODES))


def committee_rows(row_bytes: int, budget: Budget) -> int:
    """Rows that teach AutoELM its metrics, and offer centres."""
    fitting = min(budget.limit // 4, _MOST_TEACHING_BYTES) // (8 * row_bytes + 24 * _PILOT_CENTERS)
    return max(min(_MOST_TEACHING_ROWS, fitting), min(sample_rows(row_bytes, budget), 3000))


def ramps_per_input(n_rows: int, n_inputs: int, budget: Budget) -> int:
    """A pilot holds six float32 copies of its rows' ramps."""
    return min(_MOST_RAMPS, budget.limit // (4 * 6 * 4 * n_rows)) // n_inputs
