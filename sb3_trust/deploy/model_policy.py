"""A policy that acts through SB3's ``predict``."""

import hashlib
import inspect
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy

from sb3_trust.core.acting import Actor, noise_is_due
from sb3_trust.core.rollouts import env_actions
from sb3_trust.deploy.policy import Moment, Policy, asks_for_masks
from sb3_trust.envs.controller import reset_of
from sb3_trust.envs.wrapping import stages_in
from sb3_trust.fast.stock import actor_layers
from sb3_trust.ops.observations import index_obs
from sb3_trust.units.inputs import PolicyInputs, algorithm_of, inputs_of, layout


class ModelPolicy(Policy):
    """A model, its ``policy``, one of Distral's task policies, or anything else with ``predict``.

    :param tasks: for a multi-task model, the task that each env poses
    """

    def __init__(self, model: Any, deterministic: bool, tasks: Sequence[int] = ()) -> None:
        if isinstance(model, BasePolicy):
            model = algorithm_of(model)  # only the model knows the statistics and masks of its training
        self.source, self.deterministic, self._tasks = model, bool(deterministic), tasks
        self.inputs = inputs_of(model)
        #: The model that it belongs to, as far as that is known.
        self.algorithm = algorithm_of(model)
        # Any other object may do what it likes around a policy that it holds.
        is_known = isinstance(self.algorithm, BaseAlgorithm) or hasattr(model, "_predict_logits")
        network = getattr(model, "policy", model) if is_known else model
        #: SB3's policy within it, if it has one.
        self.network = network if isinstance(network, BasePolicy) else None
        if self.network is not None:
            self.observation_space, self.action_space = network.observation_space, network.action_space
        self.has_one_memory = self.network is None and reset_of(model) is not None
        # One of our models gets masks if it was trained with them. Any other gets them if it has the parameter.
        is_ours = hasattr(getattr(self.algorithm, "learner", self.algorithm), "use_masking")
        can_mask = not isinstance(self.action_space, spaces.Box) and asks_for_masks(model.predict)
        self.takes_masks = self.inputs.is_masked if is_ours else can_mask
        #: gSDE holds its noise for some steps. ``predict`` alone would keep one draw for ever, which is another policy.
        self.holds_noise = not deterministic and getattr(getattr(self.network, "actor", self.network), "use_sde", False)

    @property
    def limits(self) -> dict[str, float]:
        return dict(getattr(self.algorithm, "cost_limits", None) or {})

    def fingerprint(self, inputs: PolicyInputs) -> str | None:
        if self.network is None:
            return None
        facts = [inputs.state()["statistics"], inputs.clip, stages_in(inputs.wrapping), self.takes_masks]
        facts.append(str(getattr(self.source, "task", None)))
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
        for tensor in self.network.state_dict().values():
            digest.update(tensor.cpu().reshape(-1).view(th.uint8).numpy().tobytes())
        return digest.hexdigest()

    def start(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().start(observation_space, action_space)
        self._state, self._age, self._fast = None, 0, None
        if self._has_fast_route(observation_space):
            self.source.policy.set_training_mode(False)
            self._fast = Actor(self.source.policy, deterministic=bool(self.deterministic)), env_actions(self.source)

    def _has_fast_route(self, observation_space: spaces.Space) -> bool:
        """Whether the actor that collects rollouts in NumPy gives what ``predict`` would, at a fraction of its cost."""
        model, network = self.source, self.network
        if not (isinstance(model, BaseAlgorithm) and isinstance(network, ActorCriticPolicy)):
            return False
        return (
            getattr(model, "fast_path", True)
            and not network.use_sde
            # Only SB3's own `predict` is known to have no state.
            and getattr(network.predict, "__func__", None) is BasePolicy.predict
            and all(_is_the_librarys(owner.predict) for owner in (model, getattr(model, "learner", model)))
            and layout(network.observation_space) == layout(observation_space)
            and actor_layers(network) is not None
        )

    def _act(self, moment: Moment) -> np.ndarray:
        masks = moment.masks if self.takes_masks else None
        if self._fast is not None:
            return self._fast[1](self._fast[0](moment.obs, masks))
        if moment.starts[moment.rows[0]]:
            self._age = 0
            if self.has_one_memory:
                self.source.reset()
        if self.holds_noise and noise_is_due(self._age, getattr(self.algorithm, "sde_sample_freq", -1)):
            self.network.reset_noise(len(moment.starts))  # type: ignore[union-attr, operator]
        self._age += 1
        if not self._tasks:
            options = {"state": self._state, "episode_start": moment.starts}
            actions, self._state = self._predict(moment.obs, masks, **options)
            return actions
        rows = [slice(row, row + 1) for row in range(len(self._tasks))]
        return np.concatenate(
            [
                self._predict(index_obs(moment.obs, row), None if masks is None else masks[row], task=task)[0]
                for row, task in zip(rows, self._tasks, strict=True)
            ]
        )

    def _predict(self, obs: Any, masks: np.ndarray | None, **options: Any) -> tuple[np.ndarray, Any]:
        options |= {} if masks is None else {"action_masks": masks}
        return self.source.predict(obs, deterministic=self.deterministic, **options)


def _is_the_librarys(method: Any) -> bool:
    return inspect.ismethod(method) and method.__module__.startswith(("sb3_trust.", "stable_baselines3."))
