"""Distral: soft Q-learning on several tasks, each held close to one distilled policy."""

import math
import os
from collections import deque
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import MaybeCallback, Schedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_trust._guards import require_finite
from sb3_trust.core.constructors import arguments
from sb3_trust.core.hyperparameters import FLAG, POSITIVE, POSITIVE_INT, UNIT, Rule
from sb3_trust.core.replay import ReplayBatch, TrustReplayBuffer, choose_buffer_class
from sb3_trust.fast import unchanged
from sb3_trust.ops.observations import Obs
from sb3_trust.ops.soft_losses import distillation_loss
from sb3_trust.ops.soft_values import kl_divergence, log_policy, smoothed, soft_value, valid_only
from sb3_trust.soft_q.accelerator import Accelerator, critic_slopes, softmax
from sb3_trust.soft_q.core import Transitions, _SoftQCore
from sb3_trust.soft_q.distral_policies import DistralCnnPolicy, DistralMultiInputPolicy, DistralPolicy, PolicyView
from sb3_trust.soft_q.policies import Prediction
from sb3_trust.soft_q.tasks import Tasks, as_vec_env
from sb3_trust.soft_q.units import units_of

__all__ = ["DistralSoftQ"]

#: The default β, in inverse typical rewards. A distilled policy that learns sharpens the tasks' policies, which a
#: frozen one leaves to β alone.
_BETA, _BETA_WITH_FROZEN_PRIOR = 2.0, 4.0
_STATES_FOR_LOGGED_KL = 64
#: One or two tasks bring too few new steps for each update to need a distillation, so several are taken as one.
_STEPS_PER_DISTILLATION = 4


class DistralSoftQ(_SoftQCore):
    """Distral (Teh et al. 2017) with soft Q-learning, for tasks that share their spaces and have Discrete actions.

    Arguments that are not described here mean what they do in :class:`~sb3_trust.DiscreteSAC`. Steps are counted
    over all tasks.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a subclass of ``DistralPolicy``
    :param env: A list of tasks (envs, ids or functions that return an env), a ``VecEnv`` whose sub-envs are the
        tasks, or one env as the only task
    :param batch_size: Transitions of each task in a gradient step. The distilled policy takes as many in all.
    :param alpha: The weight of log π₀ in a task's policy, c_KL / (c_KL + c_Ent). With 0 the tasks are independent;
        with 1 there is no entropy bonus.
    :param beta: The inverse temperature, 1 / (c_KL + c_Ent). By default it is 2, or 4 with a frozen prior, divided by
        each task's typical reward. The critics' targets then pay nothing for staying alive.
    :param prior: An earlier model, its ``distilled_policy`` or its file. The distilled policy starts as a copy of
        that one, and otherwise as uniform.
    :param freeze_prior: Whether the distilled policy stays as it starts
    :param discount_distillation: Whether step t of an episode counts gamma^t times in the distillation, or once
    :param distillation_window: How many of each task's newest steps the distilled policy learns from
    :param distillation_smoothing: The share of a uniform policy in what the distilled policy imitates, at first. It
        fades as ``optimism`` does, and keeps an action from being ruled out before its value is known.
    :param policy_kwargs: Arguments of :class:`~sb3_trust.soft_q.DistralPolicy`, such as ``net_arch``
    """

    policy: DistralPolicy
    replay_buffer: TrustReplayBuffer
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": DistralPolicy,
        "CnnPolicy": DistralCnnPolicy,
        "MultiInputPolicy": DistralMultiInputPolicy,
    }

    # Otherwise the tasks that are solved first shape the distilled policy, and it keeps the others from their goals.
    _holds_best_value = True
    _rules: ClassVar[dict[str, Rule]] = {
        "alpha": UNIT,
        "beta": POSITIVE,
        "freeze_prior": FLAG,
        "discount_distillation": FLAG,
        "distillation_window": POSITIVE_INT,
        "distillation_smoothing": UNIT,
    }

    def __init__(
        self,
        policy: str | type[DistralPolicy],
        env: Tasks | None,
        learning_rate: float | Schedule = 2e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float = 0.05,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        alpha: float = 0.9,
        beta: float | None = None,
        prior: "DistralSoftQ | PolicyView | str | os.PathLike | None" = None,
        freeze_prior: bool = False,
        discount_distillation: bool = True,
        distillation_window: int = 1000,
        distillation_smoothing: float = 0.2,
        target_update_interval: int = 1,
        max_grad_norm: float | None = 10.0,
        optimism: float = 0.2,
        fast_path: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        auto_scale: bool = True,
        use_masking: bool = False,
    ) -> None:
        super().__init__(**arguments(locals(), without=(*DistralSoftQ._rules, "prior", "_init_setup_model")), n_steps=1)
        self.alpha = alpha
        self.beta: Any = beta
        self._default_beta: float | None = None
        self.prior = prior
        self.freeze_prior = freeze_prior
        self.discount_distillation = discount_distillation
        self.distillation_window = distillation_window
        self.distillation_smoothing = distillation_smoothing
        # Kept apart from `n_envs`, which `load` overwrites.
        self.n_tasks = 0 if self.env is None else self.env.num_envs
        self._task_episodes: list[deque] = []
        if _init_setup_model:
            self._setup_model()

    @staticmethod
    def _wrap_env(env: Any, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return _SoftQCore._wrap_env(as_vec_env(env, monitor_wrapper), verbose, monitor_wrapper)

    def set_env(self, env: Tasks, force_reset: bool = True) -> None:
        """Go on with other envs, in any form that the constructor takes. There must be as many tasks as before."""
        tasks = self._wrap_env(env, self.verbose)
        self._require_task_count(tasks)
        super().set_env(tasks, force_reset)

    def _require_task_count(self, env: VecEnv | None) -> None:
        if env is not None and env.num_envs != self.n_tasks:
            raise ValueError(
                f"The model has {self.n_tasks} tasks, but the env has {env.num_envs}. "
                "For other tasks, make a new model and pass this one as its prior."
            )

    def _setup_model(self) -> None:
        self._require_task_count(self.env)
        if self.beta is None:
            self.beta = self._default_beta = self._beta_without_unit
        # First, because loading a prior draws random numbers, and the seed is set below.
        prior = self._prior_policy()
        super()._setup_model()
        if prior is not None:
            self.policy._start_from(prior)
        self.prior = None

    def _check_buffer_settings(self) -> None:
        super()._check_buffer_settings()
        if not issubclass(choose_buffer_class(self.replay_buffer_class, self.observation_space), TrustReplayBuffer):
            raise ValueError(f"replay_buffer_class cannot be {self.replay_buffer_class}: each task needs its own batch")

    def _prior_policy(self) -> DistralPolicy | None:
        prior = self.prior
        if isinstance(prior, str | os.PathLike):
            prior = DistralSoftQ.load(prior, device=self.device, seed=None)
        if isinstance(prior, DistralSoftQ) or (isinstance(prior, PolicyView) and prior.task is None):
            return prior.policy
        if prior is not None:
            raise ValueError(
                f"prior must be a DistralSoftQ, its distilled_policy or its file, not {type(prior).__name__}"
            )
        return None

    def _policy_arguments(self) -> dict[str, Any]:
        return self.policy_kwargs | {"n_tasks": self.n_tasks}

    @property
    def _beta_without_unit(self) -> float:
        return _BETA_WITH_FROZEN_PRIOR if self.freeze_prior else _BETA

    @property
    def _beta_is_default(self) -> bool:
        """Whether β follows the rewards. It stops doing so once the user sets it."""
        return self.beta == self._default_beta

    def _measure_rewards(self, batch: Transitions) -> None:
        super()._measure_rewards(batch)
        if self._beta_is_default and self._reward_sizes:
            units = units_of(self._reward_sizes)
            typical = sum(units) / len(units)
            self.beta = self._default_beta = self._beta_without_unit / typical
            if self.n_tasks > 1:
                self.policy.task_scales.copy_(th.tensor([[typical / unit] for unit in units]))

    def _share_coefficients(self) -> None:
        if not self._beta_is_default:
            self.policy.task_scales.fill_(1)
        self.policy.alpha.fill_(self.alpha)
        self.policy.beta.fill_(self.beta)

    def task_policy(self, task: int) -> PolicyView:
        """The policy of one task, with SB3's ``predict``. It follows further training."""
        return PolicyView(self.policy, task, self)

    @property
    def distilled_policy(self) -> PolicyView:
        """The policy that the tasks share, with SB3's ``predict``. It follows further training."""
        return PolicyView(self.policy, None, self)

    def predict(
        self,
        observation: Obs,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        task: int | None = None,
    ) -> Prediction:
        """Choose an action as SB3's ``predict`` does, and never one that is false in ``action_masks``.

        :param task: The task to act as. Without it: the only task if there is one, and otherwise the distilled policy.
        """
        actor = self.policy if task is None else self.task_policy(task)
        return actor.predict(observation, state, episode_start, deterministic, action_masks)

    def _sample_batches(self, n_batches: int, batch_size: int) -> Iterator[ReplayBatch]:
        buffer, tasks = self.replay_buffer, np.arange(self.n_tasks).repeat(batch_size)
        return (buffer.gather(buffer.random_rows(len(tasks)), tasks, self._vec_normalize_env) for _ in range(n_batches))

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return (self.n_tasks, -1)

    def _update(self, batch: Transitions, accelerator: Accelerator | None) -> dict[str, float]:
        interval = max(_STEPS_PER_DISTILLATION // self.n_tasks, 1)
        is_due = not self.freeze_prior and self._n_updates % interval == 0
        n_states = math.ceil(interval * batch.rewards.shape[1] / self.n_tasks) if is_due else 0
        if accelerator is None or batch.masks is not None:
            return self._step_networks(batch, n_states)
        return self._step_by_accelerator(batch, n_states, accelerator)

    def _step_networks(self, batch: Transitions, states_per_task: int) -> dict[str, float]:
        policy, logs = self.policy, {}
        critic_loss, logs["critic_loss"] = self._critic_objective(policy.critic(batch.observations), batch)
        if states_per_task:
            loss = self._distillation_objective(states_per_task)
            descend = self._descent_of(policy.distilled, self.max_grad_norm)
            logs["distillation_loss"] = descend(loss, "distillation loss")
        descent = self._descent_of(policy.critic, None)
        descent.backward(critic_loss)
        if self.max_grad_norm is not None:
            policy.critic.clip_each_member(self.max_grad_norm)
        descent.step("critic loss")
        return logs

    def _has_stock_losses(self) -> bool:
        return _is_unchanged(self)

    @property
    def _n_frozen_networks(self) -> int:  # type: ignore[override]
        return int(self.freeze_prior)

    @np.errstate(over="ignore", invalid="ignore")
    def _step_by_accelerator(self, batch: Transitions, states_per_task: int, nets: Accelerator) -> dict[str, float]:
        """The work of ``_step_networks``, done faster. Arrays are (n_tasks, n_actions, batch)."""
        (distilled,), n_actions, share = nets.others, self.policy.n_actions, self._exploration_share
        betas, unit = self.policy._betas.numpy()[..., None], np.asarray(self._unit, np.float32)

        def by_task(outputs: np.ndarray) -> np.ndarray:
            return outputs.reshape(n_actions, self.n_tasks, -1).swapaxes(0, 1)

        prior = self.alpha * softmax(by_task(distilled(batch.next_observations)))[1]
        values = np.logaddexp.reduce(prior + betas * nets.target(batch.next_observations), axis=1)
        if self._beta_is_default:
            values -= np.logaddexp.reduce(prior, axis=1)
        q = nets.critic(batch.observations)
        errors, slopes = critic_slopes(q, batch, values / betas[:, 0], self.optimism * share, self._holds_best_value)
        nets.critic.backward(slopes / (q.shape[2] * unit**2), self._scaling, unit)
        errors = errors / unit
        logs = {"critic_loss": float(np.vdot(errors, errors) * np.vdot(unit, unit)) / (2 * q.shape[2] * unit.size)}
        if not math.isfinite(logs["critic_loss"]):
            require_finite("critic loss", logs["critic_loss"])
        if states_per_task:
            obs, _, weights = self._recent_states(states_per_task)
            probs, log_probs = softmax(distilled(obs))
            teacher = softmax(self.alpha * by_task(log_probs) + betas * nets.critic(obs))[0]
            smoothing, teacher = self.distillation_smoothing * share, teacher.swapaxes(0, 1).reshape(probs.shape)
            teacher = ((1 - smoothing) * teacher + smoothing / n_actions) * weights
            distilled.backward(probs * weights - teacher, self._scaling)
            distilled.step("distillation loss", self.max_grad_norm)
            logs["distillation_loss"] = -float(np.vdot(teacher, log_probs))
        nets.critic.step("critic loss", self.max_grad_norm, each_member=True)
        return logs

    def _next_values(self, batch: Transitions) -> th.Tensor:
        """Vᵢ(s′) = (1/β) log Σ_a exp(α log π₀(a|s′) + β Q̄ᵢ(s′, a)), as (n_tasks, batch).

        Where Q̄ is 0 that is still positive, which pays the agent to stay alive. The default β subtracts that part.
        """
        obs, masks, betas = batch.next_observations, batch.next_masks, self.policy._betas
        q = self.policy.critic_target(obs)
        prior = self.alpha * valid_only(log_policy(self.policy.distilled(obs).view_as(q), masks), masks)
        values = soft_value(prior.addcmul(q, betas.unsqueeze(2)), 1.0, masks)
        return (values - soft_value(prior, 1.0, masks) if self._beta_is_default else values) / betas

    def _distillation_objective(self, states_per_task: int) -> th.Tensor:
        """The loss that fits π₀ to the tasks' policies on their recent states.

        A task's probabilities stand in for the action that it drew: the expectation is the same, without the noise.
        """
        obs, masks, weights = self._recent_states(states_per_task)
        log_prior, log_tasks = self._log_policies(obs, masks)
        teacher = smoothed(log_tasks.exp(), self.distillation_smoothing * self._exploration_share, masks)
        return self._distillation_loss(log_prior, teacher, teacher.new_tensor(weights), masks)

    def _recent_states(self, count: int) -> tuple[Obs, th.Tensor | None, np.ndarray]:
        """That many of each task's, in order: their preprocessed observations, their masks and their weights."""
        recent = self.replay_buffer.newest_rows(self.distillation_window)
        rows = recent[np.random.randint(len(recent), size=self.n_tasks * count)]
        tasks = np.arange(self.n_tasks).repeat(count)
        return *self._states(rows, tasks), (self._visit_weights(recent, rows, tasks) / len(rows)).astype(np.float32)

    def _states(self, rows: np.ndarray, tasks: np.ndarray) -> tuple[Obs, th.Tensor | None]:
        obs, masks = self.replay_buffer.gather_states(rows, tasks, self._vec_normalize_env)
        return self.policy._preprocess(obs), masks

    def _distillation_loss(
        self, log_prior: th.Tensor, teacher: th.Tensor, weights: th.Tensor, masks: th.Tensor | None
    ) -> th.Tensor:
        """The distilled policy's loss.

        :param log_prior: (batch, n_actions) values of log π₀
        :param teacher: (batch, n_actions) probabilities of the tasks' policies
        :param weights: (batch,) weights of the states, which sum to about 1
        """
        return distillation_loss(log_prior, teacher, weights, masks)

    def _visit_weights(self, recent: np.ndarray, rows: np.ndarray, tasks: np.ndarray) -> np.ndarray:
        """Weights under which uniformly drawn steps follow Σᵢ Σₜ γᵗ, the sum over one episode of each task.

        A task with short episodes has more of them in the window, so its steps count for less. The scale makes the
        weights average about 1.
        """
        gamma = self.gamma if self.discount_distillation else 1.0
        lengths = len(recent) / np.maximum(self.replay_buffer.dones.take(recent, axis=0).sum(0), 1)
        totals = lengths if gamma == 1 else (1 - gamma**lengths) / (1 - gamma)
        weights = gamma ** self.replay_buffer.episode_steps[rows, tasks] * lengths[tasks]
        return weights * (self.n_tasks / totals.sum())

    def _log_policies(self, obs: Obs, masks: th.Tensor | None) -> tuple[th.Tensor, th.Tensor]:
        """log π₀ and log πᵢ in some states: as many for each task, in order. Only π₀ has a graph."""
        prior = self.policy.distilled(obs)[0]
        with th.no_grad():
            logits = self.alpha * prior + (self.policy._betas.unsqueeze(2) * self.policy.critic(obs)).view_as(prior)
        return log_policy(prior, masks), log_policy(logits, masks)

    def _setup_learn(
        self, total_timesteps: int, callback: MaybeCallback = None, reset_num_timesteps: bool = True, *args: Any
    ) -> tuple[int, BaseCallback]:
        if not isinstance(self.replay_buffer, TrustReplayBuffer):
            raise ValueError("The loaded replay buffer was not saved by a DistralSoftQ")
        if reset_num_timesteps or not self._task_episodes:
            self._task_episodes = [deque(maxlen=self._stats_window_size) for _ in range(self.n_tasks)]
        return super()._setup_learn(total_timesteps, callback, reset_num_timesteps, *args)

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        super()._update_info_buffer(infos, dones)
        for episodes, info in zip(self._task_episodes, infos, strict=True):
            if info.get("episode") is not None:
                episodes.append((float(info["episode"]["r"]), int(info["episode"]["l"])))

    def _record_logs(self) -> None:
        for task, episodes in enumerate(self._task_episodes):
            if episodes:
                self.logger.record(f"task_{task}/ep_rew_mean", sum(reward for reward, _ in episodes) / len(episodes))
                self.logger.record(f"task_{task}/ep_len_mean", sum(length for _, length in episodes) / len(episodes))
        # Evenly spaced states: drawing them would make the weights depend on how often one logs.
        recent = self.replay_buffer.newest_rows(self.distillation_window)
        if len(recent):
            rows = recent[:: math.ceil(len(recent) / _STATES_FOR_LOGGED_KL)]
            obs, masks = self._states(np.tile(rows, self.n_tasks), np.arange(self.n_tasks).repeat(len(rows)))
            with th.no_grad():
                log_prior, log_tasks = self._log_policies(obs, masks)
            for task, kl in enumerate(kl_divergence(log_tasks, log_prior, masks).view(self.n_tasks, -1).mean(1)):
                self.logger.record(f"task_{task}/kl_to_distilled", float(kl))

    def dump_logs(self) -> None:
        """Write the logs, with each task's."""
        self._record_logs()
        super().dump_logs()

    def _dump_logs(self, *args: Any) -> None:
        # What SB3 called before it had `dump_logs`.
        self._record_logs()
        super()._dump_logs(*args)


_is_unchanged = unchanged(
    DistralSoftQ,
    *("_step_networks", "_critic_objective", "_critic_loss", "_next_values"),
    *("_distillation_objective", "_distillation_loss", "_log_policies"),
)
