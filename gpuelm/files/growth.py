"""The part of a document that holds a grown model's history, and lets ``warm_start`` go on."""

import numpy as np

from gpuelm.files.network import Document
from gpuelm.files.record import Record
from gpuelm.training.state import Fitted, Grown


def write_growth(grown: Grown) -> Document:
    return {
        "history": dict(grown.history),
        "order": grown.order,
        "charges": grown.selection_penalties,
        "seed": int(grown.seed),
        "next_place": int(grown.next_place),
    }


def read_growth(root: Record, fitted: Fitted) -> Grown:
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
    penalties, seed = growth.array("charges", n_nodes), growth.integer("seed")
    errors = {"n_hidden": sizes, **curves}
    record = errors, order, penalties, seed, growth.integer("next_place", n_nodes)
    return Grown(fitted.schema, fitted.model, fitted.uncertainty, *record)
