"""SAC under cost limits, by Lagrange multipliers (Ha et al. 2020)."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.constraints import ConstrainedAlgorithm
from sb3_trust.constraints.multipliers import BOUNDS, FEWEST_RESPONSES, Multipliers
from sb3_trust.core.constructors import arguments
from sb3_trust.core.costs import CostLimit
from sb3_trust.core.replay import BaseTrustBuffer, ReplayBatch, as_batch, choose_buffer_class
from sb3_trust.sac.networks import choice_values
from sb3_trust.sac.policies import SACPolicy
from sb3_trust.sac.sac import SAC
from sb3_trust.sac.units import root_mean_square

#: Env steps between two estimates of the costs, except in a short run.
_PERIOD = 250
#: The steps of a hundred of CPO's rollouts. A margin that opened sooner would keep a robot from finding its gait.
_LONG_RUN = 200_000
#: To shift a policy's costs, the actor takes at most this many steps, with the multipliers changed by this factor.
_MOST_SHIFT_STEPS, _SHIFT_FACTOR = 300, 4.0


class SACLagrangian(ConstrainedAlgorithm, SAC):
    """SAC that keeps each episode's expected costs within limits. It takes Box and Discrete actions.

    Paper: https://arxiv.org/abs/2002.08550

    The arguments that are not listed here are those of :class:`SAC`.

    :param cost_limit: the most that ``info["cost"]`` may add up to in an episode, on average, or a dict with a limit
        for each ``info`` key. By default it is the env's ``metadata["cost_limit"]``.
    :param cost_margin: the share of each limit that training leaves free. ``"auto"`` sets it from the cost's noise.
    :param use_masking: whether to take only the Discrete actions that the env's masks allow
    :param critic_reduction: ``"mean"`` or ``"min"`` of the reward critics. By default it is the minimum for Box actions
        with more than three dimensions, and otherwise the mean.
    :param trial_share: the last share of each ``learn()`` call, in which frozen policies are measured and the best one
        within the limits is kept. With 0, the last weights are kept.
    """

    _action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Box, spaces.Discrete)

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 1_000_000,
        learning_starts: int = 1000,
        batch_size: int = 128,
        tau: float = 0.02,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        cost_limit: CostLimit | None = None,
        cost_margin: float | str = "auto",
        use_masking: bool = False,
        policy_delay: int = 2,
        critic_reduction: str | None = None,
        recent_share: float | None = None,
        demonstrations: Any = None,
        demonstration_share: float = 0.25,
        cloning_weight: float | None = None,
        trial_share: float = 0.15,
        auto_scale: bool = True,
        fast_path: bool = True,
    ) -> None:
        self.use_masking = use_masking
        super().__init__(**arguments(locals(), without=("use_masking",)))

    def _check_hyperparameters(self) -> None:
        self._require_spaces()
        if self.critic_reduction is None:
            # The more dimensions an actor searches, the more of the critics' errors it finds and exploits. With few,
            # the minimum's caution tends to leave it with an early, cheap way to meet the limit, such as staying idle.
            self.critic_reduction = "min" if math.prod(self.action_space.shape or ()) > 3 else "mean"
        super()._check_hyperparameters()

    def _setup_model(self) -> None:
        self._check_hyperparameters()
        self._steps_unestimated, self._has_negative_costs = 0, False
        if not issubclass(self.policy_class, SACPolicy):
            raise ValueError(f"policy must be a subclass of sb3_trust.sac.SACPolicy, not {self.policy_class}")
        if not issubclass(choose_buffer_class(self.replay_buffer_class, self.observation_space), BaseTrustBuffer):
            raise ValueError("replay_buffer_class must be the default or HerReplayBuffer, since no other keeps costs")
        super()._setup_model()
        self._multipliers = Multipliers(len(self._cost_keys))
        self.constraints.long_run = _LONG_RUN // _PERIOD
        self.replay_buffer.add_costs(self._cost_keys, 0.0)  # type: ignore[attr-defined]

    def _policy_arguments(self) -> dict[str, Any]:
        return self.policy_kwargs | {"n_costs": len(self._cost_keys)}

    @property
    def _cost_keys(self) -> Sequence[str]:
        return self.constraints.keys

    def _before_learning(self, reset_num_timesteps: bool) -> None:
        super()._before_learning(reset_num_timesteps)
        self._require_costs(self.replay_buffer)
        self._steps_unestimated = 0

    def _require_costs(self, buffer: Any) -> None:
        if buffer.size() and list(keys := getattr(buffer, "cost_keys", ())) != list(self._cost_keys):
            raise ValueError(
                f"The replay buffer holds the costs {list(keys)}, not {list(self._cost_keys)}, and a missing cost "
                "would pass its steps as safe. Use a buffer that a SACLagrangian with the same keys has filled."
            )

    def _store_costs(self, replay_buffer: Any, costs: list[list[float]]) -> None:
        replay_buffer.add_costs(self._cost_keys, costs)
        self._steps_unestimated += len(costs)

    def train(self, gradient_steps: int, batch_size: int = 128) -> None:
        period = min(_PERIOD, self._total_timesteps / FEWEST_RESPONSES)
        if self._steps_unestimated >= period or (self._steps_unestimated and self._n_updates == 0):
            self._update_multipliers()
        super().train(gradient_steps, batch_size)

    def _update_multipliers(self) -> None:
        """The costs that the episodes really paid set the multipliers. The cost critics give only a direction."""
        constraints, n_steps = self.constraints, self._steps_unestimated
        self._steps_unestimated = 0
        constraints.update()
        if not (self._actor_waits or (self._trials is not None and self._trials.acting is not None)):
            costs = constraints.excess, constraints.units, self._ledger.event_sizes()
            steps = n_steps, constraints.estimate.episode_length, self._total_timesteps
            self._multipliers.update(*costs, *steps, constraints.haste)
            self._multipliers.values *= constraints.is_limited
        constraints.record("constraint/{}_multiplier", self._multipliers.values)

    def _cost_targets(self, batch: ReplayBatch, discounts: th.Tensor, next_values: th.Tensor) -> th.Tensor:
        """c + γ Q̄(s′, a′) for each cost, with no entropy term. Costs that are never negative have no negative value."""
        assert batch.costs is not None
        return batch.costs.T + discounts * (next_values if self._has_negative_costs else next_values.clamp(min=0))

    def _cost_multipliers(self) -> list[float]:
        return self._multipliers.values.tolist()

    def _sizes_in(self, sample: ReplayBatch) -> list[float]:
        assert sample.costs is not None
        self._has_negative_costs |= bool((sample.costs < 0).any())
        sizes = root_mean_square(sample.costs) / self.n_steps
        # A cost that is far under its limit matters no more for having become tiny.
        allowed = np.abs(self._limits()) * self.constraints.is_limited / self._episode_length()
        return [*super()._sizes_in(sample), *np.maximum(sizes, allowed).tolist()]

    def _episode_length(self) -> float:
        estimate = getattr(self.constraints, "estimate", None)
        return np.inf if estimate is None or not estimate.measured else estimate.episode_length

    def _shift_costs(self, changes: np.ndarray, length: float) -> bool:
        """Move the actor until the cost critics predict these changes in an episode's costs.

        The change is about the episode's length times the change in Q_cost at the states that the policy visits
        (Kakade and Langford 2002). Negative changes must all be reached. Positive ones are the most that is allowed.
        """
        states, weights = self._replay_sample(2048), list(self.actor.parameters())
        is_safer, start = bool((changes < 0).any()), self._mean_cost_values(states)
        wanted = (changes != 0) & self.constraints.is_limited
        if not wanted.any():
            return False
        multipliers = self._multipliers.values
        factors = np.where(wanted, _SHIFT_FACTOR if is_safer else 1 / _SHIFT_FACTOR, 1)
        self._multipliers.values = np.minimum(multipliers * factors, _SHIFT_FACTOR * BOUNDS[1])
        self.actor.optimizer.param_groups[0]["lr"] = 0.3 * self.lr_schedule(1)
        descend, reached = self._descents()[0], 0.0
        for batch in map(as_batch, self._sample_batches(_MOST_SHIFT_STEPS, self.batch_size)):
            before, reached_before = [weight.detach().clone() for weight in weights], reached
            descend(self._actor_loss(batch, self._choose(batch.observations, batch.action_masks)), "actor loss")
            shares = length * (self._mean_cost_values(states) - start)[wanted] / changes[wanted]
            if (reached := shares.min() if is_safer else shares.max()) >= 1:
                for weight, earlier in zip(weights, before, strict=True):
                    weight.detach().lerp_(earlier, (reached - 1) / (reached - reached_before))
                break
        # A policy that is still over its limit after this is moved with larger multipliers again.
        if not is_safer:
            self._multipliers.values = multipliers
        return True

    @th.no_grad()
    def _mean_cost_values(self, states: ReplayBatch) -> np.ndarray:
        obs = states.observations
        actions = self._likeliest(obs, states.action_masks)
        return choice_values(self.critic, obs, actions)[-len(self._cost_keys) :].mean(dim=1).cpu().numpy()

    def _after_learning(self) -> None:
        if self._steps_unestimated:
            self._steps_unestimated = 0
            self.constraints.update()
        super()._after_learning()

    def load_replay_buffer(self, path: Any, truncate_last_traj: bool = True, allow_pickle: bool = False) -> None:
        """Load a replay buffer that holds this model's costs. If it does not, the present buffer stays."""
        present = self.replay_buffer
        super().load_replay_buffer(path, truncate_last_traj, allow_pickle)
        loaded, self.replay_buffer = self.replay_buffer, present
        self._require_costs(loaded)
        self.replay_buffer = loaded

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_multipliers", "_has_negative_costs"]

    def _get_plain_state(self) -> dict[str, Any]:
        own = {"multipliers": self._multipliers.get_state(), "has_negative_costs": self._has_negative_costs}
        return super()._get_plain_state() | own

    def _set_plain_state(self, state: dict[str, Any]) -> None:
        super()._set_plain_state(state)
        self._multipliers.set_state(state["multipliers"])
        self._has_negative_costs = state["has_negative_costs"]
