"""Adding a batch to a stream.

While the layer is open, every row is buffered. Once the rows can stand for those to come, the layer
is fixed, and rows only go into the totals. Rows that leave its ``Coverage`` open it again.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from gpuelm._cache import Memo
from gpuelm.backend import Backend
from gpuelm.data import Schema, Source
from gpuelm.planner.memory import beside_layer, gram_solver_bytes, stream_bytes
from gpuelm.planner.rows import buffered_rows
from gpuelm.training.job import Job, Settings
from gpuelm.training.models.streams.balance import balanced
from gpuelm.training.models.streams.buffer import Chunk, appended, join
from gpuelm.training.models.streams.levels import LevelRows
from gpuelm.training.models.streams.redraw import redraw
from gpuelm.training.models.streams.stream import Checkpoint, Stream
from gpuelm.training.models.streams.totals import Totals, add_rows, extend, has_narrowed

# The layer is fixed after this many rows if they look steady, or else once the buffer is full.
_ENOUGH_ROWS = 5000
# Fewer rows than this wait, since adding them to the totals costs more than their products do.
_ROWS_PER_UPDATE = 500
# The layer is also fixed once forgetting has shrunk the earlier rows' weights by this factor.
_FORGOTTEN = 0.01
# An open layer is checked each time that the rows have grown by one part in so many.
_STEPS = 16

Chunks = tuple[Chunk, ...]


@dataclass(frozen=True, eq=False)
class Update:
    """One batch. Most batches are only copied, which takes less time than setting up a ``Job``."""

    source: Source
    schema: Schema
    settings: Settings
    backend: Backend
    #: With this batch's rows.
    level_rows: LevelRows | None

    def job(self) -> Job:
        is_small = self.source.n_rows < _ENOUGH_ROWS  # no progress bar for each small batch
        settings = replace(self.settings, verbose=False) if is_small else self.settings
        return Job.of(self.source, self.schema, settings, self.backend)

    @property
    def room(self) -> int:
        """The most rows to buffer."""
        return buffered_rows(self.source.row_bytes, self.settings.resources.memory_limit)

    def chunk(self) -> Chunk:
        copied = self.source.fold(partial(Chunk.copy_of, self.schema), join)
        return replace(copied, decay=self.settings.forgetting**copied.n_rows)

    def as_sources(self, before: Totals | None, chunks: Chunks) -> list[Source]:
        """Buffered rows as one source that follows `before`, or as none."""
        if not chunks:
            return []
        rows = join(*chunks).coded_as(self.schema.coding)
        return [rows.after(before.n_rows if before else 0)]

    def stream(self, checkpoint: Checkpoint, held: Totals | Chunk, pending: Chunks = ()) -> Stream:
        rows = checkpoint, held, pending, self.level_rows
        return Stream(self.schema, self.settings, *rows, self.backend.name)

    def at_checkpoint(self, content: Totals | Chunk, past: Totals | None = None) -> Stream:
        return self.stream(Checkpoint(self.schema, self.settings, content, past), content)


def require_stream_memory(job: Job) -> None:
    shape = job.shape("float64")
    size = gram_solver_bytes(shape, job.settings.options, job.backend)
    size += stream_bytes(shape.n_columns)
    budget = beside_layer(job.budget, job.node_weights, job.settings.layer.n_hidden)
    purpose = f"Keeping the statistics of {shape.n_columns:,} hidden columns"
    budget.require(size, purpose, "Lower n_hidden")


def fit_stream(job: Job, balanced_rows: Source | None = None) -> Stream:
    """A whole fit, solved at once, that can go on.

    A few rows leave the layer open, unless they come with groups, which only a sample keeps.
    `balanced_rows` are the job's with their classes' weights, for the first answer to be exact.
    """
    require_stream_memory(job)
    source, level_rows = job.source, LevelRows().after(job.source, job.schema, job.settings)
    update = Update(source, job.schema, job.settings, job.backend, level_rows)
    is_open = source.n_rows < min(_ENOUGH_ROWS, update.room) and not source.has_groups
    stream = update.at_checkpoint(update.chunk() if is_open else redraw(job, None, [source]))
    with job.running():
        if balanced_rows:
            totals = balanced(job, stream.all_rows()[1])
            exact = add_rows(job, replace(totals, gram=np.zeros(())), [balanced_rows])
            stream.cache.get("balanced", lambda: exact)
        job.progress.stage("Solving")
        memo = Memo({"model": stream.model, "uncertainty": stream.uncertainty})
    return replace(stream, memo=memo)


def open_layer(update: Update, past: Totals | None = None, buffered: Chunks = ()) -> Stream:
    """Begin with new nodes, for the `buffered` rows and this batch."""
    if sum(chunk.n_rows for chunk in buffered) + update.source.n_rows < update.room:
        return _checkpoint_of_rows(update, past, join(*buffered, update.chunk()))
    sources = [*update.as_sources(past, buffered), update.source]
    return update.at_checkpoint(redraw(update.job(), past, sources))


def add_batch(stream: Stream, update: Update) -> Stream:
    """The stream after one more batch. The old one stays as it is."""
    held, past, n_new = stream.held, stream.checkpoint.past, update.source.n_rows
    if isinstance(held, Chunk):
        if stream.n_buffered + n_new >= update.room:
            return open_layer(update, past, (held, *stream.pending))
        chunk = update.chunk()
        if _is_due(stream, update, chunk):
            return _checkpoint_of_rows(update, past, join(held, *stream.pending, chunk))
        return update.stream(stream.checkpoint, held, appended(stream.pending, chunk))

    least = min(_ROWS_PER_UPDATE, update.room)
    if n_new >= least:
        is_due = _is_due(stream, update)
        sources = [*update.as_sources(held, stream.pending), update.source]
    else:
        chunk = update.chunk()
        is_due, pending = _is_due(stream, update, chunk), appended(stream.pending, chunk)
        if not is_due and sum(waiting.n_rows for waiting in pending) < least:
            return update.stream(stream.checkpoint, held, pending)
        sources = update.as_sources(held, pending)
    totals = extend(update.job(), held, sources)
    if totals is None or (is_due and has_narrowed(totals)):
        return open_layer(update, held, stream.pending)
    return update.at_checkpoint(totals) if is_due else update.stream(stream.checkpoint, totals)


def _checkpoint_of_rows(update: Update, past: Totals | None, rows: Chunk) -> Stream:
    """Take a checkpoint of the buffered rows, and fix the layer if they are representative."""
    is_given = update.settings.layer.fixed is not None
    is_forgotten = past is not None and rows.decay < _FORGOTTEN
    if rows.n_rows >= _ENOUGH_ROWS and (is_given or is_forgotten or rows.is_steady()):
        return update.at_checkpoint(redraw(update.job(), past, update.as_sources(past, (rows,))))
    return update.at_checkpoint(rows, past and past.recoded(update.schema.coding))


def _is_due(stream: Stream, update: Update, chunk: Chunk | None = None) -> bool:
    """Whether enough has changed since the last checkpoint to take another."""
    last, coding, settings = stream.checkpoint, update.schema.coding, update.settings
    if coding.kind == "classes" and len(coding.labels) > len(last.schema.coding.labels):
        return True
    if update.schema.kinds != last.schema.kinds:
        return True
    if (settings.options.outputs, settings.balances) != (
        last.settings.options.outputs,
        last.settings.balances,
    ):
        return True
    # Rows that may overflow float32 must fail now, while they can still be refused.
    if chunk and settings.dtype == "float32" and any(chunk.sizes > 1e6 * last.content.sizes):
        return True
    remembered = np.inf
    if settings.forgetting < 1:
        remembered = max(1 / (1 - settings.forgetting), 2 * _ROWS_PER_UPDATE)
    n_new = stream.n_rows + update.source.n_rows - last.n_past - last.content.n_rows
    n_new += last.n_since
    n_steps, n_steps_before = (
        _STEPS * count // min(last.n_kept, remembered)
        for count in (n_new, n_new - update.source.n_rows)
    )
    if n_steps >= _STEPS / 2:
        return True
    # Nodes that were drawn for sorted rows, or for a clock, are out of date sooner.
    is_open = isinstance(last.content, Chunk) and n_steps > n_steps_before
    return bool(is_open and chunk and not cast(Chunk, last.content).covers(chunk))
