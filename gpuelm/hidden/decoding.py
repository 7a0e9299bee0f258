"""From coded inputs back to a table, for an autoencoder's reconstructions."""

import numpy as np

from gpuelm.data import Schema
from gpuelm.hidden.coder import GAP, Coder


def decode_columns(inputs: np.ndarray, coder: Coder, schema: Schema) -> np.ndarray:
    """A table from its coded inputs, with each category's likeliest common level."""
    types, n = schema.types or {}, len(coder.quantities)
    table = np.full((len(inputs), schema.n_features), np.nan)
    table[:, coder.quantities] = inputs[:, :n]
    first = coder.rare_inputs.start - len(coder.indicators)
    for j in np.unique(coder.indicators):
        (inputs_of_j,) = np.nonzero(coder.indicators == j)
        levels = coder.levels[inputs_of_j][inputs[:, first + inputs_of_j].argmax(axis=1)]
        table[:, j] = np.where(levels == GAP, np.nan, levels)
    if all(column.kind in ("category", "empty") for column in types.values()):
        return table
    decoded = table.astype(object)
    for j, column in types.items():
        if column.kind == "text":
            texts = {code: text for text, code in column.levels.items()}
            decoded[:, j] = [texts.get(code) for code in table[:, j].tolist()]
        elif column.kind in ("time", "zoned", "duration"):
            unit = "m8[us]" if column.kind == "duration" else "M8[us]"
            decoded[:, j] = (1e6 * table[:, j]).astype(np.int64).astype(unit).tolist()
    return decoded
