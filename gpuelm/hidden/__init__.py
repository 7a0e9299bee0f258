"""The hidden layer: input scaling, drawing nodes, and the feature maps."""

from gpuelm.hidden.features import rbf_features, sigmoid_features

__all__ = ["rbf_features", "sigmoid_features"]
