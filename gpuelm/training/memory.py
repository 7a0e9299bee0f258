"""The first step of a fit: refuse what cannot fit in memory, and share out the rest."""

from dataclasses import replace

from scipy.sparse import issparse

from gpuelm.backend import CPU
from gpuelm.data import Rows
from gpuelm.planner.kernels import norm_bytes
from gpuelm.planner.memory import TABLE_CACHE_BYTES, beside_layer
from gpuelm.planner.rows import is_worth_uploading
from gpuelm.training.job import Job
from gpuelm.training.readout.ladder import first_dtype, require_memory


def reserve_layer(job: Job) -> Job:
    budget = beside_layer(job.budget, job.node_weights, job.settings.layer.n_hidden)
    if job.schema.types and job.settings.resources.memory_limit is None and job.backend is CPU:
        budget = budget.keeping(TABLE_CACHE_BYTES)
    return replace(job, budget=budget)


def reserve_kernel(job: Job, n_centers: int) -> Job:
    """Set ``n_hidden`` to `n_centers`, and take their kernel matrix out of the budget."""
    size, purpose = norm_bytes(n_centers), f"A kernel matrix of {n_centers:,} centres"
    job.budget.require(3 * size, purpose, f"Lower {job.settings.size_name}")
    return replace(job.with_layer(n_hidden=n_centers), budget=job.budget.less(size))


def upload_rows(job: Job, reserved: int) -> Job:
    """Dense rows go to the device once, if they fit. Otherwise each pass sends them."""
    rows = job.source
    if job.backend in (CPU, rows.home) or not isinstance(rows, Rows) or issparse(rows.X):
        return job
    size = rows.n_rows * rows.row_bytes
    if not is_worth_uploading(size, job.budget.less(reserved)):
        return job
    return replace(job, source=rows.on(job.backend), budget=job.budget.less(size))


def reserve_memory(job: Job) -> Job:
    """Budget for the layer, refuse if the solver does not fit, and upload the rows if they do."""
    job = reserve_layer(job)
    shape, depth = job.shape(first_dtype(job)), job.source.n_features
    return upload_rows(job, require_memory(job.settings, shape, job.backend, job.budget, depth))
