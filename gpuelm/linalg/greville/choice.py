"""Choosing, for each of several places, the candidate column that cuts the residual most.

A column c that is orthogonal to the basis cuts the squared residual by ``‖residual c‖² / ‖c‖²``.
All the candidates of a block are projected off the basis in one product. Their Gram matrix then
tells how each choice changes the later ones, so the choosing itself takes no pass over the rows.
"""

import numpy as np

from gpuelm.linalg.greville.fit import GrowingFit, Projected
from gpuelm.linalg.rounding import checked_squares

# The residuals of this many outputs tell how much the outputs have in common.
_OUTPUTS_COMPARED = 32
# A squared length is trusted while it is this many roundings of what it was downdated from.
_TRUSTED = 1e3


def choose(
    fit: GrowingFit, pool: Projected, n_places: int, *, only_significant: bool
) -> tuple[Projected, np.ndarray, np.ndarray]:
    """Choose one of each place's consecutive candidates. Return them, their rows and penalties.

    The best of several candidates fits the noise better than any one does, and leave-one-out
    cannot see that: the training error falls, and the true error rises, by the part of the gain
    that is noise. The selection penalty is twice that part, as a share of the squared residual.
    With `only_significant`, a place takes its first candidate, with no penalty, unless noise alone
    would rarely gain as much as the best does.
    """
    backend, xp, basis = fit.backend, fit.backend.xp, fit.basis
    gram, moments, sizes, squares, n_outputs = _summarise(fit, pool)
    width, lengths = len(gram) // n_places, gram.diagonal().copy()
    floors = np.maximum((basis.rtol * sizes) ** 2, _TRUSTED * basis.eps * lengths)
    # In noise variances: about the mean excess of the largest of `width` chi-squared gains, and
    # Laurent and Massart's bound on their tail at 1 / width.
    x = np.log(width) / n_outputs
    expected, critical = x + np.sqrt(x), 1 + 2 * (x + np.sqrt(x))
    chosen, penalties = np.arange(n_places) * width, np.zeros(n_places)
    overlaps = np.zeros((n_places, len(gram)))
    for place in range(n_places):
        rows = slice(place * width, (place + 1) * width)
        usable = lengths[rows] > floors[rows]
        gains = np.sum(moments[rows] ** 2, axis=1) / np.where(usable, lengths[rows], np.inf)
        spent = basis.rank + place  # degrees of freedom, at most. A ridge always leaves some.
        noise = squares / max(1.0, fit.n_rows - spent, fit.n_rows / 2 if fit.alpha else 0)
        if gains.max() > only_significant * critical * noise and noise > 0:
            chosen[place] += gains.argmax()
            penalties[place] = 2 * min(gains.max() - gains.mean(), expected * noise) / squares
        j = chosen[place]
        if lengths[j] > floors[j]:
            length = np.sqrt(lengths[j])
            overlaps[place] = (gram[j] - overlaps[:, j] @ overlaps) / length
            t = moments[j] / length
            moments -= np.outer(overlaps[place], t)
            lengths -= overlaps[place] ** 2
            squares -= t @ t
    index = backend.upload(chosen)
    parts = (xp.take(part, index, axis=0) for part in (pool.rest, pool.Z, pool.sizes))
    return Projected(*parts), chosen, penalties


def _summarise(
    fit: GrowingFit, pool: Projected
) -> tuple[np.ndarray, np.ndarray, np.ndarray, float, float]:
    """In one transfer: the pool's Gram matrix, products with the residual and sizes, the squared
    residual, and the number of independent outputs that the residual amounts to.
    """
    backend, xp, count = fit.backend, fit.backend.xp, pool.rest.shape[0]
    rest, residual = (backend.cast(part, "float64") for part in (pool.rest, fit.residual))
    few = residual[: min(_OUTPUTS_COMPARED, residual.shape[0]), :]
    covariance = few @ few.T
    totals = [xp.sum(residual**2), xp.sum(few**2), xp.sqrt(xp.sum(covariance**2))]
    sizes = backend.cast(pool.sizes, "float64")[:, None]
    table = xp.concat([rest @ rest.T, rest @ residual.T, sizes], axis=1)
    (squares, trace, spread), table = map(checked_squares, backend.fetch(xp.stack(totals), table))
    n_outputs = (trace / spread) ** 2 if spread else 1.0
    return table[:, :count], table[:, count:-1], table[:, -1], float(squares), n_outputs
