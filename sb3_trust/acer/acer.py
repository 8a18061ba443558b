"""ACER (Wang et al. 2017)."""

import math
from dataclasses import asdict
from typing import Any, ClassVar, Literal

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import explained_variance
from torch.nn.functional import mse_loss

from sb3_trust._guards import require_finite
from sb3_trust.acer.accelerator import Accelerator
from sb3_trust.acer.buffers import Runs
from sb3_trust.acer.estimates import OVERSHOOT_COEF, TINY, DiscreteEstimator, Estimate, GaussianEstimator
from sb3_trust.acer.experience import Experience
from sb3_trust.acer.policies import ACERPolicy, CnnPolicy, MlpPolicy, MultiInputPolicy, scaled_layers
from sb3_trust.acer.run_loop import RunLoop
from sb3_trust.acer.trust_region import backward_within_parameters, backward_within_statistics
from sb3_trust.core import hyperparameters as rules
from sb3_trust.core.actor_critic import start_without_units
from sb3_trust.core.constructors import taken_by
from sb3_trust.fast import follow, unchanged
from sb3_trust.ops.observations import Obs, index_obs
from sb3_trust.units.descent import Descent
from sb3_trust.units.normalization import undoable_normalizer
from sb3_trust.units.scaling import Scaled

__all__ = ["ACERTrust"]


class ACERTrust(RunLoop):
    """Actor-critic with experience replay (ACER), with its trust region, for discrete and continuous actions.

    Paper: https://arxiv.org/abs/1611.01224

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a subclass of ``ACERPolicy``
    :param env: the env to learn from, or its id
    :param learning_rate: a number, or a function of the remaining progress (from 1 to 0)
    :param n_steps: steps of each env in a rollout, and the length of a replayed run
    :param gamma: discount factor
    :param q_coef: weight of the critic's loss
    :param ent_coef: weight of the entropy bonus, in the reward's units. ``"auto"`` keeps it in proportion to the
        critic's errors, and for discrete actions starts high and lowers it as steps accumulate.
    :param max_grad_norm: the gradient's norm is clipped to this; ``None`` does not clip
    :param buffer_size: capacity of the replay buffer, in steps over all envs
    :param learning_starts: steps, over all envs, that the buffer must hold before replay starts (a full buffer always
        suffices). Fresh rollouts are learnt from at once.
    :param replay_ratio: mean number of replayed updates after each fresh one; 0 turns replay off
    :param batch_size: steps in a replayed update, rounded up to whole runs. ``None`` grows with the buffer: one step
        in 50 of those stored, up to 256 (160 for Box actions), and at least one run an env.
    :param correction_term: the cap c on the importance weight in the policy's gradient. The critic supplies what the
        cap cuts off, so a lower cap relies more on the critic and less on noisy returns.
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
    :param retrace_lambda: Retrace's λ, which trades variance for bias as ``gae_lambda`` does. The paper has 1.
    :param auto_scale: whether to learn alike whatever the units of the observations, actions and rewards
    :param use_masking: whether to keep to the env's ``action_masks()`` or ``info["action_mask"]``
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
        "ent_coef": rules.NON_NEGATIVE | rules.one_of("auto"),
        "max_grad_norm": rules.POSITIVE | rules.NONE,
        "buffer_size": rules.POSITIVE_INT,
        "learning_starts": rules.NON_NEGATIVE,
        "replay_ratio": rules.NON_NEGATIVE,
        "batch_size": rules.POSITIVE_INT | rules.NONE,
        "correction_term": rules.POSITIVE,
        "trust_region": rules.one_of("statistics", "parameters", None),
        "retrace_lambda": rules.UNIT,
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
        ent_coef: float | Literal["auto"] = "auto",
        max_grad_norm: float | None = 10.0,
        buffer_size: int = 100_000,
        learning_starts: int = 1000,
        replay_ratio: float = 4.0,
        batch_size: int | None = None,
        correction_term: float = 1.0,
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
        *,
        retrace_lambda: float = 0.8,
        auto_scale: bool = True,
        use_masking: bool = False,
    ) -> None:
        super().__init__(
            **taken_by(OffPolicyAlgorithm, locals()),
            support_multi_env=True,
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
        self.retrace_lambda = retrace_lambda
        self.auto_scale = auto_scale
        self.use_masking = use_masking
        if _init_setup_model:
            self._setup_model()

    def train(self) -> None:  # type: ignore[override]
        """Learn from the newest rollout, then from a Poisson number of replayed batches."""
        buffer, normalizer = self.replay_buffer, undoable_normalizer(self)
        self._current_actors()[0].set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        if self._n_updates == 0:
            # The policy may have been given other weights since it was built.
            follow(self.average_policy, self.policy, 1.0)
        ready = buffer.full or buffer.size() * self.n_envs >= self.learning_starts
        n_replays = np.random.poisson(self.replay_ratio) if ready else 0
        descent = self._descent(self.policy.optimizer, self.max_grad_norm)
        updates = [self._update(buffer.newest(self.n_steps, normalizer), descent)]
        for _ in range(n_replays):
            runs = buffer.sample_runs(self._n_replayed_runs(), self.n_steps, normalizer)
            updates.append(self._update(runs, descent))
        self._log_updates(updates)

    def _policy_loss(self, estimate: Estimate) -> th.Tensor:
        """Truncated importance sampling, its bias correction and the entropy bonus, in the reward's units.

        The objective, in which every factor before a log π is a constant, is

            min(c, ρ(a)) (Qret − V) log π(a) + E[max(0, 1 − c / ρ(b)) (Q(b) − V) log π(b)] + ent_coef H(π),  b ~ π
        """
        c = self.correction_term
        with th.no_grad():
            weights, advantages = estimate.ratios.clamp(max=c), estimate.policy_returns - estimate.values
            # While the critic lags behind the level of the returns, every stored action looks bad, or every one good.
            # The policy would then flee from the buffer's actions, or cling to them.
            advantages -= weights @ (estimate.policy_returns - estimate.q_values) / (weights.sum() + TINY)
            truncated, ent_coef = weights * advantages, self._entropy_coef(estimate.returns - estimate.q_values)
            correction = (1 - c / estimate.alternative_ratios).relu_() * estimate.weighted_advantages
        objective = truncated * estimate.log_probs + (correction * estimate.alternative_log_probs).sum(0)
        objective = objective + ent_coef * estimate.entropies
        if estimate.overshoots is not None:
            # Beyond a bound all actions have the same value, so nothing else would bring the mean back.
            objective = objective - OVERSHOOT_COEF * self._units()[0] * estimate.overshoots.square().sum(1)
        return -objective.mean()

    def _critic_loss(self, estimate: Estimate) -> th.Tensor:
        """½ (Qret − Q)². For continuous actions, V also regresses on min(1, ρ) (Qret − Q) + V."""
        loss = mse_loss(estimate.q_values, estimate.returns)
        if isinstance(self.action_space, spaces.Box):
            with th.no_grad():
                targets = estimate.values.addcmul(estimate.ratios.clamp(max=1), estimate.returns - estimate.q_values)
            loss = loss + mse_loss(estimate.values, targets)
        return 0.5 * loss

    def _entropy_coef(self, errors: th.Tensor | np.ndarray) -> float:
        if self.ent_coef != "auto":
            return self.ent_coef
        share = self._experience.entropy_share(isinstance(self.action_space, spaces.Discrete))
        deviations = errors - errors.sum() / len(errors)
        return share * math.sqrt(deviations @ deviations / len(errors))

    def _update(self, runs: Runs, descent: Descent) -> tuple[np.ndarray, float]:
        """Take one gradient step. Returns the figures to log, and the share on which the trust region acted."""
        if (accelerator := self._accelerator()) is None:
            outcome = self._backward(runs, descent)
        else:
            outcome = accelerator.backward(runs)
            descent.adopt_gradients()
        descent.step()
        follow(self.average_policy, self.policy, 1 - self.alpha)
        self._n_updates += 1
        return outcome

    def _accelerator(self) -> Accelerator | None:
        networks, average = (actor.networks for actor in self._actors or self._current_actors())
        if networks is None or average is None or not _has_stock_losses(self) or self.trust_region == "parameters":
            return None
        return Accelerator(self, networks, average, self._estimator, self._units(), self._entropy_coef)

    def _backward(self, runs: Runs, descent: Descent) -> tuple[np.ndarray, float]:
        """Set the weights' ``grad`` from the two losses, within the trust region."""
        estimate = self._estimator(self.policy, runs, self.gamma, self.retrace_lambda)
        reward_unit, value_unit = self._units()
        critic_loss = self._critic_loss(estimate) * (self.q_coef / (reward_unit * value_unit))
        policy_loss = self._policy_loss(estimate) * (1 / reward_unit)
        require_finite("critic's loss", critic_loss.item())
        require_finite("policy's loss", policy_loss.item())
        if self.trust_region is None or not estimate.statistics.requires_grad:
            descent.backward(policy_loss + critic_loss)
            share = 0.0
        else:
            outputs = self._current_actors()[1].outputs(index_obs(runs.observations, slice(len(runs.actions))))
            k = self._estimator.divergence_gradient(runs, outputs, estimate.statistics.detach())
            backward = backward_within_statistics if self.trust_region == "statistics" else backward_within_parameters
            share = backward(descent, policy_loss, critic_loss, estimate.statistics, k, self.delta)
        figures = th.stack([estimate.returns, estimate.q_values, estimate.ratios, estimate.entropies])
        return figures.numpy(force=True), share

    def _n_replayed_runs(self) -> int:
        if self.batch_size is not None:
            return math.ceil(self.batch_size / self.n_steps)
        # Large batches from a nearly empty buffer fit its noise and lose the policy's entropy. Later, small ones are
        # too noisy to settle on the best action. A step with Box actions costs more, since the critic values six.
        largest = 160 if isinstance(self.action_space, spaces.Box) else 256
        batch_size = min(self.replay_buffer.size() * self.n_envs // 50, largest)
        return max(self.n_envs, batch_size // self.n_steps)

    def _build_networks(self) -> None:
        super()._build_networks()
        space, self._experience = self.action_space, Experience()
        self._estimator = (
            GaussianEstimator(space, self.device) if isinstance(space, spaces.Box) else DiscreteEstimator()
        )
        if self.auto_scale:
            # The bounds lie two standard deviations out. A wider Gaussian would gain by moving its mean beyond a
            # bound, where clipping removes its noise.
            start_without_units(self.policy, self.policy_kwargs, noise=0.5)
            *_, head = self.policy.advantage_net.modules()
            for weight in head.parameters():
                weight.detach().zero_()
        self.average_policy.load_state_dict(self.policy.state_dict())

    def _scaled_layers(self) -> list[Scaled]:
        units = self._units() if self.auto_scale else (None, None)
        layers = scaled_layers(self.policy, *units)
        if not self._scaling.is_due:  # only new statistics concern the average
            return layers
        pairs = zip(layers, scaled_layers(self.average_policy, *units), strict=False)
        return [layer._replace(followers=[average[:2]]) for layer, average in pairs]

    def _note_steps(self, observations: Obs, rewards: np.ndarray, terminals: np.ndarray) -> None:
        self._experience.add(rewards, terminals)
        self._observe(observations)

    def _units(self) -> tuple[float, float]:
        """The units of rewards and of values."""
        return self._experience.units(self.gamma, undoable_normalizer(self)) if self.auto_scale else (1.0, 1.0)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_estimator", "_experience"]

    def _get_plain_state(self) -> dict[str, Any]:
        return super()._get_plain_state() | {"experience": asdict(self._experience)}

    def _set_plain_state(self, state: dict[str, Any]) -> None:
        super()._set_plain_state(state)
        self._experience = Experience(**state.get("experience", {}))

    def _log_updates(self, updates: list[tuple[np.ndarray, float]]) -> None:
        returns, q_values, ratios, entropies = np.concatenate([figures for figures, _ in updates], axis=1)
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


_has_stock_losses = unchanged(ACERTrust, "_policy_loss", "_critic_loss")
