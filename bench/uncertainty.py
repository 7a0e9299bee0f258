"""Scores of probabilities and of intervals."""

import numpy as np


def calibration(probabilities, labels, n_bins=15):
    """The top label's expected calibration error, the log loss, and a constant's log loss.

    The constant gives every predicted class the test accuracy, and shares the rest equally.
    """
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    bins = np.minimum(confidence * n_bins, n_bins - 1).astype(int)
    accuracy = right.mean()
    constant = np.where(right, accuracy, (1 - accuracy) / (probabilities.shape[1] - 1))
    given = probabilities[np.arange(len(labels)), labels]
    return {
        "calibration_error": np.abs(np.bincount(bins, confidence - right)).sum() / len(labels),
        "log_loss": -np.log(np.maximum(given, 1e-15)).mean(),
        "constant_log_loss": -np.log(constant).mean(),
    }


def coverage(lower, upper, predicted, y):
    """The share of targets inside their intervals, in all and by fifths of the predictions."""
    inside = (lower <= y) & (y <= upper)
    fifths = np.array_split(inside[np.argsort(predicted)], 5)
    return {"coverage": inside.mean(), "fifths": [fifth.mean() for fifth in fifths]}
