import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from gpuelm import HiddenLayer
from gpuelm.hidden import rbf_features, sigmoid_features

rng = np.random.default_rng(0)
X, WEIGHTS, BIAS = rng.standard_normal((131, 5)), rng.standard_normal((5, 37)), rng.random(37) + 1
ADDITIVE = {"sigmoid": expit, "tanh": np.tanh, "relu": lambda z: np.maximum(z, 0), "sine": np.sin}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("float64", 1e-12)])
def test_feature_maps_on_each_backend(backend, dtype, tolerance):
    inputs = backend.upload(X, dtype)
    for H, expected in (
        (
            sigmoid_features(inputs, 3 * WEIGHTS, backend.upload(BIAS)),
            expit(3 * X @ WEIGHTS + BIAS),
        ),
        (rbf_features(inputs, WEIGHTS.T, BIAS), np.exp(-((cdist(X, WEIGHTS.T) / BIAS) ** 2))),
    ):
        assert (type(H), H.dtype) == (type(inputs), inputs.dtype)
        assert_allclose(backend.to_host(H), expected, rtol=tolerance)


def test_many_rows_on_several_threads():
    inputs = np.tile(X, (300, 1))
    assert_allclose(sigmoid_features(inputs, WEIGHTS, BIAS), expit(inputs @ WEIGHTS + BIAS))


def test_saturation_is_silent():
    H = sigmoid_features(np.float32([[1e30], [-1e30]]), [[1.0, -1.0]], [0, 0])
    assert H.tolist() == [[1, 0], [0, 1]]


def test_rbf_nodes_far_from_the_origin():
    H = rbf_features(X + 1e9, WEIGHTS.T + 1e9, 2)
    assert_allclose(H, np.exp(-(cdist(X, WEIGHTS.T) ** 2) / 4), atol=1e-6)


def soft_clip(z):
    return z / np.sqrt(1 + (z / 3) ** 2)


@pytest.mark.parametrize("activation", ADDITIVE)
@pytest.mark.parametrize(
    ("scaling", "scale", "clip"),
    [
        ("robust", lambda X: 1.349 * RobustScaler().fit_transform(X), soft_clip),
        ("standard", StandardScaler().fit_transform, np.asarray),
        ("minmax", MinMaxScaler((-1, 1)).fit_transform, np.asarray),
        (None, np.asarray, np.asarray),
    ],
)
def test_given_nodes_act_on_the_scaled_inputs(activation, scaling, scale, clip):
    raw, init = 7 * X + 3, {"weights": WEIGHTS, "bias": BIAS}
    layer = HiddenLayer(
        activation=activation, init=init, gain=0.5, scaling=scaling, direct_links=True
    )
    nodes = ADDITIVE[activation]((clip(scale(raw)) @ WEIGHTS + BIAS) / 2)
    assert_allclose(layer.fit_transform(raw), np.hstack([nodes, scale(raw)]), atol=1e-12)


def test_gain_divides_rbf_widths():
    layer = HiddenLayer(
        activation="rbf", init={"centers": X[:9], "widths": 6}, gain=2, scaling=None
    )
    assert_allclose(layer.fit_transform(X), np.exp(-(cdist(X, X[:9]) ** 2) / 9), atol=1e-14)


def test_uniform_nodes_are_the_papers():
    layer = HiddenLayer(4000, activation="tanh", init="uniform", scaling=None, random_state=0).fit(
        X + 5
    )
    at_axes = np.arctanh(layer.transform(np.vstack([np.zeros(5), np.eye(5)])))
    for values in (at_axes[0], *(at_axes[1:] - at_axes[0])):
        assert_allclose(np.quantile(values, [0, 0.25, 0.5, 1]), [-1, -0.5, 0, 1], atol=0.06)


def test_the_gain_of_normal_nodes_is_the_spread_of_their_arguments():
    layer = HiddenLayer(500, activation="tanh", init="normal", gain=0.7, random_state=0)
    assert np.median(np.arctanh(layer.fit_transform(X)).std(axis=0)) == pytest.approx(0.7, rel=0.05)


def test_pair_nodes_switch_where_the_target_does():
    line = np.linspace(0, 1, 400)[:, None]
    crossings = {}
    for init in "pairs", "normal":
        H = HiddenLayer(300, init=init, gain=4, random_state=0).fit_transform(
            line, line[:, 0] > 0.7
        )
        crossings[init] = np.median(np.abs(line[np.abs(H - 0.5).argmin(axis=0), 0] - 0.7))
    assert crossings["pairs"] < 0.7 * crossings["normal"]


def test_mixed_activations_share_the_nodes():
    H = HiddenLayer(11, activation=("relu", "sine"), gain=3, random_state=0).fit_transform(X)
    assert ((H == 0).any(axis=0) & (H >= 0).all(axis=0)).tolist() == [True] * 6 + [False] * 5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sigmoid_features(X[:, :3], WEIGHTS, BIAS), "3 features, but the weights have 5"),
        (lambda: sigmoid_features(X * [1, np.nan, 1, 1, 1], WEIGHTS, BIAS), "NaN in column 1"),
        (lambda: sigmoid_features(X, WEIGHTS * np.inf, BIAS), "weights contains NaN or infinity"),
        (lambda: rbf_features(X, WEIGHTS.T, 0), "above 0"),
        (lambda: HiddenLayer(init="adaptive").fit(X), "needs targets"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_narrow_rbf_nodes_far_apart_in_float32():
    centers = 1000 * np.random.default_rng(0).random((20, 2))
    inputs = (centers + 0.3).astype("float32")
    H = rbf_features(inputs, centers, 1)
    assert H.dtype == np.float32
    assert_allclose(H, np.exp(-(cdist(inputs, centers) ** 2)), atol=1e-6)


def test_columns_of_very_different_sizes():
    assert_allclose(sigmoid_features([[1, 1e20]], [[1], [1e-20]], [0]), expit(2))
