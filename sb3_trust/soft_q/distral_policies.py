"""The policy of DistralSoftQ, and the views of it that act as one task or as the distilled policy."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule

from sb3_trust.ops.observations import Obs
from sb3_trust.soft_q.networks import NumpyNetwork, StackedNetwork
from sb3_trust.soft_q.policies import ActsOnLogits, ArrayFunction, BaseSoftPolicy

__all__ = ["DistralCnnPolicy", "DistralMultiInputPolicy", "DistralPolicy"]


class DistralPolicy(BaseSoftPolicy):
    """One critic for each task, and the distilled policy π₀. Task i acts by softmax(α log π₀ + β Qᵢ).

    By itself it acts as the only task if there is one, and otherwise as the distilled policy.

    :param observation_space: Observation space
    :param action_space: Action space
    :param lr_schedule: Learning rate schedule
    :param n_tasks: Number of tasks. The algorithm sets it.
    :param kwargs: As for :class:`~sb3_trust.soft_q.SoftQPolicy`. In ``net_arch``, ``pi`` is the distilled policy.
        Every network has a features extractor of its own.
    """

    alpha: th.Tensor
    beta: th.Tensor
    #: (n_tasks, 1) factors on β, which make up for tasks whose rewards differ in size
    task_scales: th.Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Discrete,
        lr_schedule: Schedule,
        n_tasks: int = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)
        self.n_tasks = n_tasks
        self._build_critics(n_tasks, n_extractors=n_tasks)
        self.distilled = self._uniform_network()
        self.register_buffer("alpha", th.ones(()))
        self.register_buffer("beta", th.ones(()))
        self.register_buffer("task_scales", th.ones(n_tasks, 1))
        self._build_optimizer(lr_schedule)

    @property
    def _betas(self) -> th.Tensor:
        """(n_tasks, 1)"""
        return self.beta * self.task_scales

    def _start_from(self, prior: "DistralPolicy") -> None:
        """Copy another policy's distilled network."""
        for (name, ours), theirs in zip(
            self._distilled_settings().items(), prior._distilled_settings().values(), strict=True
        ):
            if ours != theirs:
                raise ValueError(
                    f"The prior has the {name} {theirs}, but this model has {ours}. They must be the same."
                )
        self.distilled.load_state_dict(prior.distilled.state_dict())

    def _distilled_settings(self) -> dict[str, Any]:
        names = (
            "observation_space",
            "action_space",
            "activation_fn",
            "features_extractor_class",
            "features_extractor_kwargs",
            "normalize_images",
        )
        return {name: getattr(self, name) for name in names} | {"net_arch": list(self.net_arch["pi"])}

    def trained_networks(self) -> list[StackedNetwork]:
        return [self.critic, self.distilled]

    def _distilled_logits(self, obs: Obs) -> th.Tensor:
        return self.distilled(self._preprocess(obs))[0]

    def q_values(self, obs: Obs, task: int) -> th.Tensor:
        """One task's (batch, n_actions) values, from tensors of observations."""
        return self.critic(self._preprocess(obs), member=task)[0]

    def _task_logits(self, obs: Obs, task: int) -> th.Tensor:
        return self.alpha * self._distilled_logits(obs) + self._betas[task] * self.q_values(obs, task)

    def logits(self, obs: Obs) -> th.Tensor:
        return self._task_logits(obs, 0) if self.n_tasks == 1 else self._distilled_logits(obs)

    def _rollout_logits(self, obs: Obs) -> th.Tensor:
        return self.alpha * self._distilled_logits(obs) + self._betas * self.critic(self._preprocess(obs))[:, 0]

    def _rollout_logits_in_numpy(self) -> ArrayFunction:
        distilled, critic = NumpyNetwork(self.distilled), NumpyNetwork(self.critic)
        return lambda features: (
            self.alpha.item() * distilled(features)[0] + self._betas.numpy() * critic(features)[:, 0]
        )

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | {"n_tasks": self.n_tasks}


class DistralCnnPolicy(DistralPolicy):
    """``DistralPolicy`` with SB3's ``NatureCNN``, for images."""

    _default_extractor = NatureCNN


class DistralMultiInputPolicy(DistralPolicy):
    """``DistralPolicy`` with SB3's ``CombinedExtractor``, for Dict observations."""

    _default_extractor = CombinedExtractor


@dataclass(frozen=True)
class PolicyView(ActsOnLogits):
    """Acts as one task of a live ``DistralPolicy`` or, where ``task`` is ``None``, as its distilled policy."""

    policy: DistralPolicy
    task: int | None
    #: The algorithm that trains the policy, for its env's normalisation and masks
    model: Any = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.task is not None and not (isinstance(self.task, Integral) and 0 <= self.task < self.policy.n_tasks):
            raise ValueError(f"task must be an integer from 0 to {self.policy.n_tasks - 1}, not {self.task!r}")

    def __getstate__(self) -> dict[str, Any]:
        # A copy that is sent elsewhere to act must not drag the envs and the replay buffer along.
        return vars(self) | {"model": None}

    @property
    def _reader(self) -> DistralPolicy:
        return self.policy

    def _predict_logits(self, obs: Obs) -> th.Tensor:
        if self.task is None:
            return self.policy._distilled_logits(obs)
        return self.policy._task_logits(obs, int(self.task))
