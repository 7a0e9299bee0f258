"""Other ways to grow, in plain NumPy. Each takes H, (N, L), and yields the weights at every size.

Products are grouped so that none forms the N×N projector that the papers' formulas hold.
"""

import numpy as np


def refit(H, T):
    """A new pseudoinverse for every size."""
    for size in range(1, H.shape[1] + 1):
        yield np.linalg.pinv(H[:, :size]) @ T


def em_elm(H, T):
    """EM-ELM: ``D = ((I - H H⁺) δH)⁺`` and ``U = H⁺ (I - δH D)``, with ``[U; D]`` the new H⁺."""
    inverse = np.zeros((0, len(H)))
    for size in range(H.shape[1]):
        new = H[:, size : size + 1]
        d = inverse @ new
        D = np.linalg.pinv(new - H[:, :size] @ d)
        inverse = np.vstack([inverse - d @ D, D])
        yield inverse @ T


def as_printed(H, T):
    """Greville's recurrence on H⁺ itself: the paper's equations 8 to 11, misprints mended."""
    columns = np.ascontiguousarray(H.T)
    inverse, weights = np.empty_like(columns), np.empty((len(columns), *T.shape[1:]))
    for k, a in enumerate(columns):
        d = inverse[:k] @ a
        c = a - d @ columns[:k]
        is_new = np.linalg.norm(c) > 1e-10 * np.linalg.norm(a)
        inverse[k] = b = c / (c @ c) if is_new else d @ inverse[:k] / (1 + d @ d)
        inverse[:k] -= np.outer(d, b)
        weights[k] = b @ T
        weights[:k] -= np.multiply.outer(d, weights[k])
        yield weights[: k + 1].copy()
