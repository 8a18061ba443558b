"""The fast path. It knows networks and optimizers, and no algorithm."""

from sb3_trust.fast.network import Network
from sb3_trust.fast.numpy_mlp import NumpyMlp, feature_encoder
from sb3_trust.fast.optimizers import follow
from sb3_trust.fast.stack import StackedMlp
from sb3_trust.fast.stock import Layer, Watch, is_stock, only_flattens, stock_layers, unchanged

__all__ = [
    "Layer",
    "Network",
    "NumpyMlp",
    "StackedMlp",
    "Watch",
    "feature_encoder",
    "follow",
    "is_stock",
    "only_flattens",
    "stock_layers",
    "unchanged",
]
