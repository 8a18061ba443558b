"""Recognise stock MLPs, and run them through NumPy views of their live weights.

Recognition is by exact type, because a subclass or a hook can compute anything.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import nn

from sb3_trust.common.observations import Obs

Encoder = Callable[[Obs], np.ndarray]

ACTIVATIONS: dict[type[nn.Module] | None, Callable[[np.ndarray, np.ndarray], object]] = {
    nn.Tanh: np.tanh,
    nn.ReLU: lambda x, out: np.maximum(x, 0.0, out=out),
}


@dataclass(frozen=True)
class Layer:
    linear: nn.Linear
    #: ``nn.Tanh``, ``nn.ReLU`` or ``None``
    activation: type[nn.Module] | None = None


def has_hooks(module: nn.Module) -> bool:
    return any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in module.modules())


def stock_layers(modules: Iterable[nn.Module]) -> list[Layer] | None:
    """The layers of a chain of float32 ``Linear``, ``Tanh`` and ``ReLU`` modules on the CPU; else ``None``."""
    layers: list[Layer] = []
    for module in modules:
        if module._forward_hooks or module._forward_pre_hooks:
            return None
        if type(module) is nn.Linear and module.bias is not None:
            if not module.weight.is_cpu or module.weight.dtype != th.float32:
                return None
            layers.append(Layer(module))
        elif type(module) in ACTIVATIONS and layers and layers[-1].activation is None:
            layers[-1] = Layer(layers[-1].linear, type(module))
        else:
            return None
    return layers


def only_flattens(extractor: nn.Module) -> bool:
    """Whether a features extractor is one of SB3's that has no weights."""
    if type(extractor) is CombinedExtractor:
        return all(type(part) is nn.Flatten for part in extractor.extractors.values())
    return type(extractor) is FlattenExtractor


class NumpyMlp:
    """A chain of layers that follows in-place changes of the weights: optimizer steps and ``load_state_dict``.

    Build a new one after anything that replaces a parameter's storage, such as ``module.to``.
    """

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._layers = [
            (
                each.linear.weight.detach().numpy().T,
                each.linear.bias.detach().numpy()[None],
                ACTIVATIONS.get(each.activation),
            )
            for each in layers
        ]

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """(batch, n_inputs) float32 to (batch, n_outputs)."""
        for weight, bias, activate in self._layers:
            x = x.dot(weight)
            x += bias
            if activate is not None:
                activate(x, x)
        return x


def feature_encoder(space: spaces.Space, normalize_images: bool = True) -> Encoder:
    """What SB3's preprocessing and a flattening extractor make of a batch: (batch, n_features) float32."""
    if isinstance(space, spaces.Dict):
        parts = {key: feature_encoder(part, normalize_images) for key, part in space.spaces.items()}
        return lambda obs: np.concatenate([encode(obs[key]) for key, encode in parts.items()], axis=1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.atleast_1d(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        part_of_column = np.repeat(np.arange(len(sizes)), sizes)
        value_of_column = np.concatenate([np.arange(size) for size in sizes])

        def one_hot(obs: np.ndarray) -> np.ndarray:
            hot = obs.reshape(len(obs), -1)[:, part_of_column] == value_of_column
            if np.count_nonzero(hot) != obs.size:
                raise ValueError(f"The observation {obs} lies outside its space, {space}")
            return hot.astype(np.float32)

        return one_hot
    if normalize_images and is_image_space(space):
        return lambda obs: obs.reshape(len(obs), -1) / np.float32(255)
    return lambda obs: obs.reshape(len(obs), -1).astype(np.float32, copy=False)
