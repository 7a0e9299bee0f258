"""``gpuelm.merge``."""

from collections.abc import Iterable
from typing import Any

from sklearn.base import clone

from gpuelm.estimators.elm import OneSolve
from gpuelm.estimators.online import exact_stream
from gpuelm.hidden.comparison import are_equal, are_one_map
from gpuelm.training.models.streams.merging import merged_stream
from gpuelm.training.models.streams.stream import Stream


def _check_agreement(first: Stream, other: Stream, number: int) -> None:
    ours, theirs = first.schema, other.schema
    widths = (schema.n_channels or schema.n_features for schema in (ours, theirs))
    if not (are_equal(*widths) and are_equal(ours.names, theirs.names)):
        raise ValueError(f"Model {number} has other columns than model 0, so they cannot merge.")
    if (ours.coding.kind, ours.coding.shape) != (theirs.coding.kind, theirs.coding.shape):
        raise ValueError(
            f"Model {number} has other outputs than model 0: its rows of y have the shape "
            f"{theirs.coding.shape}, not {ours.coding.shape}. Fit them on the same targets."
        )
    if not (are_one_map(first.layer, other.layer) and are_equal(ours.types, theirs.types)):
        raise ValueError(
            f"Model {number} has another feature map than model 0. Fit one layer, and give it to "
            "every model as init=layer."
        )


def merge(models: Iterable[Any]) -> Any:
    """Return a new estimator, as if it had been fitted on the rows of all the `models`.

    They must be resumable or streamed, and share one feature map, as after ``init=layer``. Their
    classes may differ. The result has the first model's parameters, and is resumable. Its alpha,
    probabilities and intervals are chosen from the merged sample. No argument is changed.

    Examples
    --------
    >>> from gpuelm import ELMClassifier, HiddenLayer
    >>> X = np.arange(40.0)[:, None]
    >>> layer = HiddenLayer(20, random_state=0).fit(X)
    >>> low = ELMClassifier(init=layer).partial_fit(X[:20], ["low"] * 20)
    >>> high = ELMClassifier(init=layer).partial_fit(X[20:], ["high"] * 20)
    >>> merge([low, high]).predict([[3], [33]]).tolist()
    ['low', 'high']
    """
    models = list(models) if isinstance(models, Iterable) else []
    if not models:
        raise ValueError("merge takes a list of fitted models, with at least one in it.")
    for number, model in enumerate(models):
        if not isinstance(model, OneSolve) or type(model) is not type(models[0]):
            raise TypeError(
                "merge takes resumable models of one class, such as ELMClassifier, but model "
                f"{number} is of the class {type(model).__name__}."
            )
        if getattr(model, "class_weight", None) != getattr(models[0], "class_weight", None):
            raise ValueError(f"Model {number} has another class_weight than model 0. Use one.")
    streams = [exact_stream(model, "merge") for model in models]
    for number, stream in enumerate(streams):
        _check_agreement(streams[0], stream, number)
    given = models[0]._given_layer()
    is_current = given is not None and are_one_map(given._fitted().layer, streams[0].layer)
    result = clone(models[0]).set_params(resumable=True)
    result.init = given if is_current else models[0].hidden_layer_
    settings = result._settings(stream="merge").with_options(seed=streams[0].settings.options.seed)
    return result._keep(merged_stream(streams, settings))
