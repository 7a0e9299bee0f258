"""How rows are left out to estimate an error.

Without the user's groups, nobody knows whether new rows will have twins among the training rows, or
lie within their time. So the fit hedges: some groups are left out whole, and the others row by row.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpuelm._checks import warn_caller
from gpuelm.backend import CPU
from gpuelm.data import Sample, Survey, Types
from gpuelm.hidden.far import find_far_values
from gpuelm.hidden.stages import dense
from gpuelm.linalg.choices import split_folds
from gpuelm.linalg.rounding import nonzero_or_one
from gpuelm.planner.lanczos import FOLDS
from gpuelm.planner.rows import twin_rows
from gpuelm.training.job import Job
from gpuelm.training.readout.result import HeldOut
from gpuelm.training.selection.twins import are_copies, find_twins

# The fit warns if ``_shared_by_twins`` is above this.
_WORTH_A_WARNING = 0.25


@dataclass(frozen=True, eq=False)
class Validation:
    """Each sampled row is left out with the others of its group, or without `groups` alone."""

    groups: np.ndarray | None = None
    #: Whether the groups are the user's, so that the rows outside the sample have them too.
    are_given: bool = False
    #: In a hedge, where the groups are a guess: which rows are left out with their group.
    is_whole: np.ndarray | None = None
    #: The given groups, or the position of each row's first twin. Unlike `groups`, none has been
    #: split. It is None for blocks of time, whose rows each bring their own information.
    alike: np.ndarray | None = None
    #: How many of the folds are tested, if that is not left to the size of the sample.
    most_tested: int | None = None

    @property
    def is_by_time(self) -> bool:
        return self.is_whole is not None and self.alike is None

    def at(self, rows: np.ndarray) -> "Validation":
        """For these of the sampled rows."""
        arrays = {name: getattr(self, name) for name in ("groups", "is_whole", "alike")}
        return replace(self, **{name: a[rows] for name, a in arrays.items() if a is not None})

    @property
    def is_grouped(self) -> bool:
        return self.groups is not None

    def n_independent(self, n_rows: int) -> int:
        """The number of sampled rows that are not alike, or else `n_rows`."""
        return n_rows if self.alike is None else len(np.unique(self.alike))

    def folds(self, n_rows: int, n_folds: int) -> np.ndarray:
        """The fold of each of the first sampled rows."""
        groups = np.arange(n_rows) if self.groups is None else self.groups[:n_rows]
        return split_folds(groups, n_folds)

    def in_halves(self, sample: Sample) -> tuple[Sample, tuple[int, ...]]:
        """The first sampled rows in an order whose halves are alike and share no group.

        Also returns their ``Examples.splits``.
        """
        if self.groups is None:
            order = np.argsort(self.folds(sample.n_rows, 2), kind="stable")
            # A sample that favours rare classes has them first, so only that needs reordering.
            return (sample if sample.boost is None else sample.at(order)), ()
        quarters = np.array([0, 2, 1, 3])[self.folds(sample.n_rows, 4)]
        quarter, half = np.cumsum(np.bincount(quarters, minlength=2))[:2].tolist()
        splits: tuple[int, ...] = ()
        if 1 < half < sample.n_rows - 1:
            splits = (half, quarter) if 1 < quarter < half - 1 else (half,)
        return sample.at(np.argsort(quarters, kind="stable")), splits


def _hedged(numbers: np.ndarray, every: int, alike: np.ndarray | None) -> Validation:
    """One in `every` of the numbered groups is split into single rows, and the rest stay whole.

    So the mean error adds up that on new groups and that on new rows of known groups.
    """
    is_whole, singles = (numbers + 1) % every > 0, len(numbers) + np.arange(len(numbers))
    return Validation(np.where(is_whole, numbers, singles), is_whole=is_whole, alike=alike)


def _blocks_of_time(survey: Survey, types: Types) -> np.ndarray | None:
    """Each row's block of the first time that varies, counted from the latest.

    Each fold of a hedge gets one whole block. A row with no real time is a block of its own.
    """
    columns = sorted(j for j, column in types.items() if column.kind in ("time", "zoned"))
    if not columns:
        return None
    X = find_far_values(survey, types).removed_from(survey).sample.X
    for times in dense(X[:, columns], CPU).T:
        is_real = ~np.isnan(times)
        later = np.searchsorted(np.sort(-times[is_real]), -times[is_real])
        tenths, blocks = np.unique(later * 2 * FOLDS // max(1, len(later)), return_inverse=True)
        if len(tenths) > FOLDS:
            numbers = len(tenths) + np.cumsum(~is_real) - 1
            numbers[is_real] = blocks
            return numbers
    return None


def choose_validation(job: Job, survey: Survey) -> Validation:
    """By the user's groups. Or else by single rows, and also by twins or by blocks of time."""
    sample, groups = survey.sample, survey.sample.groups
    if sample.y is None:
        return Validation()
    if groups is not None:
        # The rows that a stream got after its fit have no group, and are each on their own.
        alone = groups.max() + 1 + np.arange(len(groups))
        numbers = np.where(groups < 0, alone, groups)
        is_useful = 1 < len(np.unique(numbers)) < len(numbers)
        are_given = bool(groups.min() >= 0)
        return Validation(numbers, are_given, alike=numbers) if is_useful else Validation()
    if job.schema.n_channels:
        return Validation()
    n_screened = twin_rows(job.settings.layer.n_hidden, job.settings.options.chooses)
    twins = find_twins(survey, job.schema.types or {}, n_screened)
    if twins is not None:
        # A copy that is left out alone has been seen, so fewer groups of copies are split.
        every = 3 if are_copies(twins, sample.y) else 2
        numbers = np.unique(twins, return_inverse=True)[1]
        return _hedged(numbers, every, alike=twins)
    blocks = _blocks_of_time(survey, job.schema.types or {})
    return Validation() if blocks is None else _hedged(blocks, every=2, alike=None)


def _shared_by_twins(held_out: HeldOut, twins: np.ndarray) -> float:
    """The share of the targets' variance that twins have in common, and the model has missed."""
    residuals = held_out.targets - held_out.outputs
    is_known = np.isfinite(residuals).all(axis=1)
    (paired,) = np.nonzero(is_known & (twins < np.arange(len(twins))) & is_known[twins])
    if not len(paired):
        return 0.0
    centred = held_out.targets - held_out.targets.mean(axis=0)
    size = nonzero_or_one(np.abs(centred).max(axis=0))
    products = residuals[paired] / size * (residuals[twins[paired]] / size)
    return float(np.mean(products.mean(axis=0) / nonzero_or_one(np.var(centred / size, axis=0))))


def for_calibration(held_out: HeldOut, validation: Validation) -> HeldOut:
    """In a hedge, only the rows of whole groups. Warn if it matters whether twins will recur."""
    if validation.is_whole is None:
        return held_out
    is_whole = validation.is_whole[: len(held_out.weight), None]
    held_out = held_out._replace(outputs=np.where(is_whole, held_out.outputs, np.nan))
    twins = validation.alike
    if twins is not None and _shared_by_twins(held_out, twins[: len(is_whole)]) > _WORTH_A_WARNING:
        warn_caller(
            "Many rows have twins, with all but the same inputs. A model could learn them by "
            "heart, which would spoil it for new inputs, so this one is a compromise. Pass groups "
            "to fit: each row's subject if new rows will come from new subjects, or "
            "groups=range(len(y)) if they will repeat these inputs."
        )
    return held_out
