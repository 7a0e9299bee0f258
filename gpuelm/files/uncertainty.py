"""The parts of a document that give probabilities, intervals and contributions."""

from dataclasses import replace

import numpy as np

from gpuelm.data import Coding, Schema
from gpuelm.files.network import Document, read_layer, write_layer
from gpuelm.files.record import Record
from gpuelm.hidden.layer import Layer
from gpuelm.prediction.network import Network
from gpuelm.prediction.spread import Noise, Spread
from gpuelm.prediction.state import Background, Uncertainty
from gpuelm.prediction.uncertainty import Calibration, Intervals

_SIDES = "lower", "upper"


def _write_map(calibration: Calibration) -> Document:
    return {"knots": calibration.knots, "slopes": calibration.slopes}


def _read_map(record: Record) -> Calibration:
    knots = record.ascending("knots", None)
    return Calibration(knots, record.array("slopes", len(knots) + 1, above=0))


def _read_calibration(calibration: Record, coding: Coding) -> Calibration:
    own: dict[int, Calibration] = {}
    for record in calibration.children("own", "class knots slopes"):
        k = record.integer("class")
        if k >= coding.n_outputs or k in own:
            record.refuse("class", "does not exist, or is named twice")
        own[k] = _read_map(record)
    if own and (coding.kind != "classes" or len(own) == coding.n_outputs):
        calibration.refuse("own", "needs other classes that exclude these")
    return replace(_read_map(calibration), own=own)


def _write_readout(network: Network) -> Document:
    return {"coef": network.coef, "intercept": network.intercept}


def _read_readout(record: Record, layer: Layer, n_outputs: int | None) -> Network:
    coef = record.array("coef", n_outputs, layer.n_columns)
    if not len(coef):
        record.refuse("coef", "is empty")
    return Network(layer, coef, record.array("intercept", len(coef)))


def _write_spread(spread: Spread) -> Document:
    document = _write_readout(spread.draws) | {"caps": spread.caps, "rates": spread.rates}
    if spread.noise is None:
        return document | {"noise": None}
    network, bounds = spread.noise.network, spread.noise.bounds
    noise = _write_readout(network) | {"layer": write_layer(network.layer), "bounds": bounds}
    return document | {"noise": noise}


def _read_spread(intervals: Record, schema: Schema, layer: Layer) -> Spread:
    spread, noise = intervals.child("spread", "coef intercept caps rates noise"), None
    K = schema.coding.n_outputs
    if spread.has("noise"):
        record = spread.child("noise", "layer coef intercept bounds")
        network = _read_readout(record, read_layer(record, schema), K)
        noise = Noise(network, record.array("bounds", 2, K))
    draws = _read_readout(spread, layer.nodes_alone(), None)
    caps, rates = spread.array("caps", K, above=0), spread.array("rates", K, layer.n_held)
    return Spread(noise, draws, caps, rates)


def write_uncertainty(uncertainty: Uncertainty) -> Document:
    if isinstance(uncertainty, Calibration):
        own = [{"class": k, **_write_map(each)} for k, each in uncertainty.own.items()]
        return _write_map(uncertainty) | {"own": own}
    sides = zip(_SIDES, uncertainty.sizes, uncertainty.quantiles, strict=True)
    ends = {side: {"sizes": sizes, "quantiles": quantiles} for side, sizes, quantiles in sides}
    spread = _write_spread(uncertainty.spread) if uncertainty.spread else None
    names = "centers", "levels", "n_errors"
    return {name: getattr(uncertainty, name) for name in names} | ends | {"spread": spread}


def read_uncertainty(root: Record, schema: Schema, layer: Layer) -> Uncertainty:
    coding = schema.coding
    if coding.kind != "regression":
        return _read_calibration(root.child("uncertainty", "knots slopes own"), coding)
    intervals = root.child("uncertainty", "centers levels lower upper n_errors spread")
    centers = intervals.ascending("centers", coding.n_outputs, None)
    levels = intervals.ascending("levels", None)
    sides = [intervals.child(side, "sizes quantiles") for side in _SIDES]
    sizes = [side.array("sizes", *centers.shape, at_least=0) for side in sides]
    shape = coding.n_outputs, len(levels)
    quantiles = [side.array("quantiles", *shape, at_least=0) for side in sides]
    n_errors = intervals.number("n_errors") if intervals.has("n_errors") else None
    spread = _read_spread(intervals, schema, layer) if intervals.has("spread") else None
    return Intervals(centers, np.stack(sizes), levels, np.stack(quantiles), n_errors, spread)


def write_background(background: Background | None) -> Document | None:
    if background is None:
        return None
    return {name: getattr(background, name) for name in ("points", "links", "effects")}


def read_background(root: Record, layer: Layer) -> Background | None:
    if layer.n_channels:
        root.absent("background")
    if not root.has("background"):
        return None
    background = root.child("background", "points links effects")
    points = background.array("points", None, layer.n_inputs)
    if not len(points):
        background.refuse("points", "is empty")
    links = background.array("links", layer.direct_links * layer.n_inputs)
    return Background(
        points, links, background.array("effects", len(layer.effects), layer.n_effects)
    )
