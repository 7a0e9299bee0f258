"""What a fitted estimator lets out, and what it refuses rather than answer wrongly."""

import numpy as np
import pandas as pd
import pytest

from gpuelm import ELMClassifier, ELMRegressor, GrowingELMRegressor, load
from gpuelm.linalg import sketch_lstsq
from tests.helpers import curved

X, y = curved(60)


@pytest.mark.parametrize(
    ("model", "targets", "names"),
    [
        (ELMRegressor(9), np.column_stack([y, y]), "coef_ intercept_ feature_names_in_"),
        (ELMClassifier(9), y > 0, "coef_ intercept_ classes_ selection_curve_"),
        (GrowingELMRegressor(9), y, "coef_ history_"),
    ],
)
def test_fitted_arrays_cannot_be_changed(model, targets, names):
    model.fit(pd.DataFrame(X, columns=list("abcd")), targets)
    for name in names.split():
        value = getattr(model, name)
        for array in value.values() if isinstance(value, dict) else [value]:
            with pytest.raises(ValueError, match="read-only"):
                array[...] = 0


@pytest.mark.parametrize(
    "parameters",
    [
        {"n_hidden": 100, "resumable": True},
        {"n_hidden": 59},
        {"n_hidden": 59, "solver": "svd", "rank": None},
    ],
)
def test_a_fit_that_knows_none_of_its_errors_gives_infinite_intervals(parameters, tmp_path):
    model = ELMRegressor(alpha=0, gain=4, direct_links=False, random_state=0, **parameters)
    model.fit(X, y).save(tmp_path / "model")
    for fitted in model, load(tmp_path / "model"):
        with pytest.warns(UserWarning, match="intervals are infinite"):
            lower, upper = fitted.predict_interval(X)
        assert (lower == -np.inf).all()
        assert (upper == np.inf).all()


@pytest.mark.parametrize(("model", "targets"), [(ELMRegressor(9), y), (ELMClassifier(9), y > 0)])
def test_score_takes_one_weight_for_all_rows(model, targets):
    assert model.fit(X, targets).score(X, targets, 2.0) == pytest.approx(model.score(X, targets))
    with pytest.raises(ValueError, match="sample_weight must be"):
        model.score(X, targets, -1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ELMRegressor(9, resumable=True, tol=0.1).fit(X, y), "tol=0.1.*resumable"),
        (lambda: ELMRegressor(9, max_iter=3).partial_fit(X, y), "max_iter=3.*partial_fit"),
        (lambda: ELMClassifier(9, class_weight={"1": 9}).fit(X, X > 0), "0 and 1, not '1'"),
        (lambda: sketch_lstsq(X, y, tol=5), "at most 1"),
    ],
)
def test_an_argument_that_would_be_ignored_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_stream_may_name_the_dtype_that_it_had():
    model = ELMRegressor(9).partial_fit(X, y)
    assert model.set_params(dtype="float64").partial_fit(X, y).dtype_ == "float64"
