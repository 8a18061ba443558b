"""The torch module that an export traces: from the plant's observations to the actions that the plant takes."""

import copy
import math
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_trust.core.masks import choice_sizes
from sb3_trust.deploy.export_network import Network
from sb3_trust.deploy.model_policy import ModelPolicy
from sb3_trust.envs.stages import Stage, Window
from sb3_trust.envs.widening import IMAGE_KEY, is_image
from sb3_trust.envs.wrapping import Wrapping
from sb3_trust.units.inputs import WHOLE, PolicyInputs, by_key

Parts = dict[str, th.Tensor]


class DeployedPolicy(nn.Module):
    """Takes a tensor for each part of the observation, and then one for each of ``others``.

    It returns the action, the parameters of its distribution if it samples, and the next state if it has one.
    """

    def __init__(self, policy: ModelPolicy, takes_masks: bool) -> None:
        super().__init__()
        self.network, self.inputs = Network(policy), policy.inputs
        self.wrapping = _wrapping_of(policy)
        self._stages = [_in_torch(stage, self.network.policy.device) for stage in self.wrapping.stages]
        self._state_sizes = [*(stage.state_size for stage in self._stages), self.network.state_size]
        self.state_size = sum(self._state_sizes)
        #: The shape and type of each input beside the observation.
        self.others: dict[str, tuple[tuple[int, ...], Any]] = {}
        if self.state_size:
            self.others["state"] = (self.state_size,), np.float32
        shape = self.wrapping.action_space.shape or ()
        self.others |= {name: (shape, np.float32) for stage in self._stages for name in stage.inputs}
        if takes_masks:
            self.others["action_masks"] = (sum(choice_sizes(self.wrapping.action_space)),), np.bool_

    @property
    def output_names(self) -> list[str]:
        return [*self.network.output_names, *["next_state"] * bool(self.state_size)]

    def forward(self, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        parts, flat_obs, shown = self.widened(*tensors)
        given = self._given(tensors)
        masks, recurrent = given.get("action_masks"), self._states(given)[-1]
        action, *parameters, recurrent = self.network(self.prepared(parts), masks, recurrent)
        for stage in sorted(self._stages, key=lambda stage: stage.turn):
            if stage.turn >= 0:
                action = stage.act(th, action.flatten(1), shown[stage.name]).reshape(action.shape)
        if not self.state_size:
            return action, *parameters
        taken = _flatten(self.wrapping.action_space, action)
        states = [stage.remember(th, flat_obs, taken, shown[stage.name]) for stage in self._stages if stage.state_size]
        return action, *parameters, th.cat([*states, *[recurrent] * (recurrent is not None)], dim=1)

    def widened(self, *tensors: th.Tensor) -> tuple[Parts, th.Tensor | None, Parts]:
        """The observation of the wrapped env, the plant's own as ``History`` keeps it, and what each wrapper adds."""
        space, given = self.wrapping.observation_space, self._given(tensors)
        parts, flat_obs, shown = dict(zip(by_key(space), tensors, strict=False)), None, {}
        if any(isinstance(stage, Window) for stage in self._stages):
            flat_obs = th.cat([_flatten(part, parts[key]) for key, part in by_key(space).items()], dim=1)
        if self._stages and WHOLE in parts:
            whole = parts[WHOLE]
            parts = {IMAGE_KEY: whole} if is_image(space) else {WHOLE: _flatten(space, whole, keeps_doubles=True)}
        flat = {name: tensor.flatten(1) for name, tensor in given.items()}
        for stage, state in zip(self._stages, self._states(given), strict=False):
            added = shown[stage.name] = stage.show(th, flat_obs, state, flat)
            if WHOLE in parts:
                parts[WHOLE] = th.cat([parts[WHOLE], added.to(parts[WHOLE].dtype)], dim=1)
            else:
                parts[stage.key] = added
        return parts, flat_obs, shown

    def prepared(self, parts: Parts) -> Any:
        """The observation that the network takes."""
        parts = {key: _prepare(key, part, self.inputs) for key, part in parts.items()}
        return parts.get(WHOLE, parts)

    def _given(self, tensors: tuple[th.Tensor, ...]) -> Parts:
        return dict(zip(self.others, tensors[len(tensors) - len(self.others) :], strict=True))

    def _states(self, given: Parts) -> list[Any]:
        """Each stage's part of the state, and then the network's."""
        ends = np.cumsum(self._state_sizes).tolist()
        sizes = zip(self._state_sizes, ends, strict=True)
        return [given["state"][:, end - size : end] if size else None for size, end in sizes]


def _wrapping_of(policy: ModelPolicy) -> Wrapping:
    """The plant as the file sees it. Without wrappers, that is the policy's own spaces before SB3 changed them."""
    inputs, space = policy.inputs, policy.observation_space
    assert space is not None and policy.action_space is not None
    if inputs.wrapping is not None:
        return Wrapping.from_json(inputs.wrapping)
    parts = by_key(space)
    for key, part in parts.items():
        if key in inputs.channels_last or key in inputs.dtypes:
            shape = (*part.shape[1:], part.shape[0]) if key in inputs.channels_last else part.shape
            dtype = np.dtype(inputs.dtypes.get(key, part.dtype))
            low, high = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            parts[key] = spaces.Box(low, high, shape, dtype.type)
    return Wrapping(parts[WHOLE] if WHOLE in parts else spaces.Dict(list(parts.items())), policy.action_space, [])


def _in_torch(stage: Stage, device: th.device) -> Stage:
    stage = copy.copy(stage)
    arrays = {name: value for name, value in vars(stage).items() if isinstance(value, np.ndarray)}
    vars(stage).update({name: th.tensor(array, device=device) for name, array in arrays.items()})
    return stage


def _flatten(space: spaces.Space, batch: th.Tensor, keeps_doubles: bool = False) -> th.Tensor:
    """Gymnasium's ``flatten`` for a batch, as float32."""
    rows = batch.reshape(-1, math.prod(space.shape or ()))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        columns = enumerate(choice_sizes(space))
        rows = th.cat([rows[:, i : i + 1] == th.arange(size, device=rows.device) for i, size in columns], dim=1)
    return rows if keeps_doubles and rows.dtype == th.float64 else rows.float()


def _prepare(key: str, part: th.Tensor, inputs: PolicyInputs) -> th.Tensor:
    """Do what ``VecTransposeImage`` and ``VecNormalize`` do."""
    if key in inputs.channels_last:
        part = part.permute(0, 3, 1, 2)
    if key not in inputs.statistics:
        return part
    part = part if part.dtype == th.float64 else part.float()
    mean, std = inputs.statistics[key]
    # VecNormalize works in float64, which not every runtime has. Two float32 terms keep a large mean as exact.
    rounded = mean.astype(np.float32)
    scaled = (part - part.new_tensor(rounded) - part.new_tensor(mean - rounded)) / part.new_tensor(std)
    return scaled.float().clamp(-inputs.clip, inputs.clip)
