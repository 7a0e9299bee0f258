"""Every operation of the CUDA backend against float64 NumPy and SciPy."""

import mmap

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import scipy.special

from gpuelm.backend.cuda import get_backend
from gpuelm.hidden.activations import ACTIVATIONS
from tests import series
from tests.harness.standin.array import wrap
from tests.helpers import layer, node_arrays


@pytest.fixture
def draw(dtype):
    """Draws float64 numbers that `dtype` holds exactly."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape).astype(dtype).astype(float)


def assert_close(actual, expected, dtype, ulps=64):
    """Errors are relative to the largest entry, as they are in sums."""
    assert actual.shape == expected.shape
    bound = ulps * np.finfo(dtype).eps * np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual.get(), expected, rtol=0, atol=bound, equal_nan=False)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_features(gpu, dtype, draw, activation):
    for shape in [(1, 1, 1), (131, 17, 261), (70, 64, 33), (37, 65, 259)]:
        Z, nodes, H = layer(draw, activation, *shape)
        Z, nodes, shift = gpu.upload(Z, dtype), gpu.load_nodes(nodes, dtype), draw(shape[2])
        out = gpu.empty(H.shape, dtype)
        gpu.features(Z, nodes, out)
        assert_close(out, H, dtype)

        wider = gpu.zeros((len(H), shape[2] + 3), dtype)
        gpu.features(Z, nodes, wider[:, 1:-2], gpu.upload(shift, dtype))
        assert_close(wider, np.pad(H - shift, [(0, 0), (1, 2)]), dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activate_takes_products_in_fortran_order(gpu, dtype, draw, activation):
    Z, nodes, H = layer(draw, activation, 19, 5, 300)
    products = gpu.upload((Z @ nodes.matrix).T, dtype).T
    squares = gpu.upload((Z**2).sum(axis=1), dtype)
    assert_close(gpu.activate(products, gpu.load_nodes(nodes, dtype), squares), H, dtype)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_predict(gpu, dtype, draw, activation):
    for *shape, n_outputs in [(1, 1, 1, 1), (131, 17, 261, 4), (9, 3, 40, 5), (9, 65, 40, 2)]:
        Z, nodes, H = layer(draw, activation, *shape)
        coef = draw(n_outputs, shape[2])
        Z, nodes = gpu.upload(Z, dtype), gpu.load_nodes(nodes, dtype)
        assert_close(gpu.predict(Z, nodes, gpu.upload(coef, dtype)), H @ coef.T, dtype)


@pytest.mark.parametrize("n_features", [2, 65])
def test_more_tiles_than_blocks(gpu, dtype, draw, n_features):
    Z, nodes, H = layer(draw, "sigmoid", 8300, n_features, 3)
    Z, nodes, out = gpu.upload(Z, dtype), gpu.load_nodes(nodes, dtype), gpu.empty(H.shape, dtype)
    gpu.features(Z, nodes, out)
    assert_close(out, H, dtype)
    total = gpu.predict(Z, nodes, gpu.upload(np.ones((1, 3)), dtype))
    assert_close(total, H.sum(axis=1, keepdims=True), dtype)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [("sigmoid", [0, 1]), ("tanh", [-1, 1]), ("relu", [0, 2.0**100]), ("rbf", [0, 0])],
)
def test_nodes_saturate_and_keep_nan(gpu, dtype, activation, expected):
    nodes = gpu.load_nodes(node_arrays(activation, np.ones((1, 1)), np.ones(1)), dtype)
    out = gpu.empty((3, 1), dtype)
    gpu.features(gpu.upload(np.array([[-(2.0**100)], [2.0**100], [np.nan]]), dtype), nodes, out)
    np.testing.assert_array_equal(out.get()[:, 0], [*expected, np.nan])


def test_sine_is_as_accurate_as_its_argument(gpu, dtype):
    z = np.concatenate([np.linspace(-20, 20, 201), np.geomspace(1e-20, 1e30, 51)]).astype(dtype)
    nodes = gpu.load_nodes(node_arrays("sine", np.ones((1, 1)), np.zeros(1)), dtype)
    result = gpu.activate(gpu.upload(z[:, None]), nodes).get()[:, 0]
    eps = np.finfo(dtype).eps
    assert (np.abs(result - np.sin(z.astype(float))) <= 3 * eps * np.abs(z)).all()
    assert np.abs(result).max() <= 1 + eps


def test_narrow_rbf_nodes_do_not_cancel_far_from_the_origin(gpu):
    nodes = gpu.load_nodes(node_arrays("rbf", np.full((2, 1), 1e5), np.ones(1)), "float32")
    out = gpu.empty((1, 1), "float32")
    gpu.features(gpu.upload(np.array([[1e5 + 0.5, 1e5]]), "float32"), nodes, out)
    assert_close(out, np.exp([[-0.25]]), "float32")


@pytest.mark.parametrize(
    ("n_rows", "n_columns", "batch"),
    [
        (1, 1, 1),
        (203, 31, 4),
        (135, 257, 2),
        (7, 4096, 1),
        (131, 4097, 1),
        (3, 8192, 2),
        (3, 8193, 1),
        (20, 9, 5),
    ],
)
@pytest.mark.parametrize("masked", [False, True])
def test_sweep(gpu, dtype, draw, n_rows, n_columns, batch, masked):
    A, V, U = draw(n_rows, n_columns + 2), draw(batch, n_columns), draw(batch, n_rows + 5)
    scale, mask = draw(batch), draw(*U.shape) > -0.5 if masked else np.ones(U.shape)
    on_gpu = [gpu.upload(x, dtype) for x in (A, V, U, scale, mask)]
    swept = gpu.sweep(
        on_gpu[0][:, 2:],
        on_gpu[1],
        on_gpu[2][:, 3:-2],
        on_gpu[3],
        on_gpu[4][:, 3:-2] if masked else None,
    )
    U[:, 3:-2] = u = mask[:, 3:-2] * (V @ A[:, 2:].T - scale[:, None] * U[:, 3:-2])
    assert swept.dtype == "float64"
    assert_close(on_gpu[2], U, dtype)
    assert_close(swept[:, :-1], u @ A[:, 2:], dtype)
    assert_close(swept[:, -1], (u**2).sum(axis=1), dtype)


def test_next_direction_is_zero_after_a_breakdown(gpu):
    rng = np.random.default_rng(0)
    swept, V = rng.standard_normal((3, 601)), rng.standard_normal((3, 600))
    swept[:, -1] = 4, 0, 0.25
    direction, gamma = gpu.next_direction(*map(gpu.upload, (swept, V, np.array([1, 0, 0.5]))))
    assert_close(gamma, np.array([2.0, 0, 0]), "float64", ulps=0)
    assert_close(direction, (swept[:, :-1] / 2 - 2 * V) * [[1], [0], [0]], "float64")


@pytest.mark.parametrize(
    ("batch", "count", "length"),
    [(1, 0, 1), (2, 0, 300), (3, 11, 132), (3, 9, 1031), (40, 2, 257), (1, 3, 20_004)],
)
def test_orthonormalize(gpu, dtype, draw, batch, count, length):
    known = np.linalg.qr(draw(batch, length, count))[0].mT
    basis = np.concatenate([known, np.full((batch, 2, length), 7.0)], axis=1)
    vectors, on_gpu = draw(batch, length), gpu.upload(basis, dtype)
    projections, norms = gpu.orthonormalize(
        on_gpu, count, gpu.upload(vectors, dtype), gpu.zeros((batch,), dtype)
    )
    expected = np.einsum("kjn,kn->kj", known, vectors)
    rest = vectors - np.einsum("kj,kjn->kn", expected, known)
    basis[:, count] = rest / np.linalg.norm(rest, axis=1, keepdims=True)
    assert projections.dtype == norms.dtype == dtype
    assert_close(projections, expected, dtype)
    assert_close(norms, np.linalg.norm(rest, axis=1), dtype)
    assert_close(on_gpu[:, : count + 1], basis[:, : count + 1], dtype)
    assert (on_gpu.get()[:, -1] == 7).all()


def test_orthonormalize_projects_twice_and_drops_dependent_vectors(gpu, dtype, draw):
    eps, Q = np.finfo(dtype).eps, np.linalg.qr(draw(200, 6))[0].T
    inside = draw(5) @ Q[:5]
    basis = gpu.upload(np.stack([Q] * 3), dtype)
    vectors = gpu.upload(np.stack([inside + 1e3 * eps * Q[5], inside, 0 * inside]), dtype)
    _, norms = gpu.orthonormalize(basis, 5, vectors, gpu.upload(np.array([100, 100, 0]) * eps))
    basis = basis.get()
    np.testing.assert_allclose(basis[0] @ basis[0].T, np.eye(6), atol=16 * eps)
    assert not basis[1:, 5].any()
    assert not norms.get()[1:].any()


@pytest.mark.parametrize(
    ("n_outputs", "n_rows", "length"),
    [(1, 1, 1), (3, 500, 523), (9, 600, 600), (2, 33_000, 33_004)],
)
def test_greville_update(gpu, dtype, draw, n_outputs, n_rows, length):
    q, residual = draw(length), draw(n_outputs, length)
    q, leverage = q / np.linalg.norm(q), np.abs(draw(n_rows)) / 16
    on_gpu = [gpu.upload(x, dtype) for x in (q, residual, leverage)]
    result = gpu.greville_update(*on_gpu)
    t = residual @ q
    rest, leverage = residual - np.outer(t, q), leverage + q[:n_rows] ** 2
    left_out = rest[:, :n_rows] / np.maximum(1 - leverage, np.finfo(dtype).eps)
    assert result.dtype == "float64"
    assert_close(result[:-2], t, dtype)
    assert_close(result[-2], np.sum(rest[:, :n_rows] ** 2), dtype)
    assert_close(result[-1], np.sum(left_out**2), dtype)
    assert_close(on_gpu[1], rest, dtype)
    assert_close(on_gpu[2], leverage, dtype)


def test_greville_update_by_zero_only_measures(gpu, dtype):
    residual, leverage = np.array([[2.0, 3.0, 5.0]]), np.array([0.5, 1.0])
    on_gpu = [gpu.upload(x, dtype) for x in (np.zeros(3), residual, leverage)]
    eps = float(np.finfo(dtype).eps)
    np.testing.assert_allclose(gpu.greville_update(*on_gpu).get(), [0, 13, 16 + 9 / eps**2])
    assert_close(on_gpu[1], residual, dtype, ulps=0)
    assert_close(on_gpu[2], leverage, dtype, ulps=0)


@pytest.mark.parametrize(("n_rows", "n_columns"), [(1, 1), (21, 261), (1100, 5)])
def test_sketch(gpu, dtype, draw, n_rows, n_columns):
    S, A = draw(n_rows + 9, n_columns + 1), draw(n_rows, n_columns + 3)
    buckets = np.random.default_rng(1).permutation(len(S))[:n_rows]
    signs, on_gpu = np.sign(draw(n_rows)).astype(dtype), gpu.upload(S, dtype)
    gpu.sketch(on_gpu[:, :-1], gpu.upload(A, dtype)[:, 3:], buckets, signs)
    S[buckets, :-1] += signs[:, None] * A[:, 3:]
    assert_close(on_gpu, S, dtype)


# Layouts, empty arrays and misuse


def transposed(gpu, x):
    return gpu.upload(x.T).T


def every_other(gpu, x):
    return gpu.upload(np.repeat(x, 2, axis=-1))[..., ::2]


def backwards(gpu, x):
    return gpu.upload(x[::-1])[::-1]


def misaligned(gpu, x):
    return gpu.upload(np.insert(x.ravel(), 0, 0))[1:].reshape(x.shape)


def all_operations(gpu, put):
    """Run each operation, with ``put(i, x)`` placing its argument i. Return all that changed."""
    rng = np.random.default_rng(0)

    def arguments(*shapes):
        return [put(i, rng.uniform(0.1, 0.5, shape)) for i, shape in enumerate(shapes)]

    results = []
    for width in (3, 65):
        out, Z, weights, bias, coef = arguments((6, 8), (6, width), (width, 8), 8, (2, 8))
        nodes = node_arrays("sigmoid", weights, bias)
        gpu.features(Z, nodes, out, bias)
        results += [out, gpu.predict(Z, nodes, coef)]
    S, A = arguments((7, 8), (3, 8))
    gpu.sketch(S, A, np.array([5, 0, 2]), np.array([1.0, -1, 1]))
    U, A, V, scale, mask = arguments((2, 6), (6, 8), (2, 8), 2, (2, 6))
    results += [S, U, gpu.sweep(A, V, U, scale, mask)]
    results += gpu.next_direction(*arguments((2, 9), (2, 8), 2))
    basis, vectors, floor = arguments((2, 3, 8), (2, 8), 2)
    results += [basis, *gpu.orthonormalize(basis, 2, vectors, floor / 100)]
    residual, q, leverage = arguments((2, 8), 8, 6)
    results += [residual, leverage, gpu.greville_update(q, residual, leverage)]
    gram, A = arguments((8, 8), (6, 8))
    gpu.syrk(A, gram)
    factor, B = arguments((8, 8), (2, 8))
    return [*results, gpu.symmetric(gram), gpu.solve_triangular(factor, B)]


@pytest.mark.parametrize("layout", [transposed, every_other, backwards, misaligned])
@pytest.mark.parametrize("odd", [{0}, {1, 2, 3, 4}], ids=["target", "inputs"])
def test_any_layout_gives_the_same_result(gpu, layout, odd):
    plain = all_operations(gpu, lambda i, x: gpu.upload(x))
    other = all_operations(gpu, lambda i, x: layout(gpu, x) if i in odd else gpu.upload(x))
    for actual, expected in zip(other, plain, strict=True):
        assert_close(actual, expected.get(), "float64")


def far_apart(gpu, x):
    """An emulated array whose last row starts past entry 2**31, in memory that is only reserved."""
    if x.ndim == 1:
        return gpu.upload(x)
    step, no_reserve = (2**31 // (len(x) - 1) // 4 + 1) * 4, 0x4000
    memory = mmap.mmap(-1, 8 * (step * (len(x) - 1) + x.size), mmap.MAP_PRIVATE | no_reserve)
    view = np.ndarray(x.shape, x.dtype, memory, strides=(8 * step, *x.strides[1:]))
    view[...] = x
    return wrap(view)


def test_offsets_are_64_bit(emulated):
    gpu = get_backend(0)
    plain = all_operations(gpu, lambda i, x: gpu.upload(x))
    launches = emulated.launches.copy()
    far = all_operations(gpu, lambda i, x: far_apart(gpu, x))
    assert emulated.launches == launches + launches
    for actual, expected in zip(far, plain, strict=True):
        assert_close(actual, expected.get(), "float64")


def test_a_vector_may_already_lie_in_its_basis(gpu):
    basis = gpu.upload(np.array([[[1.0, 0, 0], [2, 3, 4]]]))
    gpu.orthonormalize(basis, 1, basis[:, 1, :], gpu.zeros((1,)))
    assert_close(basis[0, 1], np.array([0, 0.6, 0.8]), "float64")


def test_empty_arrays(gpu):
    def ones(*shape):
        return gpu.upload(np.ones(shape))

    for width in (3, 65):
        nodes = gpu.load_nodes(node_arrays("sigmoid", np.ones((width, 4)), np.ones(4)), "float64")
        gpu.features(ones(0, width), nodes, ones(0, 4))
        assert gpu.predict(ones(0, width), nodes, ones(2, 4)).shape == (0, 2)
    assert gpu.activate(ones(0, 4), nodes).shape == (0, 4)
    swept = gpu.sweep(ones(0, 4), ones(2, 4), ones(2, 0), ones(2), None)
    assert_close(swept, np.zeros((2, 5)), "float64")
    assert gpu.next_direction(ones(0, 5), ones(0, 4), ones(0))[0].shape == (0, 4)
    assert gpu.orthonormalize(ones(0, 2, 4), 1, ones(0, 4), ones(0))[0].shape == (0, 1)
    assert_close(gpu.greville_update(ones(0), ones(1, 0), ones(0)), np.zeros(3), "float64")
    assert gpu.solve_triangular(ones(3, 3), ones(0, 3)).shape == (0, 3)
    total = ones(4, 4)
    gpu.syrk(ones(0, 4), total)
    gpu.sketch(total, ones(0, 4), np.zeros(0, np.int64), np.zeros(0))
    assert_close(total, np.ones((4, 4)), "float64")


def test_arguments_that_do_not_fit_are_refused(gpu):
    nodes = gpu.load_nodes(node_arrays("sigmoid", np.ones((3, 4)), np.ones(4)), "float64")
    with pytest.raises(ValueError, match="shape"):
        gpu.features(gpu.zeros((5, 3)), nodes, gpu.zeros((4, 4)))
    with pytest.raises(ValueError, match="shape"):
        gpu.predict(gpu.zeros((5, 2)), nodes, gpu.zeros((1, 4)))
    with pytest.raises(ValueError, match="on GPU 0"):
        gpu.features(np.zeros((5, 3)), nodes, gpu.zeros((5, 4)))
    with pytest.raises(IndexError, match="bucket"):
        gpu.sketch(gpu.zeros((2, 4)), gpu.zeros((1, 4)), np.array([2]), np.ones(1))
    with pytest.raises(IndexError, match="no row 2"):
        gpu.orthonormalize(gpu.zeros((1, 2, 4)), 2, gpu.zeros((1, 4)), gpu.zeros((1,)))


# Dense linear algebra


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("shape", [(30, 7), (7, 30), (1, 5), (5, 1)])
def test_syrk_takes_a_range_of_columns(gpu, dtype, draw, shape, outer):
    A, size = draw(shape[0], shape[1] + 2), shape[not outer]
    before = draw(size, size)
    out = gpu.upload(before, dtype)
    gpu.syrk(gpu.upload(A, dtype)[:, :-2], out, outer=outer)
    A = A[:, :-2] if outer else A[:, :-2].T
    assert_close(gpu.xp.tril(out), np.tril(before + A @ A.T), dtype)


@pytest.mark.parametrize("length", [5000, 8192, 9001])
@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("strided", [False, True])
def test_syrk_of_a_long_sum(gpu, dtype, draw, length, outer, strided):
    A, before = draw(length, 3), draw(3, 3)
    stored = np.pad(A.T if outer else A, ((0, 0), (0, int(strided))))
    out = gpu.upload(np.pad(before, ((0, 0), (0, int(strided)))), dtype)[:, :3]
    gpu.syrk(gpu.upload(stored, dtype)[:, : length if outer else 3], out, outer=outer)
    assert_close(gpu.xp.tril(out), np.tril(before + A.T @ A), dtype)


@pytest.fixture
def syrk_shapes(emulated, monkeypatch):
    """The shape of the operand in each call of cuBLAS's syrk."""
    shapes, syrk = [], emulated.cupy.cublas.syrk

    def record(trans, a, **options):
        shapes.append(a.shape)
        return syrk(trans, a, **options)

    monkeypatch.setattr(emulated.cupy.cublas, "syrk", record)
    return shapes


def test_syrk_never_copies_a_whole_wide_matrix(syrk_shapes, dtype):
    gpu = get_backend(0)
    gpu.syrk(gpu.zeros((5, 5001), dtype)[:, :-1], gpu.zeros((5, 5), dtype), outer=True)
    assert syrk_shapes == [(5, 2048), (5, 2048), (5, 904)]


def test_syrk_batches_the_runs_of_a_narrow_block(syrk_shapes, dtype):
    gpu = get_backend(0)
    gpu.syrk(gpu.zeros((100 * 2048 + 7, 3), dtype), gpu.zeros((3, 3), dtype))
    assert syrk_shapes == [(7, 3)]


def test_rbf_centres_are_measured_once(gpu, draw):
    Z, nodes, H = layer(draw, "rbf", 5, 70, 9)
    nodes, products = gpu.load_nodes(nodes, "float64"), gpu.upload(Z @ nodes.matrix)
    for _ in range(2):
        squares = gpu.upload(np.sum(Z**2, axis=1))
        assert_close(gpu.activate(products.copy(), nodes, squares), H, "float64")
        nodes.matrix[...] = np.nan


def test_cholesky_reads_the_lower_triangle_of_a_corner(gpu, dtype, draw):
    root, diagonal = draw(9, 30), np.arange(8.0)
    stored = np.tril(root @ root.T) + np.triu(draw(9, 9), 1)
    on_gpu = gpu.upload(stored)
    factor = gpu.cholesky(on_gpu[:8, :8], diagonal, dtype)
    assert factor.dtype == dtype
    expected = np.linalg.cholesky(root[:8] @ root[:8].T + np.diag(diagonal))
    assert_close(gpu.xp.tril(factor), expected, dtype)
    assert_close(on_gpu, stored, dtype, ulps=0)


@pytest.mark.parametrize("corner", [2.0, np.nan, np.inf])
def test_cholesky_reports_failure(gpu, corner):
    A = gpu.upload(np.array([[1.0, 0.0], [corner, 1.0]]))
    assert gpu.cholesky(A, np.zeros(2), "float64") is None


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("n_vectors", [1, 4])
def test_solve_triangular(gpu, dtype, draw, transposed, n_vectors):
    factor, B = draw(9, 9) + 8 * np.eye(9), draw(n_vectors, 7)
    on_gpu = gpu.upload(B, dtype)
    X = gpu.solve_triangular(gpu.upload(factor, dtype)[:7, :7], on_gpu, transposed=transposed)
    expected = scipy.linalg.solve_triangular(factor[:7, :7], B.T, int(transposed), lower=True)
    assert X.flags.c_contiguous
    assert_close(X, expected.T, dtype)
    assert_close(on_gpu, B, dtype, ulps=0)


def test_eigh_reads_the_lower_triangle(gpu, dtype, draw):
    A = draw(9, 9)
    values, vectors = gpu.eigh(gpu.upload(A, dtype))
    assert vectors.flags.c_contiguous
    assert_close(values, np.linalg.eigvalsh(A, "L"), dtype)
    assert_close((vectors * values) @ vectors.T, np.tril(A) + np.tril(A, -1).T, dtype)


@pytest.mark.parametrize("shape", [(9, 7), (40, 5), (5, 40)])
def test_qr_and_svd(gpu, dtype, draw, shape):
    A = draw(*shape)
    R, (U, s, Vt) = gpu.qr(gpu.upload(A, dtype)), gpu.svd(gpu.upload(A, dtype))
    assert all(x.flags.c_contiguous for x in (R, U, Vt))
    assert_close(abs(R), np.abs(np.linalg.qr(A, "r")), dtype)
    assert_close(s, scipy.linalg.svdvals(A), dtype)
    assert_close((U * s) @ Vt, A, dtype)
    assert_close(U.T @ U, np.eye(min(shape)), dtype)


@pytest.mark.parametrize("method", ["eigh", "qr", "svd"])
def test_a_factorisation_of_nan_raises(gpu, method):
    with pytest.raises(np.linalg.LinAlgError):
        getattr(gpu, method)(gpu.upload(np.full((3, 3), np.nan)))


def test_clip(gpu, dtype):
    x = np.array([-2, 0.5, 3, np.nan], dtype)
    for low, high in [(0.0, None), (None, 1.0), (np.float64(0), np.float64(1)), (None, None)]:
        on_gpu = gpu.upload(x)
        clipped = gpu.xp.clip(on_gpu, min=low, max=high)
        assert clipped is not on_gpu
        assert clipped.dtype == dtype
        np.testing.assert_array_equal(clipped.get(), np.clip(x, low, high))


def test_the_hot_operations_never_wait_for_the_device(emulated):
    gpu = get_backend(0)
    all_operations(gpu, lambda i, x: gpu.upload(x))
    all_operations(gpu, lambda i, x: every_other(gpu, x))  # the portable versions
    assert emulated.launches
    assert (emulated.syncs, emulated.bytes_down) == (0, 0)


@pytest.mark.gpu
def test_a_matrix_of_more_than_2_to_the_31_entries(use_cupy):
    cupy, gpu = use_cupy("real"), get_backend(0)
    n_rows, n_nodes = 2_200_000, 1001
    if gpu.available_memory() < 5 * n_rows * n_nodes:
        pytest.skip("needs 11 GB of GPU memory")
    with gpu.active():
        nodes = gpu.load_nodes(
            node_arrays("relu", np.ones((1, n_nodes)), np.zeros(n_nodes)), "float32"
        )
        Z, H = (np.arange(n_rows) % 7)[:, None], gpu.empty((n_rows, n_nodes), "float32")
        gpu.features(gpu.upload(Z, "float32"), nodes, H)
        U, V = gpu.zeros((1, n_rows), "float32"), cupy.ones((1, n_nodes), "float32")
        gpu.sweep(H, V, U, gpu.zeros((1,), "float32"), None)
        np.testing.assert_array_equal(U.get(), n_nodes * Z.T)


@pytest.mark.parametrize("shape", series.SHAPES)
def test_convolve(gpu, shape):
    Z, lengths, filters = series.integer_problem(*shape)
    out, shift = gpu.zeros((len(Z), filters.size + 2), "float32"), np.arange(filters.size) % 3
    arguments = gpu.upload(Z), gpu.upload(lengths), gpu.load_filters(filters)
    gpu.convolve(*arguments, out[:, 1:-1], gpu.upload(shift, "float32"))
    expected = series.nodes_by_definition(Z, lengths, filters) - shift
    assert_close(out, np.pad(expected, [(0, 0), (1, 1)]), "float32")


def test_convolve_with_more_series_than_a_grid_takes(gpu):
    Z, lengths, filters = series.integer_problem([2, 5, 3], 1, [1], 7)
    out = gpu.empty((9000, 7), "float32")
    arguments = gpu.upload(np.tile(Z, (3000, 1))), gpu.upload(np.tile(lengths, 3000))
    gpu.convolve(*arguments, gpu.load_filters(filters), out)
    expected = series.nodes_by_definition(Z, lengths, filters)
    assert_close(out, np.tile(expected, (3000, 1)), "float32")
