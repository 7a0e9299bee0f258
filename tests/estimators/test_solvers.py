"""Every solver against scikit-learn, LAPACK and brute force, on the same H."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse.linalg import lsqr
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import train_test_split

from gpuelm import ELMClassifier, ELMRegressor
from gpuelm.backend.devices import to_numpy
from tests.helpers import curved, fixed_layer, peak_bytes, real_data

RIDGE_SOLVERS = {
    "direct": {},
    "svd": {"rank": None},
    "lanczos": {"rank": None},
    "sketch": {"tol": 1e-24},
}
every_solver = pytest.mark.parametrize("solver", RIDGE_SOLVERS)


def exact(solver, **parameters):
    return ELMRegressor(solver=solver, random_state=0, **RIDGE_SOLVERS[solver], **parameters)


@every_solver
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("n_rows", [19, 30, 31, 700])
def test_weighted_ridge_with_several_outputs(solver, intercept, n_rows):
    X, y = curved(n_rows)
    Y = np.column_stack([y, 1000 + X[:, 2] ** 2])
    weight = 300 * np.random.default_rng(2).exponential(size=n_rows)
    layer, H = fixed_layer(4, 30)
    model = exact(solver, alpha=20, fit_intercept=intercept, **layer).fit(X, Y, weight)
    reference = Ridge(20, fit_intercept=intercept).fit(H(X), Y, weight)
    new = curved(50, seed=9)[0]
    assert_allclose(model.predict(new), reference.predict(H(new)), rtol=1e-10, atol=1e-8)
    assert_allclose(model.coef_, reference.coef_, rtol=1e-8, atol=1e-8)
    assert (model.solver_, model.alpha_, model.dtype_) == (solver, 20, "float64")


@every_solver
def test_on_each_backend(backend, solver):
    X, y = curved(301)
    layer, H = fixed_layer(4, 13)
    model = exact(solver, alpha=0.5, **layer).fit(backend.upload(X), backend.upload(y))
    predicted = model.predict(backend.upload(X))
    assert type(predicted) is type(backend.upload(X))
    assert isinstance(model.coef_, np.ndarray)
    assert_allclose(to_numpy(predicted), Ridge(0.5).fit(H(X), y).predict(H(X)), atol=1e-8)


@pytest.mark.parametrize(("solver", "n_rows"), [*((s, 400) for s in RIDGE_SOLVERS), ("direct", 12)])
@pytest.mark.long
def test_automatic_choices_on_each_backend_match_numpy(backend, solver, n_rows):
    X, y = curved(n_rows)
    options = {"rank": "gcv"} if solver == "lanczos" else {}
    models = [
        ELMClassifier(14, solver=solver, random_state=0, **options).fit(inputs, y > 0, 1 + y**2)
        for inputs in (backend.upload(X), X)
    ]
    assert_allclose(
        to_numpy(models[0].predict_proba(backend.upload(X))), models[1].predict_proba(X), atol=1e-5
    )


@every_solver
@pytest.mark.parametrize("n_rows", [8, 400])
def test_no_ridge_gives_the_minimum_norm_solution_when_singular(solver, n_rows):
    X, y = curved(n_rows)
    layer, H = fixed_layer(4, 12)
    twice = [*range(12), 0, 3]
    layer["init"] = {name: values[..., twice] for name, values in layer["init"].items()}
    X, y = np.vstack([X, X[:2]]), np.append(y, y[:2] + 1)
    model = exact(solver, alpha=0, fit_intercept=False, **layer).fit(X, y)
    assert_allclose(model.coef_, np.linalg.lstsq(H(X)[:, twice], y, rcond=None)[0], atol=1e-8)


@every_solver
@pytest.mark.parametrize("value", [0.0, 7.1])
def test_constant_target(solver, value):
    X, _ = curved(200)
    model = ELMRegressor(20, solver=solver, random_state=0).fit(X, np.full(200, value))
    assert_allclose(model.predict(5 * X), value, atol=1e-12)
    assert_allclose(model.predict_interval(X), value, atol=1e-12)


@every_solver
@pytest.mark.parametrize("n_rows", [1, 2, 3])
def test_a_handful_of_rows(solver, n_rows):
    X, y = curved(n_rows)
    model = ELMRegressor(20, solver=solver, random_state=0).fit(X, y)
    answer = model.predict_interval if n_rows > 1 else model.predict
    assert np.abs(answer(curved(9, seed=1)[0])).max() < 100
    assert np.abs(model.predict(X) - y).max() <= np.ptp(y) + 1e-9


@pytest.mark.parametrize("estimator", [ELMRegressor, ELMClassifier])
def test_integer_weights_equal_repeated_rows(estimator):
    X, y = curved(90)
    y = np.digitize(y, [-0.5, 0.5])
    counts = np.random.default_rng(3).integers(0, 4, 90)
    layer, _ = fixed_layer(4, 25)
    weighted = estimator(alpha=0.1, **layer).fit(X, y, counts)
    repeated = estimator(alpha=0.1, **layer).fit(X.repeat(counts, axis=0), y.repeat(counts))
    assert_allclose(weighted.coef_, repeated.coef_, atol=1e-9)
    assert_allclose(weighted.intercept_, repeated.intercept_, atol=1e-9)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 5.0}])
def test_classifier_is_a_ridge_classifier(n_classes, class_weight):
    X, y = curved(300)
    y = np.digitize(y, [-1, 0, 0.5][: n_classes - 1])
    layer, H = fixed_layer(4, 25)
    model = ELMClassifier(alpha=0.1, class_weight=class_weight, **layer).fit(X, y)
    reference = RidgeClassifier(0.1, class_weight=class_weight).fit(H(X), y)
    assert_allclose(model.coef_, np.atleast_2d(reference.coef_), atol=1e-8)
    assert np.array_equal(model.predict(X), reference.predict(H(X)))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("n_nodes", [10, 60])
def test_leave_one_out_curve_matches_brute_force(n_nodes, intercept):
    X, y = curved(35)
    y += 2 * X[:, 2]
    weight = 40 * np.random.default_rng(4).uniform(0.2, 2, 35)
    layer, features = fixed_layer(4, n_nodes)
    model = ELMRegressor(fit_intercept=intercept, **layer).fit(X, 5 * y, weight)
    curve, H = model.selection_curve_, features(X)
    assert model.alpha_ == curve["alpha"][np.argmin(curve["error"])]
    for i in np.flatnonzero((curve["alpha"] > 1e-3) & (curve["alpha"] < 1e4))[::5]:
        errors = []
        for row in range(35):
            rest = np.arange(35) != row
            fit = Ridge(curve["alpha"][i], fit_intercept=intercept).fit(
                H[rest], 5 * y[rest], weight[rest]
            )
            errors.append((fit.predict(H[[row]])[0] - 5 * y[row]) ** 2)
        assert curve["error"][i] == pytest.approx(np.average(errors, weights=weight), rel=1e-7)


@pytest.mark.parametrize("n_nodes", [10, 200])
def test_a_fixed_alpha_finds_the_same_errors_as_a_chosen_one(n_nodes):
    X, y = curved(150)
    layer = fixed_layer(4, n_nodes)[0] | {"random_state": 0}
    chosen = ELMRegressor(**layer).fit(X, y)
    fixed = ELMRegressor(alpha=chosen.alpha_, **layer).fit(X, y)
    assert fixed.selection_curve_ is None
    assert_allclose(fixed.predict_interval(X), chosen.predict_interval(X), atol=1e-7)


@pytest.mark.parametrize("solver", ["direct", "sketch"])
@pytest.mark.long
def test_alpha_chosen_on_a_sample_is_as_good_as_the_best(solver):
    (X, y), (new, truth) = curved(9000, noise=1), curved(5000, noise=0, seed=1)
    layer, H = fixed_layer(4, 300)
    model = ELMRegressor(solver=solver, random_state=0, **layer).fit(X, y)
    scores = [Ridge(alpha).fit(H(X), y).score(H(new), truth) for alpha in (1e-3, 1e-2, 0.1, 1)]
    assert model.score(new, truth) > max(scores) - 0.01


@pytest.mark.parametrize("rank", [1, 7, 500])
def test_truncated_svd(rank):
    X, y = curved(9000)
    layer, H = fixed_layer(4, 20)
    model = ELMRegressor(solver="svd", rank=rank, memory_limit="1MB", **layer).fit(X, y)
    U, s, Vt = np.linalg.svd(H(X) - H(X).mean(axis=0), full_matrices=False)
    assert model.rank_ == min(rank, 20)
    assert_allclose(model.coef_, (y @ U / s)[:rank] @ Vt[:rank], atol=1e-9)


@pytest.mark.parametrize("memory_limit", ["auto", "600kB"])
def test_lanczos_is_lsqr_on_the_centred_matrix(memory_limit):
    X, y = curved(3000)
    Y = np.column_stack([y, X[:, 0]])
    layer, H = fixed_layer(4, 40)
    model = ELMRegressor(solver="lanczos", rank=4, memory_limit=memory_limit, **layer).fit(X, Y)
    expected = [lsqr(H(X) - H(X).mean(axis=0), b - b.mean(), 0, 0, 0, 0, 4)[0] for b in Y.T]
    assert (model.rank_, model.n_iter_, model.alpha_) == (4, 4, 0)
    assert_allclose(model.coef_, expected, atol=1e-9)


@pytest.mark.parametrize("solver", ["svd", "lanczos"])
@pytest.mark.parametrize("rank", ["auto", "gcv"])
@pytest.mark.parametrize("n_rows", [400, 2600])
@pytest.mark.long
def test_a_chosen_rank_is_near_the_best_and_is_refitted_on_all_rows(solver, rank, n_rows):
    (X, y), (new, truth) = curved(n_rows, noise=0.7), curved(2000, noise=0.7, seed=1)
    layer, _ = fixed_layer(4, 200)

    def fit(rank):
        return ELMRegressor(solver=solver, rank=rank, random_state=0, **layer).fit(X, y)

    model = fit(rank)
    curve = model.selection_curve_
    assert model.rank_ == curve["rank"][np.argmin(curve["error"])]
    assert model.n_iter_ < 200
    assert_allclose(model.coef_, fit(model.rank_).coef_, atol=1e-6)
    assert model.score(new, truth) > max(fit(k).score(new, truth) for k in (10, 25, 60, 120)) - 0.05


@pytest.mark.parametrize("solver", ["sketch", "lanczos"])
def test_too_few_iterations_are_reported(solver):
    X, y = curved(5000)
    layer, H = fixed_layer(4, 60)
    options = {"tol": 1e-9} if solver == "sketch" else {}
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        model = ELMRegressor(
            solver=solver,
            alpha=0.1,
            max_iter=1,
            dtype="float32",
            random_state=0,
            **options,
            **layer,
        ).fit(X, y)
    if solver == "sketch":
        assert (model.solver_, model.dtype_) == ("direct", "float64")
        assert_allclose(model.predict(X), Ridge(0.1).fit(H(X), y).predict(H(X)), atol=1e-8)
    else:
        assert model.rank_ == 1


@pytest.mark.parametrize("solver", ["direct", "sketch", "lanczos"])
def test_float32_is_as_good_as_float64_on_noisy_data(solver):
    (X, y), (new, truth) = curved(6000, noise=0.5), curved(2000, seed=1)
    weight = 1e25 * (1 + X[:, 0] ** 2)
    scores = []
    for dtype in "float32", "float64":
        model = ELMRegressor(150, gain=2, solver=solver, dtype=dtype, random_state=0)
        scores.append(model.fit(X, y, weight).score(new, truth))
        assert (model.solver_, model.dtype_) == (solver, dtype)
    assert scores[0] > max(0.8, scores[1] - 0.003)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("solver", ["direct", "sketch", "lanczos"])
@pytest.mark.long
def test_automatic_dtype_is_float64_where_float32_would_cost_accuracy(solver):
    rng = np.random.default_rng(0)
    X = rng.uniform(-10, 10, (20_000, 1))
    y = np.sinc(X[:, 0] / np.pi)
    exact_fit, noisy_fit = (
        ELMRegressor(300, solver=solver, random_state=0).fit(
            X, y + noise * rng.standard_normal(len(y))
        )
        for noise in (0, 0.1)
    )
    assert (exact_fit.dtype_, noisy_fit.dtype_) == ("float64", "float32")
    assert np.abs(exact_fit.predict(X) - y).max() < 1e-5


@pytest.mark.parametrize(
    ("solver", "size"), [*((s, 6e6) for s in RIDGE_SOLVERS), ("sketch", 42e6), ("lanczos", 56e6)]
)
@pytest.mark.long
def test_memory_limit_holds_and_changes_nothing(solver, size):
    X, y = curved(40_000)
    layer, _ = fixed_layer(4, 120)  # H takes 38 MB
    options = {"rank": 9} if solver == "lanczos" else RIDGE_SOLVERS[solver]
    free, bound = (
        ELMRegressor(solver=solver, alpha=1, memory_limit=limit, random_state=0, **options, **layer)
        for limit in ("auto", size)
    )
    assert peak_bytes(lambda: bound.fit(X, y).predict(X)) < size
    assert_allclose(bound.predict(X), free.fit(X, y).predict(X), atol=1e-7)


@pytest.mark.long
def test_the_direct_solver_never_stores_the_hidden_matrix():
    X, y = curved(200_000)
    model = ELMRegressor(200, solver="direct", random_state=0)
    assert peak_bytes(lambda: model.fit(X, y).predict(X)) < 200_000 * 200 * 4 / 2


@pytest.mark.parametrize("name", ["abalone", "satimage", "california", "shuttle"])
@pytest.mark.long
def test_sketch_objective_on_real_data(name):
    X, _, y, _ = train_test_split(*real_data(name), train_size=0.8, random_state=0)
    y = y if name in ("abalone", "california") else y == y[0]
    common = {"alpha": 0.01, "init": "normal", "gain": 2, "direct_links": False, "random_state": 0}
    direct = ELMRegressor(400, solver="direct", dtype="float64", **common).fit(X, y)
    sketch = ELMRegressor(400, solver="sketch", dtype="float32", **common).fit(X, y)
    value = [np.sum((m.predict(X) - y) ** 2) + 0.01 * m.coef_ @ m.coef_ for m in (direct, sketch)]
    assert sketch.solver_ == "sketch"
    assert sketch.n_iter_ <= 25
    assert value[1] <= 1.001 * value[0]


@pytest.mark.parametrize("solver", ["direct", "sketch"])
def test_huge_columns_do_not_get_the_intercept_penalised(solver):
    X, y = curved(500)
    layer, _ = fixed_layer(4, 10)
    options = {"activation": "relu", "gain": 1e6, "alpha": 1e22, "dtype": "float32", **layer}
    options |= {"random_state": 0, **({"tol": 1e-6} if solver == "sketch" else {})}
    skewed = np.exp(y)
    assert_allclose(
        ELMRegressor(solver=solver, **options).fit(X, skewed).predict(X), skewed.mean(), rtol=1e-2
    )


@pytest.mark.parametrize(
    ("n_rows", "n_outputs", "rank", "size"), [(2000, 1, 330, 19e6), (12_000, 9, 12, 15e6)]
)
@pytest.mark.long
def test_lanczos_counts_its_steps_and_probed_rows_against_the_limit(n_rows, n_outputs, rank, size):
    X, y = curved(n_rows, noise=0)
    model = ELMRegressor(solver="lanczos", rank=rank, memory_limit=size, **fixed_layer(4, 400)[0])
    assert peak_bytes(lambda: model.fit(X, np.tile(y, (n_outputs, 1)).T)) < size
    assert model.n_iter_ == rank
