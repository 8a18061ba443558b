"""Soft Actor-Critic (Haarnoja et al. 2018), with defaults that need few steps and little CPU time."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.constraints.candidates import Candidate
from sb3_trust.constraints.learner import MeasuredAlgorithm
from sb3_trust.constraints.trials import Trials
from sb3_trust.core.demo_replay import batches_at_once, demonstration_buffer
from sb3_trust.core.hyperparameters import (
    BELOW_ONE,
    FINITE,
    FLAG,
    NON_NEGATIVE,
    NONE,
    POSITIVE_INT,
    SCHEDULE,
    Rule,
    integer,
    number,
    one_of,
    suggesting,
)
from sb3_trust.core.replay import ReplayBatch, TrustReplayBuffer, as_batch, choose_buffer_class, map_batches
from sb3_trust.core.temperature import AUTOMATIC
from sb3_trust.demos import load_demonstrations
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.ops.observations import Obs, map_obs, obs_to_torch
from sb3_trust.sac import schedules
from sb3_trust.sac.acting import Sampler
from sb3_trust.sac.cloning import clone_actor
from sb3_trust.sac.networks import (
    actor_layers,
    choice_values,
    critic_layers,
    fix_output,
    start_values_at,
)
from sb3_trust.sac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_trust.sac.units import Units, constant_value, root_mean_square
from sb3_trust.sac.update import _SoftActorCritic
from sb3_trust.units.scaling import UNBOUNDED, Scaled

#: The most transitions from which the units are measured.
_UNIT_SAMPLE = 4096
#: Where a learnt temperature starts, in the reward's unit.
_FIRST_TEMPERATURE = 0.1


class SAC(MeasuredAlgorithm, _SoftActorCritic):
    """Soft Actor-Critic. It takes all the arguments of SB3's ``SAC``, and has other defaults.

    Paper: https://arxiv.org/abs/1812.05905

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, or a policy class
    :param env: the env to learn in, or its id
    :param learning_rate: a number, or a function of the progress remaining. By default it is 1e-3, and falls to a tenth
        over the last 40% of training.
    :param buffer_size: transitions that the replay buffer holds
    :param learning_starts: steps before the first update. A new model without demonstrations acts at random in them.
    :param batch_size: transitions in a gradient step
    :param tau: how far the target critics move for each gradient step
    :param gamma: discount factor
    :param train_freq: steps of each env between updates, or a tuple such as ``(2, "episode")``. By default there is an
        update every 50 steps over all envs, or every two for each of the ``gradient_steps`` if those are given.
    :param gradient_steps: gradient steps in each update, or -1 for one for each env step. By default there is one for
        every two env steps.
    :param action_noise: noise to add to the actions while training
    :param replay_buffer_class: such as SB3's ``HerReplayBuffer``
    :param replay_buffer_kwargs: further arguments for the replay buffer
    :param optimize_memory_usage: whether to store each observation once
    :param n_steps: steps in each return. By default it is 3, or 1 with a buffer that cannot add up rewards.
    :param ent_coef: the temperature, in the reward's units. ``"auto"`` learns it, and ``"auto_0.1"`` does so from 0.1.
    :param target_update_interval: gradient steps between two moves of the target critics
    :param target_entropy: what a learnt temperature steers the entropy to. ``"auto"`` lowers it during training.
    :param use_sde: whether to explore with generalised state-dependent noise
    :param sde_sample_freq: steps between two draws of that noise, or -1 for one draw in each rollout
    :param use_sde_at_warmup: whether to use that noise before ``learning_starts``, in place of random actions
    :param stats_window_size: episodes over which the logged return is averaged
    :param tensorboard_log: the folder for TensorBoard's logs, or None
    :param policy_kwargs: further arguments for the policy
    :param verbose: 0 prints nothing, 1 prints progress, 2 prints debug messages
    :param seed: seeds the random generators
    :param device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU where there is one
    :param policy_delay: gradient steps of the critics for each one of the actor
    :param critic_reduction: ``"mean"`` or ``"min"`` of the reward critics. The minimum is the more cautious.
    :param recent_share: replay draws from this share of the steps taken so far, the newest ones. By default it is two
        thirds, but enough for twenty episodes.
    :param demonstrations: episodes of a controller to improve on, with their rewards, in any form that
        :func:`sb3_trust.demos.load_demonstrations` takes. They are not saved with the model.
    :param demonstration_share: the share of each batch that comes from them
    :param cloning_weight: how strongly the actor is drawn to the demonstrated actions. By default it fades from 1 to 0
        over the first half of training.
    :param trial_share: with demonstrations or on a ``Residual`` env, the last share of each ``learn()`` call, in which
        the learnt policy is compared with the one that the call began with, or the controller. 0 turns that off.
    :param auto_scale: whether learning is made independent of the units of observations and rewards
    :param fast_path: whether stock MLPs on the CPU run through NumPy, and Adam is fused. The algorithm is the same.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _action_spaces: ClassVar[tuple[type[spaces.Space], ...]] = (spaces.Box,)
    _rules: ClassVar[dict[str, Rule]] = {
        "learning_rate": NON_NEGATIVE | SCHEDULE | NONE,
        "ent_coef": NON_NEGATIVE | AUTOMATIC,
        "target_update_interval": POSITIVE_INT,
        "target_entropy": FINITE | one_of("auto"),
        "use_sde": FLAG,
        "sde_sample_freq": integer(-1),
        "policy_delay": POSITIVE_INT,
        "critic_reduction": one_of("mean", "min"),
        "recent_share": number("a number above 0 and at most 1", lambda share: 0 < share <= 1) | NONE,
        "cloning_weight": NON_NEGATIVE | NONE,
        "trial_share": BELOW_ONE,
    }
    _sampler: Sampler | None = None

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
        policy_delay: int = 2,
        critic_reduction: str = "mean",
        recent_share: float | None = None,
        demonstrations: Any = None,
        demonstration_share: float = 0.25,
        cloning_weight: float | None = None,
        trial_share: float = 0.15,
        auto_scale: bool = True,
        fast_path: bool = True,
    ) -> None:
        # The constructor of SB3's SAC would refuse the Discrete actions of SACLagrangian.
        suggesting("For Discrete actions, use DiscreteSAC.")(OffPolicyAlgorithm.__init__)(
            self,
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,  # type: ignore[arg-type]
            buffer_size,
            learning_starts,
            batch_size,
            tau,
            gamma,
            train_freq,  # type: ignore[arg-type]
            gradient_steps,  # type: ignore[arg-type]
            action_noise,
            replay_buffer_class,
            replay_buffer_kwargs,
            optimize_memory_usage,
            policy_kwargs=dict(policy_kwargs or {}),
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            support_multi_env=True,
            seed=seed,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            use_sde_at_warmup=use_sde_at_warmup,
            supported_action_spaces=self._action_spaces,
        )
        self.n_steps = n_steps  # type: ignore[assignment]
        self.ent_coef, self.target_entropy = ent_coef, target_entropy
        self.log_ent_coef = self.ent_coef_optimizer = None
        self.target_update_interval, self.policy_delay = target_update_interval, policy_delay
        self.critic_reduction, self.recent_share = critic_reduction, recent_share
        self.demonstrations, self.demonstration_share = demonstrations, demonstration_share
        self.cloning_weight, self.trial_share = cloning_weight, trial_share
        self.auto_scale, self.fast_path = auto_scale, fast_path
        if _init_setup_model:
            self._setup_model()

    def _check_hyperparameters(self) -> None:
        """Fill in the defaults that depend on the env or on other arguments, and check them all."""
        self._require_spaces()
        self.train_freq, self.gradient_steps = schedules.update_rate(self.train_freq, self.gradient_steps, self.n_envs)
        if self.n_steps is None:
            sums = issubclass(choose_buffer_class(self.replay_buffer_class, self.observation_space), TrustReplayBuffer)
            self.n_steps = 3 if sums else 1
        super()._check_hyperparameters()
        space = self.action_space
        if isinstance(space, spaces.Box) and max(-space.low.min(), space.high.max()) >= UNBOUNDED:
            raise ValueError(
                f"{self._algorithm_name()} spreads its actions over their whole range, so it needs their real bounds, "
                f"not {space}. Narrow the env's action_space, or use CPO or TRPO."
            )

    def _setup_model(self) -> None:
        self._check_hyperparameters()
        self._units = Units([0.0] * (1 + len(self._cost_keys)))
        target, self.target_entropy = self.target_entropy, 0.0  # SB3 would fix "auto" at one number
        super()._setup_model()
        self.target_entropy = target
        if self.demonstrations is not None and self.env is not None:
            self._read_demonstrations()

    def _setup_lr_schedule(self) -> None:
        if self.learning_rate is None:
            self.lr_schedule = schedules.learning_rate
        else:
            super()._setup_lr_schedule()

    def _build_networks(self) -> None:
        super()._build_networks()
        if self.log_ent_coef is not None:
            # It takes one step for a whole update, so momentum would only make it lag.
            self.ent_coef_optimizer = th.optim.Adam([self.log_ent_coef], betas=(0.0, 0.99))
            if self.ent_coef == "auto":
                self.log_ent_coef.data.fill_(math.log(_FIRST_TEMPERATURE))
        for layer in self._scaled_layers():
            if self.auto_scale and layer.unit is not None:
                for tensor in (layer.weight, layer.bias, *layer.followers[0]):
                    th.nn.init.zeros_(tensor)

    def _scaled_layers(self) -> list[Scaled]:
        units = th.tensor(self._critic_units(), device=self.device)
        return actor_layers(self.actor) + critic_layers(self.critic, self.critic_target, units)

    @property
    def _cost_keys(self) -> Sequence[str]:
        return ()

    def _attach_replay_buffer(self) -> None:
        super()._attach_replay_buffer()
        self._set_recent_share()

    def _set_recent_share(self) -> None:
        if isinstance(self.replay_buffer, TrustReplayBuffer):
            self.replay_buffer.recent_share = self.recent_share or schedules.recent_share(self._episode_num)

    def _read_demonstrations(self) -> ExpertSteps:
        self.demonstrations = load_demonstrations(self.demonstrations)
        expert = ExpertSteps(self.demonstrations, self.env)  # type: ignore[arg-type]
        self._demonstration_buffer = demonstration_buffer(self, expert, cost_keys=self._cost_keys)
        return expert

    def _fix_action(self, action: np.ndarray) -> None:
        fix_output(self.actor.mu, np.arctanh(self.policy.scale_action(action)).ravel())

    def _set_noise(self, share: float) -> None:
        fix_output(self.actor.log_std, np.log(share))

    def _policy_weights(self) -> list[th.Tensor]:
        return list(self.actor.parameters())

    def _plan_trials(self, n_steps: int) -> Trials | None:
        self._demonstration_buffer = None
        expert = None if self.demonstrations is None else self._read_demonstrations()
        has_controller = self._controller_action is not None
        self._is_cloned |= self._n_updates == 0 and (expert is not None or has_controller)
        if expert is None and not (has_controller or self._cost_keys):
            return None
        exact = None
        if expert is not None and self._n_updates == 0:
            clone_actor(self, expert)
            exact = Candidate.of(self._policy_weights())
            clone_actor(self, expert, explores=True)
        baseline = None if expert is None else exact or Candidate.of(self._policy_weights())
        return self._new_trials(n_steps, baseline)

    def _finish_trials(self, trials: Trials) -> Candidate | None:
        if trials.baseline is not None and self._actor_waits:  # nothing has been learnt yet
            trials.baseline.load_into(self._policy_weights())
            return None
        return super()._finish_trials(trials)

    def _after_learning(self) -> None:
        self._sampler = self._accelerator = None
        super()._after_learning()

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        masks = None if self._masking.env is None else self._masking.env.read()
        is_new, trials = self._n_updates == 0 and not self._is_cloned, self._trials
        deterministic = None
        if trials is not None and trials.acting is not None:
            deterministic, action_noise = trials.before_step(self._raw_obs), None
            if trials.acting is trials.baseline and self._controller_action is not None:
                actions = np.array([self._controller_action] * n_envs)
                return actions, self.policy.scale_action(actions)
        if is_new and self.num_timesteps < learning_starts and not (self.use_sde and self.use_sde_at_warmup):
            actions = Sampler.at_random(self.action_space, n_envs, masks)
        else:
            if self._sampler is None or not self._sampler.serves(self.actor, self.fast_path):
                self._sampler = Sampler(self.actor, self.fast_path)
            is_blind = self._scaling.is_waiting and self._scaling.hides(self._scaled_layers())
            actions = self._sampler(
                self._scaling.blank(self._last_obs) if is_blind else self._last_obs, masks, deterministic
            )
        space = self.action_space
        if not isinstance(space, spaces.Box):
            return actions, actions
        actions = actions.reshape(-1, *space.shape)
        if action_noise is not None:
            actions = np.clip(actions + action_noise(), -1, 1)
        return np.minimum(self.policy.unscale_action(actions), space.high), actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Obs,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        self._store_costs(replay_buffer, self._count_step(infos, dones, reward))
        if (masked := self._masking.env) is not None:
            replay_buffer.add_masks(masked.masks, masked.next_masks)  # type: ignore[attr-defined]
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        self._units.steps_until_due -= len(dones)

    def _store_costs(self, replay_buffer: Any, costs: list[list[float]]) -> None:
        """SAC itself has none."""

    def train(self, gradient_steps: int, batch_size: int = 128) -> None:
        """Take the gradient steps, unless a policy is on trial. As in SB3's SAC, ``batch_size`` is optional."""
        if self._trials is not None:
            self._trials.advance(may_start=self._n_updates > 0 and not self._actor_waits)
        if self._trials is None or self._trials.acting is None:
            super().train(gradient_steps, batch_size)

    def _train(self, gradient_steps: int, batch_size: int) -> None:
        self._set_recent_share()
        if self.auto_scale and self._units.steps_until_due <= 0:
            self._measure_units()
        super()._train(gradient_steps, batch_size)

    def _measure_units(self) -> None:
        sample, before = self._replay_sample(_UNIT_SAMPLE), self._units.reward
        self._scaling.refit(map_obs(lambda part: part.cpu().numpy(), sample.observations))
        if self._n_updates == 0 and self._reward_source is None:
            level = constant_value(sample.rewards.flatten(), self._discounts(sample))
            if level and start_values_at(level, self.critic, self.critic_target):
                self._units.level = level
        self._units.update(self._sizes_in(sample))
        # A learnt temperature follows the reward's unit, but a start that the user has given is in raw units already.
        if self.log_ent_coef is not None and (self.ent_coef == "auto" or self._n_updates > 0):
            self.log_ent_coef.data += math.log(self._units.reward / before)

    def _sizes_in(self, sample: ReplayBatch) -> list[float]:
        """The size of a step's reward, or 0 where an imitation algorithm gives rewards that need no unit."""
        if self._reward_source is not None:
            return [0.0]
        rewards = sample.rewards.flatten() - self._units.level * (1 - self._discounts(sample))
        size = root_mean_square(rewards).item() / self.n_steps
        return [size if self.log_ent_coef is not None else max(size, self._temperature)]

    def _replay_sample(self, most: int) -> ReplayBatch:
        """Many of the steps that training sees, in one batch. It is smaller where observations are large."""
        size = min(most, batches_at_once(self.replay_buffer, 1))
        sources = [(self.replay_buffer, size)]
        if self._demonstration_buffer is not None:
            sources.append((self._demonstration_buffer, math.ceil(size * self.demonstration_share)))
        samples = [as_batch(buffer.sample(count, env=self._vec_normalize_env)) for buffer, count in sources]
        return map_batches(lambda *parts: th.cat(parts), *samples)

    @th.no_grad()
    def _state_values(self, raw_obs: Obs) -> np.ndarray:
        obs = obs_to_torch(self._normalized(raw_obs), self.device)
        return self._reward_value(choice_values(self.critic, obs, self._likeliest(obs))).cpu().numpy()

    def _likeliest(self, obs: Obs, masks: th.Tensor | None = None) -> th.Tensor:
        """The actor's ``Choice.actions``, without the noise of a sample."""
        is_box = isinstance(self.action_space, spaces.Box)
        return self.actor(obs, deterministic=True) if is_box else self._choose(obs, masks).actions

    def _excluded_save_params(self) -> list[str]:
        collaborators = ["_units", "_sampler", "_accelerator"]
        return [*super()._excluded_save_params(), *collaborators, "demonstrations", "lr_schedule"]

    def _get_plain_state(self) -> dict[str, Any]:
        return super()._get_plain_state() | {"units": asdict(self._units)}

    def _set_plain_state(self, state: dict[str, Any]) -> None:
        super()._set_plain_state(state)
        self._units = Units(**state["units"])
