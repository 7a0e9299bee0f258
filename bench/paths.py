"""Test predictions at every rank, from plain NumPy. Both paths fit an intercept, as gpuelm does.

Each returns an array of shape (test rows, ranks), whose column k - 1 is for rank k.
"""

import numpy as np
from scipy.linalg import solve_triangular

_EPS = np.finfo(np.float64).eps


def _centred(H, y, H_test):
    means = H.mean(axis=0)
    return H - means, y - y.mean(), H_test - means


def svd_path(H, y, H_test):
    """Truncated SVD up to the numerical rank, which is the pseudoinverse."""
    A, b, A_test = _centred(H, y, H_test)
    U, s, Vt = np.linalg.svd(A, full_matrices=False)
    rank = np.count_nonzero(s > _EPS * max(A.shape) * s[0])
    return y.mean() + np.cumsum((A_test @ Vt[:rank].T) * (b @ U[:, :rank] / s[:rank]), axis=1)


def krylov_path(H, y, H_test, n_steps):
    """Least squares in the Krylov subspaces of one run with full reorthogonalisation."""
    A, b, A_test = _centred(H, y, H_test)
    n_steps, floor = min(n_steps, len(A) - 1, A.shape[1]), 100 * _EPS * np.linalg.norm(A)
    U, V = np.zeros((n_steps + 1, len(A))), np.zeros((n_steps, A.shape[1]))
    B = np.zeros((n_steps + 1, n_steps))

    def extend(basis, count, vector):
        for _ in range(2):
            vector -= (basis[:count] @ vector) @ basis[:count]
        length = np.linalg.norm(vector)
        basis[count] = vector / length if length > floor else 0
        return length

    U[0], k = b / np.linalg.norm(b), 0
    while k < n_steps and (length := extend(V, k, U[k] @ A)) > floor:
        B[k, k], B[k + 1, k] = length, extend(U, k + 1, A @ V[k])
        k += 1
    # The leading columns of B = Q R have the leading parts of Q and R, so the fits are nested.
    Q, R = np.linalg.qr(B[: k + 1, :k])
    directions = solve_triangular(R, V[:k] @ A_test.T, trans="T").T
    return y.mean() + np.cumsum(directions * (np.linalg.norm(b) * Q[0]), axis=1)
