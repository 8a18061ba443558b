"""ACER (Wang et al. 2017)."""

import math
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import explained_variance

from sb3_trust.acer.buffers import Runs
from sb3_trust.acer.estimates import Estimate, continuous_estimate, discrete_estimate
from sb3_trust.acer.passes import Passes
from sb3_trust.acer.policies import ACERPolicy, CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_trust.acer.replay_loop import ReplayLoop
from sb3_trust.common import hyperparameters as rules
from sb3_trust.common.algorithm import TrustAlgorithm
from sb3_trust.common.guards import require_finite
from sb3_trust.common.normalization import undoable_normalizer
from sb3_trust.common.observations import index_obs
from sb3_trust.common.optimizers import fused, take_step
from sb3_trust.ops.halfspace import project_onto_halfspace

__all__ = ["ACERTrust"]

# An action of probability p can give a gradient of order 1 / p. Up to this size its square still fits in float32.
_MAX_OUTPUT_GRADIENT = 1e12


class ACERTrust(TrustAlgorithm, ReplayLoop):
    """Actor-critic with experience replay (ACER), with its trust region, for discrete and continuous actions.

    Paper: https://arxiv.org/abs/1611.01224

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a subclass of ``ACERPolicy``
    :param env: the env to learn from, or its id
    :param learning_rate: a number, or a function of the remaining progress (from 1 to 0)
    :param n_steps: steps of each env in a rollout, and the length of a replayed run
    :param gamma: discount factor
    :param q_coef: weight of the critic's loss
    :param ent_coef: weight of the entropy bonus
    :param max_grad_norm: the gradient's norm is clipped to this; ``None`` does not clip
    :param buffer_size: capacity of the replay buffer, in steps over all envs
    :param learning_starts: steps, over all envs, that the buffer must hold before replay starts (a full buffer always
        suffices). Fresh rollouts are learnt from at once.
    :param replay_ratio: mean number of replayed updates after each fresh one; 0 turns replay off
    :param batch_size: steps in a replayed update, rounded up to whole runs. ``None`` grows with the buffer: one step
        in 250 of those stored, up to 256, and at least one run an env.
    :param correction_term: the cap c on the importance weight in the policy's gradient
    :param trust_region: what is projected: ``"statistics"``, each sample's gradient with respect to the action
        distribution, as in the paper; ``"parameters"``, the batch's gradient with respect to the weights; or ``None``
    :param alpha: the share of itself that the average policy keeps at each update
    :param delta: bound on the linearised growth of the KL divergence from the average policy
    :param optimize_memory_usage: store each observation once, which halves the buffer and changes no result
    :param fast_path: act and learn through NumPy where the policy is a stock MLP on the CPU
    :param stats_window_size: episodes that the logged means cover
    :param tensorboard_log: folder for TensorBoard's logs
    :param policy_kwargs: arguments of the policy: those of SB3's ``ActorCriticPolicy``
    :param verbose: 0 for no output, 1 for logs, 2 for debug messages
    :param seed: seed of the random generators
    :param device: ``"cpu"``, ``"cuda"`` or ``"auto"``
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _rules: ClassVar[dict[str, rules.Rule]] = {
        "n_steps": rules.POSITIVE_INT,
        "gamma": rules.UNIT,
        "q_coef": rules.NON_NEGATIVE,
        "ent_coef": rules.NON_NEGATIVE,
        "max_grad_norm": rules.POSITIVE | rules.NONE,
        "buffer_size": rules.POSITIVE_INT,
        "learning_starts": rules.NON_NEGATIVE,
        "replay_ratio": rules.NON_NEGATIVE,
        "batch_size": rules.POSITIVE_INT | rules.NONE,
        "correction_term": rules.POSITIVE,
        "trust_region": rules.one_of("statistics", "parameters", None),
        "alpha": rules.UNIT,
        "delta": rules.NON_NEGATIVE,
        "optimize_memory_usage": rules.FLAG,
        "fast_path": rules.FLAG,
    }

    def __init__(
        self,
        policy: str | type[ACERPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 7e-4,
        n_steps: int = 20,
        gamma: float = 0.99,
        q_coef: float = 0.5,
        ent_coef: float = 0.01,
        max_grad_norm: float | None = 10.0,
        buffer_size: int = 50_000,
        learning_starts: int = 1000,
        replay_ratio: float = 4.0,
        batch_size: int | None = None,
        correction_term: float = 10.0,
        trust_region: Literal["statistics", "parameters"] | None = "statistics",
        alpha: float = 0.99,
        delta: float = 1.0,
        optimize_memory_usage: bool = False,
        fast_path: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(
            policy,
            env,  # type: ignore[arg-type]
            learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,  # type: ignore[arg-type]
            gamma=gamma,
            optimize_memory_usage=optimize_memory_usage,
            policy_kwargs=policy_kwargs,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            device=device,
            support_multi_env=True,
            seed=seed,
            sde_support=False,
            supported_action_spaces=(spaces.Discrete, spaces.Box),
        )
        self.n_steps = n_steps
        self.q_coef = q_coef
        self.ent_coef = ent_coef
        self.max_grad_norm = max_grad_norm
        self.replay_ratio = replay_ratio
        self.correction_term = correction_term
        self.trust_region = trust_region
        self.alpha = alpha
        self.delta = delta
        self.fast_path = fast_path
        if _init_setup_model:
            self._setup_model()

    def train(self) -> None:  # type: ignore[override]
        """Learn from the newest rollout, then from a Poisson number of replayed batches."""
        passes, buffer, normalizer = self._current_passes(), self.replay_buffer, undoable_normalizer(self)
        passes.set_training_mode(True)
        passes.attach_gradient()
        self._update_learning_rate(self.policy.optimizer)
        if self._n_updates == 0:
            # The policy may have been given other weights since it was built.
            passes.update_average(0.0)
        ready = buffer.full or buffer.size() * self.n_envs >= self.learning_starts
        n_replays = np.random.poisson(self.replay_ratio) if ready else 0
        n_runs = self._n_replayed_runs()
        with fused(self.policy.optimizer, self.fast_path):
            updates = [self._update(passes, buffer.newest(self.n_steps, normalizer))]
            for _ in range(n_replays):
                updates.append(self._update(passes, buffer.sample_runs(n_runs, self.n_steps, normalizer)))
        self._log_updates(updates)

    def _n_replayed_runs(self) -> int:
        if self.batch_size is not None:
            return math.ceil(self.batch_size / self.n_steps)
        # Large batches from a nearly empty buffer fit its noise and lose the policy's entropy. Later, small ones are
        # too noisy to settle on the best action.
        batch_size = min(self.replay_buffer.size() * self.n_envs // 250, 256)
        return max(self.n_envs, batch_size // self.n_steps)

    def _update(self, passes: Passes, runs: Runs) -> tuple[Estimate, float]:
        """Take one gradient step. Also returns the share of the batch on which the trust region acted."""
        estimator = discrete_estimate if isinstance(self.action_space, spaces.Discrete) else continuous_estimate
        estimate = estimator(passes, runs, self.gamma, self.correction_term, self.ent_coef)
        require_finite("critic's loss", estimate.value_gradient)
        require_finite("policy's loss", estimate.objective_gradient)
        share = self._backpropagate(passes, runs, estimate)
        self._clip(passes.gradient)
        take_step(self.policy.optimizer)
        passes.update_average(self.alpha)
        self._n_updates += 1
        return estimate, share

    def _backpropagate(self, passes: Passes, runs: Runs, estimate: Estimate) -> float:
        """Leave the gradient of the batch's mean loss in the weights' ``grad``."""
        n_rows = len(runs.actions)

        def at_outputs(gradient: np.ndarray) -> np.ndarray:
            mean = estimate.to_outputs(gradient) / n_rows
            return np.minimum(np.maximum(mean, -_MAX_OUTPUT_GRADIENT), _MAX_OUTPUT_GRADIENT).astype(np.float32)

        scale = self.q_coef / n_rows
        critic = (
            (scale * estimate.value_gradient).astype(np.float32),
            (scale * estimate.advantage_gradient).astype(np.float32),
        )
        g = estimate.objective_gradient
        if self.trust_region is None:
            passes.backward(at_outputs(-g), critic)
            return 0.0
        k = estimate.kl_gradient(passes.statistics(index_obs(runs.observations, slice(n_rows)), average=True))
        if self.trust_region == "statistics":
            z, active = project_onto_halfspace(g, k, self.delta)
            passes.backward(at_outputs(-z), critic)
            return np.count_nonzero(active) / n_rows
        weights_g, weights_k = (passes.backward(at_outputs(gradient)).double() for gradient in (g, k))
        weights_z, weights_active = project_onto_halfspace(weights_g, weights_k, self.delta)
        passes.backward(np.zeros(g.shape, np.float32), critic).sub_(weights_z)
        return float(weights_active)

    def _clip(self, gradient: th.Tensor) -> None:
        norm = th.linalg.vector_norm(gradient).item()
        require_finite("loss's gradient", norm)
        if self.max_grad_norm is not None and norm > self.max_grad_norm:
            gradient.mul_(self.max_grad_norm / norm)

    def _log_updates(self, updates: list[tuple[Estimate, float]]) -> None:
        returns, q_values, ratios, entropies = (
            np.concatenate([getattr(estimate, name) for estimate, _ in updates])
            for name in ("returns", "q_values", "ratios", "entropies")
        )
        errors, record = returns - q_values, self.logger.record
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        record("train/value_loss", errors @ errors / len(errors))
        record("train/explained_variance", explained_variance(q_values, returns))
        record("train/entropy_loss", -entropies.sum() / len(entropies))
        record("train/mean_trace", np.minimum(1, ratios).sum() / len(ratios))
        record("train/truncated_fraction", np.count_nonzero(ratios > self.correction_term) / len(ratios))
        if self.trust_region is not None:
            record("train/trust_region_fraction", sum(share for _, share in updates) / len(updates))
        if isinstance(self.action_space, spaces.Box):
            record("train/std", self.policy.log_std.detach().exp().mean().item())
