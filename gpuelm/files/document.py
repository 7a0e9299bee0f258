"""A whole estimator as a document of the current format, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import TransformerMixin, is_regressor
from sklearn.frozen import FrozenEstimator

from gpuelm._checks import check_choice
from gpuelm._version import VERSION
from gpuelm.data import NO_TARGETS
from gpuelm.files import network, uncertainty
from gpuelm.files.container import ModelFileError
from gpuelm.files.record import Record
from gpuelm.files.streams import read_stream, write_stream
from gpuelm.files.values import read_value, write_value
from gpuelm.hidden.activations import KERNELS
from gpuelm.prediction.state import Fitted, FittedLayer, Grown
from gpuelm.training.models.streams.stream import Stream

_GROWING = ("GrowingELMRegressor", "GrowingELMClassifier")
_LAYERS = ("HiddenLayer", "SequenceLayer")
_COMMON = "estimator written_by parameters fitted_on inputs layer"
_OPTIONAL = "transform_output targets solution uncertainty importances background stream growth"
_SOLVERS = ("direct", "svd", "lanczos", "sketch")


def _write_parameter(value: Any, name: str) -> Any:
    """A fitted layer is stored as a document of its own."""
    value = value.estimator if isinstance(value, FrozenEstimator) else value
    if name == "init" and isinstance(getattr(value, "_state", None), FittedLayer):
        return {"layer": write_estimator(value, training_state=False)}
    return write_value(value, name)


def _read_parameter(parameters: Record, name: str, classes: Sequence[Any], device: str) -> Any:
    stored = parameters[name]
    if name == "init" and isinstance(stored, dict) and stored.keys() == {"layer"}:
        layers = [cls for cls in classes if cls.__name__ in _LAYERS]
        return read_estimator(stored["layer"], layers, device)
    return read_value(stored, parameters.path(name))


def write_estimator(estimator: Any, training_state: bool) -> network.Document:
    name = type(estimator).__name__
    if not type(estimator).__module__.startswith("gpuelm."):
        raise ModelFileError(
            f"its class, {name}, is not one of gpuelm's, and a model file holds no code. Use pickle"
        )
    training_state = check_choice("training_state", training_state, (True, False))
    state = estimator._fitted()
    parameters = estimator.get_params(deep=False)
    del parameters["device"]
    document = dict.fromkeys(f"{_COMMON} {_OPTIONAL}".split()) | {
        "estimator": name,
        "written_by": f"gpuelm {VERSION}",
        "parameters": {key: _write_parameter(value, key) for key, value in parameters.items()},
        "inputs": network.write_inputs(state.schema),
        "fitted_on": state.model.device,
        "layer": network.write_layer(state.model.layer),
    }
    if isinstance(estimator, TransformerMixin):
        output = getattr(estimator, "_sklearn_output_config", {}).get("transform")
        solution = None if isinstance(state, FittedLayer) else network.write_solution(state.model)
        return document | {"transform_output": output, "solution": solution}
    return document | {
        "targets": network.write_targets(state.schema.coding),
        "solution": network.write_solution(state.model),
        "uncertainty": uncertainty.write_uncertainty(state.uncertainty),
        "importances": state.importances,
        "background": uncertainty.write_background(state.background),
        "stream": write_stream(state) if training_state and isinstance(state, Stream) else None,
        "growth": _write_growth(state) if isinstance(state, Grown) else None,
    }


def read_estimator(document: Any, classes: Sequence[Any], device: str) -> Any:
    """The document's estimator, as an instance of the one of `classes` that it names."""
    root = Record(document, "", f"{_COMMON} {_OPTIONAL}")
    root.text("written_by")
    estimator = _construct(root, {cls.__name__: cls for cls in classes}, device)
    if isinstance(estimator, TransformerMixin):
        root.absent("targets", "uncertainty", "importances", "background", "stream", "growth")
        schema = network.read_schema(root, NO_TARGETS)
        layer = network.read_layer(root, schema)
        if root["estimator"] in _LAYERS:
            root.absent("solution")
            estimator._state = FittedLayer(schema, layer, network.read_device(root))
        else:
            decoder = network.read_solution(root, layer, layer.n_inputs, _SOLVERS)
            estimator._state = Fitted(schema, decoder, None, None)
        output = root.choice("transform_output", (None, "default", "pandas", "polars"))
        return estimator.set_output(transform=output)

    grows = root["estimator"] in _GROWING
    root.absent("transform_output", "stream" if grows else "growth")
    if "resumable" not in estimator.get_params():
        root.absent("stream")
    tasks = ("regression",) if is_regressor(estimator) else ("classes", "multilabel")
    coding = network.read_targets(root, tasks)
    schema = network.read_schema(root, coding)
    layer = network.read_layer(root, schema)
    is_kernel_layer = len(layer.groups) == 1 and layer.array_groups[0].activation in KERNELS
    if root["estimator"].startswith("Kernel") and not is_kernel_layer:
        root.refuse("layer", "must have one group of kernel nodes")
    solvers = ("greville",) if grows else _SOLVERS
    model = network.read_solution(root, layer, coding.n_outputs, solvers)
    importances = None
    if root.has("importances"):
        importances = root.array("importances", schema.n_features, at_least=0)
    calibrated = uncertainty.read_uncertainty(root, schema, layer)
    background = uncertainty.read_background(root, layer)
    fitted = Fitted(schema, model, calibrated, importances, background=background)
    if grows:
        estimator._state = _read_growth(root, fitted)
    else:
        estimator._state = read_stream(root, fitted, estimator) if root.has("stream") else fitted
    return estimator


def _construct(root: Record, classes: dict[str, Any], device: str) -> Any:
    """The unfitted estimator. A parameter added since the file was written takes its default."""
    cls = classes[root.choice("estimator", tuple(classes))]
    stored = root["parameters"]
    known = set(cls._get_param_names()) - {"device"}
    names = known.intersection(stored) if isinstance(stored, dict) else known
    parameters = root.child("parameters", " ".join(names))
    values = {
        name: _read_parameter(parameters, name, [*classes.values()], device) for name in names
    }
    estimator = cls(**values, device=device)
    try:
        estimator._resources()  # prediction uses these; the next fit checks the others
    except (ValueError, ArithmeticError) as error:
        root.refuse("parameters", f"is not valid ({error!s:.200})")
    return estimator


def _write_growth(grown: Grown) -> network.Document:
    return {
        "history": dict(grown.history),
        "order": grown.order,
        "charges": grown.selection_penalties,
        "seed": int(grown.seed),
        "next_place": int(grown.next_place),
    }


def _read_growth(root: Record, fitted: Fitted) -> Grown:
    growth = root.child("growth", "history order charges seed next_place")
    names = "n_hidden train_error loo_error seconds"
    if fitted.schema.coding.kind != "regression":
        names += " train_accuracy"
    history = growth.child("history", names)
    sizes = history.array("n_hidden", None, kinds="i", at_least=0)
    curves = {name: history.array(name, len(sizes), finite=False) for name in names.split()[1:]}
    n_nodes = fitted.model.layer.n_nodes
    order = growth.array("order", n_nodes, kinds="i")
    if not np.array_equal(np.sort(order), np.arange(n_nodes)):
        growth.refuse("order", "must name every node once")
    return Grown(
        **vars(fitted),
        history={"n_hidden": sizes, **curves},
        order=order,
        selection_penalties=growth.array("charges", n_nodes),
        seed=growth.integer("seed"),
        next_place=growth.integer("next_place", n_nodes),
    )
