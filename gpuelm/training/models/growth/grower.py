"""Adding hidden nodes to a fit, a block of places at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpuelm.backend import Array
from gpuelm.linalg.greville.basis import BLOCK
from gpuelm.linalg.greville.choice import choose
from gpuelm.linalg.greville.fit import LOO, TRAIN, GrowingFit
from gpuelm.linalg.greville.pruning import prune
from gpuelm.linalg.leverage import left_out
from gpuelm.planner.growth import affordable_candidates
from gpuelm.planner.rows import SAMPLE_ROWS
from gpuelm.prediction.state import Grown
from gpuelm.training.job import Growth
from gpuelm.training.models.growth.history import History
from gpuelm.training.models.growth.nodes import Node, Supply, each_node, group, repeats
from gpuelm.training.readout.design import Design
from gpuelm.training.selection.handful import HANDFUL, UNEXPLAINED

# n_candidates="auto" draws up to `_MOST_CANDIDATES`. It draws just one when fewer than
# `_FEWEST_WINNERS` of the `_LATEST` places had a candidate that was significantly better.
_MOST_CANDIDATES, _LATEST, _FEWEST_WINNERS = 16, 32, 4


class Grower:
    """The fit's columns are the intercept, the direct links, and then `nodes`.

    `base` is the design with no nodes. A place is a position in the sequence of nodes, which one
    of several candidates fills. At most `pool` candidates are held at a time. The nodes of an
    `earlier` model come first.
    """

    def __init__(self, base: Design, growth: Growth, alpha: float, pool: int) -> None:
        backend, shape, centering = base.backend, base.shape, base.centering
        self._base, self._growth, self._pool = base, growth, pool
        self._block, self._n_fixed = min(BLOCK, pool), shape.n_unknowns
        given = backend.empty((1 + shape.n_targets, shape.n_rows), shape.dtype)
        _write_transposed(base, slice(shape.n_columns, shape.width), given)
        root, targets = given[0, :], given[1:, :]
        weight = float(backend.xp.sum(backend.cast(root, "float64") ** 2))
        # Rounding errors are relative to 1, so no column's norm counts as below that of ones.
        self._least_size = float(np.sqrt(weight))
        measure = _accuracy_measure(base, targets, root) if growth.classify else None
        capacity = self._n_fixed + growth.max_hidden
        self._fit = fit = GrowingFit(backend, targets, capacity, centering.ridge(alpha), measure)
        if shape.intercept:
            ones = fit.blank(1, penalised=False)
            ones[0, : shape.n_rows] = root
            fit.add(ones)
        #: Each output's sum of squares about its mean, or about 0 without an intercept.
        self._totals = backend.fetch(backend.xp.sum(fit.residual**2, axis=1))[0]
        for start in range(0, shape.n_columns, self._block):
            links = fit.blank(min(self._block, shape.n_columns - start))
            _write_transposed(base, slice(start, start + links.shape[0]), links)
            with np.errstate(over="ignore", invalid="ignore"):  # the fit reports an overflow
                fit.add(links)
        fit.skip_unit_leverage_rows()
        self.nodes: list[Node] = []
        per_square = 1 / (weight * shape.n_targets)
        self.history = History(growth, per_square, float(np.max(centering.targets.unit)), shape.eps)
        if shape.n_rows <= HANDFUL and growth.target is None and growth.chooses_alpha:
            self.history.most_squares = 2 * UNEXPLAINED * self._totals.sum() + 1e-20
        #: The number of places whose nodes an earlier fit has pruned.
        self._skipped = 0
        if growth.earlier:
            self._skipped = growth.earlier.next_place - self.history.n_fitted
            self._rebuild(growth.earlier)

    @property
    def next_place(self) -> int:
        return self._skipped + len(self.nodes)

    def _rebuild(self, earlier: Grown) -> None:
        grouped = [node for nodes in earlier.model.layer.array_groups for node in each_node(nodes)]
        nodes, penalties = [grouped[i] for i in earlier.order], earlier.selection_penalties
        while len(self.nodes) < len(nodes):
            block = slice(len(self.nodes), len(self.nodes) + self._block_size(self._block))
            self._record(nodes[block], self._add(nodes[block]), penalties[block])

    def grow(self, supply: Supply) -> None:
        """Fill places until the history's rule stops."""
        fit, only_significant = self._fit, not self._growth.n_candidates
        while not self.history.is_over:
            width, place = self._n_candidates(), self.next_place
            count = self._block_size(min(self._block, self._pool // width))
            nodes = [node for i in range(count) for node in supply.candidates(place + i, width)]
            if width == 1:
                self._record(nodes, self._add(nodes), np.zeros(count))
                continue
            columns = fit.blank(count, width)
            _write_nodes(self._base, nodes, columns)
            pool = fit.project(columns, self._least_size)
            best, rows, penalties = choose(fit, pool, count, only_significant=only_significant)
            del columns, pool
            self._record([nodes[row] for row in rows], fit.add_projected(best), penalties)

    def stop(self, errors: np.ndarray | None, is_constant: np.ndarray) -> None:
        """Go back to the size to keep, and put the history in y's units.

        `errors`, (K, sizes), are mean errors by cross-validation, to judge by in place of
        leave-one-out. An output that `is_constant` counts with the error of its mean.
        """
        fit, history, unit = self._fit, self.history, self._base.centering.targets.unit
        errors = None if errors is None else errors / (history.per_square * len(errors))
        if errors is not None:
            history.restate(LOO, errors.sum(axis=0))
            history.judge_again()
        if np.ptp(unit):
            factors = unit / history.unit
            constant = (factors**2 * self._totals)[is_constant].sum()
            factors[is_constant] = 0
            train, loo = fit.replay(factors)[self._n_fixed :].T + constant
            history.restate(TRAIN, train)
            history.restate(LOO, loo if errors is None else factors**2 @ errors + constant)
        del self.nodes[history.size :]
        fit.truncate(self._n_fixed + len(self.nodes))

    def residuals(self) -> np.ndarray:
        """The sample's leave-one-out residuals, (m, K), inflated for selection bias."""
        rows = self._base.validation_rows(SAMPLE_ROWS)
        residuals, leverage = self._fit.at_rows(rows.positions)
        allowance = self.history.allowance(len(self.nodes))
        return rows.unweighted(left_out(residuals * allowance, leverage, self._base.shape.dtype))

    def weights(self, is_constant: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nodes to keep, and the weights of those, of the direct links and of the intercept."""
        has_intercept = self._base.shape.intercept
        means = self._fit.t[0] / self._fit.R[0, 0] if has_intercept else np.zeros(len(is_constant))
        history, n_fixed = self.history, self._n_fixed

        def acceptable(scores: np.ndarray) -> bool:
            return not history.is_reached or history.meets_target(scores)

        if self._growth.prune:
            self._base.progress.stage("Pruning")
            copies = n_fixed + repeats(self.nodes)
            columns, weights = prune(self._fit, n_fixed, copies, acceptable, self._block)
        else:
            columns, weights = np.arange(self._fit.n_columns), self._fit.weights()
        fixed = np.roll(weights[:, :n_fixed], -int(has_intercept), axis=1)
        coef = np.hstack([weights[:, n_fixed:], fixed])
        coef[is_constant] = 0
        coef[is_constant, -1] = means[is_constant]
        return columns[n_fixed:] - n_fixed, coef

    def _n_candidates(self) -> int:
        """How many candidates the next places get."""
        if self._growth.n_candidates:
            return self._growth.n_candidates
        latest = self.history.penalties[-_LATEST:]
        if len(latest) == _LATEST and np.count_nonzero(latest) < _FEWEST_WINNERS:
            return 1
        fit, most = self._fit, min(_MOST_CANDIDATES, self._pool)
        return affordable_candidates(most, fit.n_rows, fit.basis.rank, self._base.layer.n_inputs)

    def _block_size(self, most: int) -> int:
        """The size of the next block. Blocks double, so that a small model wastes little work."""
        size = len(self.nodes)
        block = 1 << (max(1, min(most, size)).bit_length() - 1)
        return min(block - size % block, self._growth.max_hidden - size)

    def _add(self, nodes: Sequence[Node]) -> np.ndarray:
        columns = self._fit.blank(len(nodes))
        _write_nodes(self._base, nodes, columns)
        return self._fit.add(columns, self._least_size)

    def _record(self, nodes: Sequence[Node], scores: np.ndarray, penalties: np.ndarray) -> None:
        self.nodes += [node._replace(column=node.column.copy()) for node in nodes]  # frees draws
        self.history.record(scores, penalties)
        self._base.progress.advance(len(nodes), "nodes")


def _write_transposed(design: Design, columns: slice, out: Array) -> None:
    """Write some columns of the design's ``[A | 1 | Y]`` to the first N entries of `out`'s rows."""
    backend, shape = design.backend, design.shape
    workers, size = design.passes().transpose()

    def task(start: int, stop: int) -> None:
        for first, block in design.blocks(start, stop, size):
            out[:, first : first + block.shape[0]] = block[:, columns].T

    backend.split(task, shape.n_rows, workers)


def _write_nodes(base: Design, nodes: Sequence[Node], out: Array) -> None:
    """Write the nodes' outputs on the rows of `base`, one node to a row of `out`."""
    groups, order = group(nodes)
    layer = replace(base.layer, groups=groups, direct_links=False)
    # With a shift, even of zero, the CPU rounds the nodes' outputs as it does in prediction.
    centering = replace(base.centering, shift=np.zeros(len(nodes)))
    design = replace(base, layer=layer, centering=centering)
    _write_transposed(design, slice(0, len(nodes)), out)
    if len(groups) > 1:
        backend, n_rows = base.backend, base.shape.n_rows
        out[:, :n_rows] = backend.xp.take(out, backend.upload(order), axis=0)[:, :n_rows]


def _accuracy_measure(base: Design, targets: Array, root: Array) -> Callable[[Array], Array]:
    """A function from the residuals, (K, N), to the weighted accuracy. Ties are mistakes.

    `targets`, (K, N), are ±1 times `root`, (N,), the square roots of the row weights.
    """
    backend, xp = base.backend, base.backend.xp
    weight = backend.cast(root, "float64") ** 2
    weight = weight / xp.sum(weight)

    def share(wrong: Array) -> Array:
        return 1 - xp.sum(backend.cast(wrong, "float64") * weight, keepdims=True)

    if base.source.coding.kind == "multilabel" or targets.shape[0] == 1:
        return lambda residual: share(xp.any((targets - residual) * targets <= 0, axis=0))
    own = backend.cast(targets > 0, base.shape.dtype)
    rivals = xp.where(targets > 0, xp.full_like(targets, -np.inf), targets)
    return lambda residual: share(
        root - xp.sum(residual * own, axis=0) <= xp.max(rivals - residual, axis=0)
    )
