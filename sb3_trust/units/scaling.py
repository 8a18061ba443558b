"""``auto_scale``: learn the same whatever the units of the observations, actions and values.

Weights always stay in the env's raw units, so a policy keeps its class and keys, and predicts without any statistics.
The statistics decide only where the first layers start, and the coordinates in which the optimizers move them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import get_flattened_obs_dim, is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_trust._alerts import warn
from sb3_trust.ops.coordinates import Frame, at_input
from sb3_trust.ops.moments import Moments
from sb3_trust.ops.observations import Obs, concatenate_obs, count_obs

#: A feature may spread to this many times the scale for which its weights were made, which leaves room for the noise
#: of a measured scale. Beyond that the weights shrink in proportion, because they would saturate the layer. A robot's
#: joints, for example, move several times as far once it has learnt to walk.
_GROWTH = 1.25
#: Inputs of this size, or of its inverse, are worth a warning where they cannot be scaled.
_FAR_FROM_ONE = 30.0
_MOST_PENDING = 1024
#: A bound of this size stands for infinity.
UNBOUNDED = 1e18


class Scaled(NamedTuple):
    """A layer that reads observations, gives values or actions, or does both. It may be a ``StackedMlp``'s."""

    weight: th.Tensor
    bias: th.Tensor
    #: The features extractor whose output fills the layer's first inputs, if it reads observations.
    extractor: nn.Module | None = None
    #: The typical size of its outputs, which broadcasts to the bias. ``None`` for a hidden layer.
    unit: th.Tensor | float | None = None
    #: The space of the raw Box actions that fill its last inputs, if any do.
    actions: spaces.Box | None = None
    #: The same layer's weight and bias in target networks and running averages.
    followers: Sequence[tuple[th.Tensor, th.Tensor]] = ()


def box_scales(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The flat centre and half-width of a Box. They are 0 and 1 along an axis that is unbounded or has no width."""
    low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
    bounded = (low > -UNBOUNDED) & (high < UNBOUNDED) & (low < high)
    low, high = np.where(bounded, low, -1.0), np.where(bounded, high, 1.0)
    return (low + high) / 2, (high - low) / 2


class Scaling:
    """The statistics of a model's Box observations, and what they mean for its layers.

    A layer is *ours* while it holds what we initialised or trained. Only such layers are ever rescaled, so weights that
    a user has loaded keep their meaning.

    :param enabled: if not, only the layers' ``unit`` has an effect
    """

    def __init__(self, space: spaces.Space, enabled: bool) -> None:
        parts = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        self._parts: dict[Any, Any] = dict(parts)
        self._keys: list[Any] = [key for key, part in parts.items() if enabled and _is_scalable(part)]
        self._enabled = enabled
        #: What SB3 divides the observations by before a network sees them.
        self._divisor = 1.0
        #: The inverse scale of a Discrete observation's one-hot features, once they are standardised.
        self._one_hot_gain = 1.0
        self._moments: Moments | None = None
        #: The scale of each feature for which our layers' weights stand.
        self._anchors = np.zeros(0)
        #: A checksum of each layer as we left it, or ``None`` once it is the user's.
        self._marks: list[float | None] | None = None
        self._is_training = self._has_warned = False
        #: Observations that have had no effect yet: the newest as they came, and the others summed up.
        self._pending: list[Obs] = []
        self._gathered: Moments | None = None
        self._inputs: dict[Any, tuple[Any, th.Tensor, th.Tensor] | None] = {}

    @th.no_grad()
    def standardize_one_hot(self, layers: Sequence[Scaled]) -> None:
        """Scale a Discrete observation for these new layers. Each of its n features has a deviation of about 1/√n.

        Unscaled, hundreds of states start almost alike, and a critic moves all their values together.
        """
        if self._enabled and isinstance(space := self._parts.get(None), spaces.Discrete):
            self._one_hot_gain = float(np.sqrt(space.n))
            for layer in (each for each in layers if type(each.extractor) is FlattenExtractor):
                for weight, _ in [(layer.weight, layer.bias), *layer.followers]:
                    weight *= self._one_hot_gain

    def claim(self, layers: Sequence[Scaled], normalize_images: bool) -> None:
        """Take newly built layers as ours."""
        self._marks = [_checksum(layer) for layer in layers]
        # To an MLP, an image is a vector like any other. Small grids of codes often pass for images.
        flattens = bool(layers) and type(layers[0].extractor) is FlattenExtractor
        if self._enabled and flattens and None in self._parts and is_image_space(self._parts[None]):
            self._keys, self._divisor = [None], 255.0 if normalize_images else 1.0

    def resume(self, layers: Sequence[Scaled], normalizer: VecNormalize | None) -> None:
        """Training starts: let go of the layers that the user has changed, and of what a ``VecNormalize`` scales."""
        self._check_marks(layers)
        self._is_training = True
        if normalizer is not None and normalizer.norm_obs and self._moments is None:
            scaled: list[Any] = normalizer.norm_obs_keys or self._keys
            self._keys = [key for key in self._keys if key not in scaled]

    def pause(self, layers: Sequence[Scaled]) -> None:
        self._gather()
        self._marks, self._is_training = self._present_marks(layers), False

    @property
    def is_waiting(self) -> bool:
        """Whether there are observations to scale, and no statistics yet."""
        return self._moments is None and bool(self._keys)

    def hides(self, layers: Sequence[Scaled]) -> bool:
        """Whether the acting network is waiting for its first statistics, and so cannot read raw observations yet."""
        if not (self.is_waiting and self._marks and layers and self._columns(layers[0].extractor) is not None):
            return False
        return self._is_ours(layers[0], 0) and self._marks[0] == _checksum(layers[0])

    def blank(self, obs: Obs) -> Obs:
        """The observations with 0 for each feature that is scaled, which is what their mean will look like."""
        if isinstance(obs, dict):
            return obs | {key: np.zeros_like(obs[key]) for key in self._keys}
        return np.zeros_like(obs)

    def note(self, obs: Obs) -> None:
        """Keep a batch of observations, which must not change afterwards, for the next ``update``."""
        if self._keys:
            self._pending.append({key: obs[key] for key in self._keys} if isinstance(obs, dict) else obs)

    @property
    def is_due(self) -> bool:
        """Whether enough observations are waiting. The statistics change ever more slowly, so updates grow rarer."""
        count = len(self._pending) * count_obs(self._pending[0]) if self._pending else 0
        count += 0 if self._gathered is None else self._gathered.size
        return count >= (1 if self._moments is None else min(self._moments.size / 16, _MOST_PENDING))

    def _gather(self) -> None:
        if self._pending:
            new, self._pending = self._moments_of(concatenate_obs(self._pending)), []
            self._gathered = new if self._gathered is None else self._gathered.merged(new)

    def update(self, layers: Sequence[Scaled]) -> None:
        """Take in the noted observations. The first ones set our layers, and later ones leave their function alone."""
        self._gather()
        new, old, self._gathered = self._gathered, self._moments, None
        if new is None:
            return
        if old is None:
            self._check_marks(layers)
            self._moments, self._anchors = new, new.scale
            self._rescale(layers, _inverse(new.scale), new.mean, is_first=True)
        else:
            self._moments = old.merged(new)
            scale, before = self._moments.scale, self._anchors
            self._anchors = np.where(before > 0, np.maximum(before, scale / _GROWTH), scale)
            factors = np.where(before > 0, before * _inverse(self._anchors), 1.0)
            if (factors < 1 - 1e-6).any():
                self._rescale(layers, factors, old.mean, is_first=False)
        self._inputs.clear()
        self._warn_if_unscaled(layers)

    def refit(self, obs: Obs) -> None:
        """Forget all observations but these, except of a feature that is constant in them. No weight changes."""
        if (old := self._moments) is not None:
            new = self._moments_of(obs)
            arrays = (np.where(new.scale > 0, *pair) for pair in zip(new[1:], old[1:], strict=True))
            self._moments = Moments(new.size, *arrays)
            self._inputs.clear()

    def _moments_of(self, obs: Obs) -> Moments:
        parts = [obs[key] for key in self._keys] if isinstance(obs, dict) else [obs]
        return Moments.of(np.hstack([part.reshape(len(part), -1) for part in parts]) / self._divisor)

    def frames(self, layers: Sequence[Scaled]) -> list[Frame]:
        """The coordinates in which to train each layer. They hold until the next ``update`` or callback."""
        frames = []
        for layer in layers:
            weight, bias, unit = layer.weight, layer.bias, layer.unit
            gain: th.Tensor | float = 1.0
            center = None
            if unit is not None:
                unit = th.as_tensor(unit, dtype=weight.dtype)  # torch multiplies by a tensor faster than by a number
                gain = unit.unsqueeze(-1) if unit.ndim and weight.ndim == 2 else unit
            if (inputs := self._input_statistics(layer)) is not None:
                # Centring moves the weight and the bias together, which would undo a user's freezing or masking of one.
                center, inverse = inputs[:2] if is_free(weight) and is_free(bias) else (None, inputs[2])
                gain = inverse if unit is None else gain * inverse
            if weight.requires_grad and (inputs is not None or unit is not None):
                frames.append(Frame(weight, bias, gain, unit, center))
        return frames

    def state(self, layers: Sequence[Scaled]) -> dict[str, Any]:
        moments = [each and each.to_lists() for each in (self._moments, self._gathered)]
        marks = self._present_marks(layers)
        state = {"keys": self._keys, "moments": moments, "anchors": self._anchors.tolist(), "marks": marks}
        return state | {"one_hot_gain": self._one_hot_gain}

    def restore(self, state: dict[str, Any]) -> None:
        self._marks, self._one_hot_gain = state["marks"], state.get("one_hot_gain", 1.0)
        if self._keys and any(state["moments"]):
            self._keys, self._anchors = state["keys"], np.array(state["anchors"])
            self._moments, self._gathered = (each and Moments.from_lists(each) for each in state["moments"])

    def _is_ours(self, layer: Scaled, index: int) -> bool:
        marks = self._marks or ()
        return index < len(marks) and marks[index] is not None and is_free(layer.weight) and is_free(layer.bias)

    def _check_marks(self, layers: Sequence[Scaled]) -> None:
        pairs = zip(self._marks or (), layers, strict=False)
        self._marks = [mark if mark == _checksum(layer) else None for mark, layer in pairs]

    def _present_marks(self, layers: Sequence[Scaled]) -> list[float | None] | None:
        if not self._is_training or self._moments is None:
            return self._marks
        return [_checksum(layer) if self._is_ours(layer, index) else None for index, layer in enumerate(layers)]

    def _columns(self, extractor: nn.Module | None) -> np.ndarray | None:
        """Where the scaled features lie in an extractor's output, or ``None`` if they do not pass through it."""
        if type(extractor) is FlattenExtractor and self._keys == [None]:
            return np.arange(extractor.features_dim)
        if type(extractor) is not CombinedExtractor or not self._keys:
            return None
        columns, start = {}, 0
        for key, part in extractor.extractors.items():
            flat = type(part) is nn.Flatten
            width: Any = get_flattened_obs_dim(self._parts[key]) if flat else getattr(part, "features_dim", None)
            if width is None or (key in self._keys and not flat):
                return None
            columns[key], start = np.arange(start, start + width), start + width
        return np.concatenate([columns[key] for key in self._keys])

    def _spread(self, layer: Scaled, values: np.ndarray | None, others: float, of_actions: Any = None) -> th.Tensor:
        """A value for each of a layer's inputs, which broadcasts to its weight."""
        stacked = layer.weight.ndim == 3
        row = np.full(layer.weight.shape[-2 if stacked else -1], others, np.float64)
        if values is not None:
            row[self._columns(layer.extractor)] = values
        if of_actions is not None:
            row[-len(of_actions) :] = of_actions
        return th.as_tensor(row[:, None] if stacked else row, dtype=layer.weight.dtype).to(layer.weight.device)

    def _input_statistics(self, layer: Scaled) -> tuple[Any, th.Tensor, th.Tensor] | None:
        """Each input's mean, its inverse scale about the mean, and its inverse scale about 0."""
        if layer.extractor is None and layer.actions is None:
            return None
        if self._one_hot_gain != 1 and type(layer.extractor) is FlattenExtractor:
            # Centred, every step would move the weights of all states.
            return None, (gain := th.tensor(self._one_hot_gain)), gain
        weight = layer.weight
        key = (id(layer.extractor), layer.actions is None, weight.shape, weight.dtype, weight.device)
        if key not in self._inputs:
            moments = None if self._columns(layer.extractor) is None else self._moments
            mean, scale = (np.zeros(0), np.zeros(0)) if moments is None else (moments.mean, moments.scale)
            middle, half = (np.zeros(0), np.zeros(0)) if layer.actions is None else box_scales(layer.actions)
            triples = [
                (mean, 0.0, middle),
                (_inverse(scale), 1.0, _inverse(half)),
                (_inverse(np.hypot(mean, scale)), 1.0, _inverse(np.hypot(middle, half))),
            ]
            spread = [self._spread(layer, a if len(a) else None, b, c if len(c) else None) for a, b, c in triples]
            self._inputs[key] = (spread[0], spread[1], spread[2]) if len(mean) or len(middle) else None
        return self._inputs[key]

    @th.no_grad()
    def _rescale(self, layers: Sequence[Scaled], factors: np.ndarray, mean: np.ndarray, is_first: bool) -> None:
        """Multiply our weights by a factor for each feature, and keep each layer's output at the mean.

        New weights were drawn for a mean of 0, so it is their output at 0 that moves to the mean.
        """
        for index, layer in enumerate(layers):
            if self._columns(layer.extractor) is None or not self._is_ours(layer, index):
                continue
            factor, center = self._spread(layer, factors, 1.0), self._spread(layer, mean, 0.0)
            for weight, bias in [(layer.weight, layer.bias), *layer.followers]:
                if not is_first:
                    bias += at_input(weight.ndim, weight, center)
                elif layer.unit is None and not factor.any():
                    # With no weights and no bias, the layer's outputs would all be 0, and nothing above it could learn.
                    bias += at_input(weight.ndim, weight, factor + 1)
                weight *= factor
                bias -= at_input(weight.ndim, weight, center)

    def _warn_if_unscaled(self, layers: Sequence[Scaled]) -> None:
        assert self._moments is not None
        if self._has_warned or any(self._columns(layer.extractor) is not None for layer in layers):
            return
        largest = float(self._moments.root_mean_square.max())
        if largest > _FAR_FROM_ONE or 0 < largest < 1 / _FAR_FROM_ONE:
            self._has_warned = True
            warn(
                f"The observations have a size of about {largest:.3g}, but auto_scale cannot scale the inputs of a "
                "custom features extractor or network, so learning may fail. Wrap the env in VecNormalize, or bring "
                "the observations near 1 yourself. If the network already does so, pass auto_scale=False.",
            )


def _is_scalable(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and not is_image_space(space)


def is_free(weight: th.Tensor) -> bool:
    """Whether we may set it outside a gradient step: the user has neither frozen it nor hooked its gradient."""
    return weight.requires_grad and not weight._backward_hooks


def _checksum(layer: Scaled) -> float:
    return float(layer.weight.numpy(force=True).sum(dtype=np.float64))


def _inverse(values: np.ndarray) -> np.ndarray:
    return np.divide(1.0, values, out=np.zeros_like(values), where=values > 0)
