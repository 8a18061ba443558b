"""Soft Q Imitation Learning (Reddy et al. 2020)."""

from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.core.constructors import arguments
from sb3_trust.core.hyperparameters import integer
from sb3_trust.core.replay import ReplayBatch
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.imitation.adversarial.host import LearnerHost
from sb3_trust.imitation.adversarial.learners import OFF_POLICY, off_policy_defaults, sac_for
from sb3_trust.imitation.adversarial.likelihood import entropy_bonus
from sb3_trust.imitation.adversarial.replay import single_steps
from sb3_trust.imitation.adversarial.steps import usable_rows
from sb3_trust.ops.imitation_rewards import absorbing_value
from sb3_trust.ops.observations import Obs
from sb3_trust.soft_q import SoftQ

#: Gradient steps between two estimates of the learner's entropy bonus.
_REFRESH_INTERVAL = 64


class SQIL(LearnerHost):
    """Soft Q Imitation Learning: off-policy RL in which the expert's steps have reward 1, and all others 0.

    Paper: https://arxiv.org/abs/1905.11108

    The arguments from ``learning_rate`` to ``ent_coef`` are the learner's, and ``None`` leaves one at its default.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, or a policy class of the learner
    :param env: the env to learn in, or its id. Its reward is only logged.
    :param demonstrations: whatever :func:`sb3_trust.demos.load_demonstrations` takes; needed by the time it learns
    :param learner: by default ``SoftQ`` for Discrete actions and this package's ``SAC`` for Box actions. It may
        also be ``DiscreteSAC``, SB3's ``SAC``, or a subclass of any of them.
    :param learner_kwargs: further arguments of the learner
    :param absorbing_states: whether a terminal step goes on earning its reward for ever. Without it, rewards that are
        never negative always favour a longer episode.
    :param learning_rate: a number, or a function of the progress remaining
    :param buffer_size: transitions of its own that the replay buffer holds
    :param learning_starts: steps of random actions before learning starts
    :param batch_size: transitions in a gradient step, half of them the expert's
    :param tau: how far each Polyak update moves the target critics
    :param gamma: discount factor; by default 0.95
    :param train_freq: steps of each env between updates, or a tuple such as ``(2, "episode")``
    :param gradient_steps: gradient steps in each update
    :param optimize_memory_usage: whether to store each observation once
    :param ent_coef: the temperature
    :param auto_scale: whether learning is made independent of the units of observations and actions
    :param use_masking: whether the learner follows the env's action masks, if not its default
    :param fast_path: whether stock MLPs on the CPU act through NumPy, and Adam is fused. The algorithm is the same.
    :param stats_window_size: episodes over which the logged return is averaged
    :param tensorboard_log: the folder for TensorBoard's logs, or None
    :param policy_kwargs: further arguments for the learner's policy
    :param verbose: 0 prints nothing, 1 prints progress, 2 prints debug messages
    :param seed: seeds the random generators
    :param device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU where there is one
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = SoftQ.policy_aliases
    _learners = OFF_POLICY
    _action_spaces = (spaces.Discrete, spaces.Box)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        demonstrations: Any = None,
        learner: type[BaseAlgorithm] | None = None,
        learner_kwargs: dict[str, Any] | None = None,
        *,
        absorbing_states: bool = True,
        learning_rate: float | Schedule | None = None,
        buffer_size: int | None = None,
        learning_starts: int | None = None,
        batch_size: int | None = None,
        tau: float | None = None,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        optimize_memory_usage: bool | None = None,
        ent_coef: float | str | None = None,
        auto_scale: bool = True,
        use_masking: bool | None = None,
        fast_path: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(**arguments(locals(), without=("_init_setup_model",)))
        self._absorbing_bonus = 0.0
        self._n_batches = 0
        if _init_setup_model:
            self._setup_model()

    def _choose_learner(self) -> type[BaseAlgorithm]:
        return SoftQ if isinstance(self.action_space, spaces.Discrete) else sac_for(self.policy_class)

    def _learner_defaults(self, learner_class: type[BaseAlgorithm]) -> dict[str, Any]:
        temperature = {"ent_coef": 0.05} if issubclass(learner_class, SoftQ) else {}
        defaults = {"gamma": 0.95, "n_steps": 1, "cloning_weight": self._default_cloning_weight()}
        return defaults | temperature | off_policy_defaults(learner_class)

    def _default_cloning_weight(self) -> float:
        """Enough to outweigh the critics' errors.

        A critic learns a narrow ridge along the demonstrations. Beside it the true values are flat, so a policy that
        follows the critic alone follows noise. One-hot states have nothing beside them.
        """
        if isinstance(self.action_space, spaces.Box):
            return 400.0
        return 0.0 if isinstance(self.observation_space, spaces.Discrete) else 3.0

    def _check_expert(self, expert: ExpertSteps) -> None:
        usable_rows(expert, with_next=True)

    def _setup_model(self) -> None:
        super()._setup_model()
        integer(2).check("batch_size", self.batch_size)

    def replay_batches(self, buffer: ReplayBuffer, n_batches: int, batch_size: int) -> Iterator[ReplayBatch]:
        """Batches of the learner's own steps with reward 0, followed by as many of the expert's with reward 1."""
        if self.absorbing_states and -self._n_batches % _REFRESH_INTERVAL < n_batches:
            own = single_steps(buffer, batch_size, self._vec_normalize_env, with_next=False)
            self._absorbing_bonus = entropy_bonus(self.learner, own.observations)
        self._n_batches += n_batches
        sides = partial(self._rewards, 0.0), partial(self._rewards, 1.0)
        return self._draw_batches(buffer, 0.5, n_batches, batch_size, *sides)

    def _rewards(self, reward: float, obs: Obs, actions: th.Tensor, next_obs: Obs, terminated: th.Tensor) -> th.Tensor:
        """With absorbing states, a terminal step goes on earning its side's reward for ever."""
        ending = absorbing_value(reward + self._absorbing_bonus, self.gamma) if self.absorbing_states else 0.0
        return reward + ending * terminated.float()
