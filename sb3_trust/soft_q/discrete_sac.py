"""Soft Actor-Critic for discrete actions."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.core.constructors import arguments
from sb3_trust.core.demo_replay import demonstration_buffer
from sb3_trust.core.hyperparameters import FLAG, NON_NEGATIVE, NONE, POSITIVE, POSITIVE_INT, Rule, one_of
from sb3_trust.core.replay import TrustReplayBuffer, choose_buffer_class
from sb3_trust.core.temperature import AUTOMATIC, entropy_target, initial_temperature, is_automatic, within_bounds
from sb3_trust.demos import load_demonstrations
from sb3_trust.demos.cloning import observe_expert
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.fast import unchanged
from sb3_trust.ops.observations import Obs
from sb3_trust.ops.soft_losses import cloning_loss
from sb3_trust.ops.soft_values import log_policy, mean_entropy, policy_value, soft_value
from sb3_trust.soft_q.accelerator import Accelerator, critic_slopes, is_taken, softmax, transposed
from sb3_trust.soft_q.core import Transitions, _SoftQCore
from sb3_trust.soft_q.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, SoftQPolicy
from sb3_trust.soft_q.units import is_new

__all__ = ["DiscreteSAC"]

_DEFAULT_OPTIMISM = 0.2
#: With one step, a rare reward spreads more slowly than the values' errors grow. With more, an action is blamed for the
#: random ones that followed it, so the default falls to one step half-way through exploring.
_DEFAULT_N_STEPS = 2
#: What an episode's end costs until the first reward, in temperatures. Such an action is then seldom repeated.
_DEAD_END = 6.0
#: For about this many updates the values move too fast for a long average. Later the policy swings, and needs one.
_EARLY_UPDATES = 4000


class DiscreteSAC(_SoftQCore):
    """Soft Actor-Critic for Discrete action spaces (Haarnoja et al. 2018; Christodoulou 2019).

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a subclass of ``SoftQPolicy``
    :param env: The env or its id.
    :param learning_rate: Adam's learning rate for all networks, or a function of the progress remaining (1 to 0)
    :param buffer_size: Transitions that the replay buffer holds, over all envs
    :param learning_starts: Steps of uniformly random valid actions before learning starts
    :param batch_size: Transitions in each gradient step
    :param tau: How far each Polyak update moves the target critics
    :param gamma: Discount factor
    :param train_freq: Steps of each env between updates, or a tuple such as ``(2, "episode")``
    :param gradient_steps: Gradient steps in each update; -1 takes one for each transition collected
    :param replay_buffer_class: For instance ``HerReplayBuffer``; by default chosen from the observation space
    :param replay_buffer_kwargs: Arguments of the replay buffer
    :param optimize_memory_usage: Whether to store each observation once. Time limits still bootstrap.
    :param n_steps: Rewards to sum before bootstrapping. By default 2 for the first 40% of ``learn()`` and then 1. It is
        always 1 where the targets include the entropy or the replay buffer cannot sum rewards.
    :param ent_coef: The temperature: a number, ``"auto"`` to learn it, or ``"auto_0.1"`` to learn it from 0.1.
        Only with a number do the critics' targets include the entropy of future steps.
    :param target_update_interval: Gradient steps between two Polyak updates
    :param target_entropy: The policy's mean entropy, in nats, that a learnt temperature aims for. ``"auto"`` falls
        from 0.7 to 0.1 times log(number of valid actions) over the first 80% of ``learn()``.
    :param use_actor: Whether a separate network learns the policy, which is otherwise softmax(Q / temperature)
    :param ent_coef_learning_rate: Step size of gradient descent on the logarithm of the temperature
    :param averaging_window: ``predict`` acts with the weights' running average over about this many gradient steps,
        or fewer early in training. 1 takes the newest weights.
    :param max_grad_norm: Largest norm of the critics' gradient, and of the actor's; ``None`` for no clipping
    :param optimism: Weight of a loss that narrows the gap from each action's value to the best one's, so that untried
        actions get tried. It falls to 0 over the first 80% of ``learn()``. By default it starts at 0.2 if the
        temperature is learnt, and is 0 otherwise. Until the first reward it also avoids actions that end an episode.
    :param fast_path: Whether stock MLPs run through NumPy, and Adam is fused. The algorithm is the same.
    :param stats_window_size: Episodes over which the logged return and length are averaged
    :param tensorboard_log: Folder for TensorBoard's logs, if any
    :param policy_kwargs: Arguments of :class:`~sb3_trust.soft_q.SoftQPolicy`, such as ``net_arch`` and ``n_critics``
    :param verbose: 0 for no output, 1 for progress, 2 for debugging
    :param seed: Seed of the random generators
    :param device: Where the networks run; ``"auto"`` takes a GPU if there is one
    :param demonstrations: Episodes of a controller to improve on, with their rewards, in any form that
        :func:`sb3_trust.demos.load_demonstrations` takes. They are not saved with the model.
    :param demonstration_share: The share of each batch that comes from the demonstrations
    :param cloning_weight: How strongly the policy is drawn to the demonstrated actions. By default it fades from 1
        to 0, as ``optimism`` does.
    :param auto_scale: Whether learning is made independent of the units of the observations and rewards
    :param use_masking: Whether to keep to the env's ``action_masks()`` or ``info["action_mask"]``
    """

    policy: SoftQPolicy
    _chose_n_steps = False
    #: Whether a new model has yet to see a reward, so that its critics only tell which actions end an episode.
    _is_searching = False
    #: The most that any step so far would be worth if it were repeated for ever, or ended its episode.
    _best_repeated = 0.0
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    _rules: ClassVar[dict[str, Rule]] = {
        "ent_coef": POSITIVE | AUTOMATIC,
        "target_entropy": one_of("auto") | POSITIVE,
        "use_actor": FLAG,
        "ent_coef_learning_rate": NON_NEGATIVE,
        "averaging_window": POSITIVE_INT,
        "cloning_weight": NON_NEGATIVE | NONE,
    }

    def __init__(
        self,
        policy: str | type[SoftQPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 128,
        tau: float = 0.05,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        ent_coef: str | float = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        use_actor: bool = False,
        ent_coef_learning_rate: float = 0.01,
        averaging_window: int = 2500,
        max_grad_norm: float | None = 10.0,
        optimism: float | None = None,
        fast_path: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        demonstrations: Any = None,
        demonstration_share: float = 0.25,
        cloning_weight: float | None = None,
        auto_scale: bool = True,
        use_masking: bool = False,
    ) -> None:
        given = arguments(locals(), without=("demonstrations", "demonstration_share", "_init_setup_model"))
        super().__init__(**arguments(given, without=tuple(DiscreteSAC._rules)))
        self.ent_coef = ent_coef
        self.target_entropy = target_entropy
        self.use_actor = use_actor
        self.ent_coef_learning_rate = ent_coef_learning_rate
        self.averaging_window = averaging_window
        self.demonstrations, self.demonstration_share = demonstrations, demonstration_share
        self.cloning_weight = cloning_weight
        #: The largest absolute reward so far
        self._reward_scale = 0.0
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        if self.n_steps is None:
            self._require_spaces()
            sums = issubclass(choose_buffer_class(self.replay_buffer_class, self.observation_space), TrustReplayBuffer)
            self.n_steps = _DEFAULT_N_STEPS if sums and not self._backs_up_entropy else 1
            self._chose_n_steps = True
        if self.optimism is None:
            self.optimism = _DEFAULT_OPTIMISM if is_automatic(self.ent_coef) else 0.0
        super()._setup_model()
        most = math.log(self.policy.n_actions)
        if not isinstance(self.target_entropy, str) and self.target_entropy >= most:
            raise ValueError(
                f"target_entropy must be below {most:.3f}, the entropy of a uniform choice among "
                f"{self.policy.n_actions} actions, not {self.target_entropy}"
            )
        self.policy.temperature.fill_(initial_temperature(self.ent_coef))
        if self.env is not None:
            self._read_demonstrations()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "demonstrations"]

    def _accept_buffer(self, buffer: Any, path: Any, truncate_last_traj: bool) -> None:
        if self._chose_n_steps and not isinstance(buffer, TrustReplayBuffer):
            self.n_steps = 1
        super()._accept_buffer(buffer, path, truncate_last_traj)

    def _read_demonstrations(self) -> None:
        self._demonstration_buffer = None
        if self.demonstrations is not None:
            assert self.env is not None
            self.demonstrations = load_demonstrations(self.demonstrations)
            self._demonstration_buffer = demonstration_buffer(self, ExpertSteps(self.demonstrations, self.env))

    def _before_learning(self, reset_num_timesteps: bool) -> None:
        super()._before_learning(reset_num_timesteps)
        self._read_demonstrations()

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        setup = super()._setup_learn(*args, **kwargs)
        if self._demonstration_buffer is not None and self._scaling.is_waiting:
            # The demonstrations reach states that the warm-up's random actions do not.
            observe_expert(self, ExpertSteps(self.demonstrations, self.env))  # type: ignore[arg-type]
        return setup

    def _train(self, gradient_steps: int, batch_size: int) -> None:
        if self._chose_n_steps and self.n_steps == _DEFAULT_N_STEPS and self._reward_source is None:
            for buffer in (self.replay_buffer, self._demonstration_buffer):
                if isinstance(buffer, TrustReplayBuffer):
                    buffer.n_steps = self.n_steps if self._exploration_share > 0.5 and not self._is_searching else 1
        super()._train(gradient_steps, batch_size)

    def _measure_rewards(self, batch: Transitions) -> None:
        if not self._n_updates:
            explores = self.optimism > 0 and is_automatic(self.ent_coef) and self._reward_source is None
            self._is_searching = explores and is_new(self.policy.critic) and not batch.rewards.any()
        elif self._is_searching and batch.rewards.any():
            self._is_searching = False
            for critic in self._critics():
                critic.zero_outputs()
        super()._measure_rewards(batch)
        before, rewards = self._reward_scale, batch.rewards.numpy(force=True)
        self._reward_scale = max(before, float(np.abs(rewards).max()))
        repeated = rewards / np.maximum(1 - batch.discounts.numpy(force=True), 1e-12)
        self._best_repeated = max(self._best_repeated, float(repeated.max()))
        if not before and self.ent_coef == "auto" and self.policy.temperature.item() == 1:
            self.policy.temperature.fill_(self._unit)

    def _share_coefficients(self) -> None:
        if not is_automatic(self.ent_coef):
            self.policy.temperature.fill_(initial_temperature(self.ent_coef))

    def _policy_arguments(self) -> dict[str, Any]:
        if "use_actor" in self.policy_kwargs:
            raise ValueError("use_actor is an argument of DiscreteSAC itself, not one of its policy_kwargs")
        return self.policy_kwargs | {"use_actor": self.use_actor}

    def _update(self, batch: Transitions, accelerator: Accelerator | None) -> dict[str, float]:
        policy, temperature = self.policy, self.policy.temperature.item()
        if self._is_searching:
            # Among many traps, uniformly random actions can take tens of thousands of steps to reach a goal.
            costs = (batch.discounts == 0) * (-_DEAD_END * temperature)
            batch = batch._replace(rewards=costs, discounts=th.zeros_like(costs))
        if accelerator is None:
            logs = self._step_networks(batch, temperature)
        else:
            logs = self._step_by_accelerator(batch, temperature, accelerator)
        logs["ent_coef"] = temperature
        window = min(self.averaging_window, 1 + max(self._n_updates / 20, (self._n_updates - _EARLY_UPDATES) / 3))
        self._follow(policy.average, policy._acting_network, 1 / window, accelerator)
        if is_automatic(self.ent_coef) and not self._is_searching:
            # Random actions would lead away from the states that a controller has shown how to handle.
            exploration = 0.0 if self._has_demonstrations(batch) else self._exploration_share
            logs["target_entropy"] = entropy_target(self.target_entropy, exploration, policy.n_actions, batch.masks)
            excess = logs["entropy"] - logs["target_entropy"]
            logs["ent_coef_loss"] = math.log(temperature) * excess
            # A step of gradient descent on log T, which does not depend on the rewards' unit.
            proposed = temperature * math.exp(-self.ent_coef_learning_rate * excess)
            policy.temperature.fill_(within_bounds(proposed, temperature, self._reward_scale))
        return logs

    def _step_networks(self, batch: Transitions, temperature: float) -> dict[str, float]:
        policy, cloning, logs = self.policy, self._cloning_weight(batch), {}
        q = policy.critic(batch.observations)
        critic_loss, logs["critic_loss"] = self._critic_objective(q, batch)
        if cloning:
            # The demonstrations say nothing of other actions, so their values have to be held below the shown one's.
            critic_loss = critic_loss + cloning * temperature / self._unit * self._cloning_loss(q / temperature, batch)
        lowest = q.detach().amin(0)
        if policy.actor is None:
            log_probs = log_policy(lowest / temperature, batch.masks)
        else:
            logits = policy.actor(batch.observations)
            log_probs = log_policy(logits[0], batch.masks)
            actor_loss = self._actor_loss(log_probs, lowest, temperature, batch)
            logs["actor_loss"], actor_loss = actor_loss.item(), actor_loss / self._unit
            if cloning:
                actor_loss = actor_loss + cloning * self._cloning_loss(logits, batch)
            self._descent_of(policy.actor, self.max_grad_norm)(actor_loss, "actor loss")
        self._descent_of(policy.critic, self.max_grad_norm)(critic_loss, "critic loss")
        return logs | {"entropy": mean_entropy(log_probs.detach(), batch.masks)}

    def _has_stock_losses(self) -> bool:
        return not self.use_actor and _is_unchanged(self)

    @np.errstate(over="ignore", invalid="ignore")
    def _step_by_accelerator(self, batch: Transitions, temperature: float, nets: Accelerator) -> dict[str, float]:
        """The work of ``_step_networks``, done faster."""
        unit, size, is_soft = self._unit, batch.rewards.shape[0], self._backs_up_entropy
        following, allowed = nets.target(batch.next_observations), transposed(batch.masks)
        following = following.min(0) if is_soft else following.sum(0) / len(following)
        probs, log_probs = softmax(following / temperature, transposed(batch.next_masks))
        next_values = (probs * (following - temperature * log_probs if is_soft else following)).sum(0)
        q, next_values = nets.critic(batch.observations), np.minimum(next_values, np.float32(self._highest_value))
        errors, slopes = critic_slopes(q, batch, next_values, self.optimism * self._exploration_share)
        slopes = slopes * np.float32(1 / (size * unit**2))
        if cloning := self._cloning_weight(batch):
            shown = slice(-batch.n_demonstrated, None)
            misses = softmax(q[..., shown] / temperature)[0] - is_taken(batch.actions[shown], q.shape[1])
            slopes[..., shown] += (cloning / (unit * batch.n_demonstrated)) * misses
        nets.critic.backward(slopes, self._scaling, unit)
        nets.critic.step("critic loss", self.max_grad_norm)
        loss, entropy = np.vdot(errors, errors) / 2, -np.vdot(*softmax(q.min(0) / temperature, allowed))
        return {"critic_loss": float(loss) / size, "entropy": float(entropy) / size}

    def _actor_loss(self, log_probs: th.Tensor, q: th.Tensor, temperature: float, batch: Transitions) -> th.Tensor:
        """The batch's mean of Σ_a π(a) (T log π(a) − Q(a)), from (batch, n_actions) tensors."""
        return -policy_value(q, log_probs, temperature, batch.masks).mean()

    def _has_demonstrations(self, batch: Transitions) -> bool:
        """Whether the batch ends with steps of our own ``demonstrations``, rather than of an imitation algorithm's."""
        return self._demonstration_buffer is not None and batch.n_demonstrated > 0

    def _cloning_weight(self, batch: Transitions) -> float:
        if self.cloning_weight is None:
            return self._exploration_share if self._has_demonstrations(batch) else 0.0
        return self.cloning_weight if batch.n_demonstrated else 0.0

    def _cloning_loss(self, logits: th.Tensor, batch: Transitions) -> th.Tensor:
        """Draws (n_members, batch, n_actions) logits towards the demonstrated actions."""
        return cloning_loss(logits[:, -batch.n_demonstrated :], batch.actions[-batch.n_demonstrated :])

    @property
    def _backs_up_entropy(self) -> bool:
        """With a learnt temperature, the entropy of future steps would pay the agent for staying alive."""
        return not is_automatic(self.ent_coef)

    @property
    def _highest_value(self) -> float:
        """What no sum of the rewards seen so far can exceed. Without this limit, the values' errors feed on themselves.

        It is not known before a positive reward, or where entropy or an imitation algorithm adds to the rewards.
        """
        is_known = self._best_repeated > 0 and not self._backs_up_entropy and self._reward_source is None
        return self._best_repeated if is_known else math.inf

    def _next_values(self, batch: Transitions) -> th.Tensor:
        """V(s′) = Σ_a π(a|s′) (Q̄(s′, a) − T log π(a|s′)), with Q̄ the target critics' minimum.

        Without the entropy term, Q̄ is their mean. The minimum takes a little off at every step, and with no bonus to
        offset it, that would make ending an episode look better than it is.
        """
        policy, obs, masks = self.policy, batch.next_observations, batch.next_masks
        values, temperature, is_soft = policy.critic_target(obs), policy.temperature.item(), self._backs_up_entropy
        q = values.amin(0) if is_soft else values.mean(0)
        if is_soft and policy.actor is None:
            return soft_value(q, temperature, masks)
        logits = q / temperature if policy.actor is None else policy.actor(obs)[0]
        values = policy_value(q, log_policy(logits, masks), temperature if is_soft else 0.0, masks)
        return values.clamp(max=self._highest_value)

    @th.no_grad()
    def _entropy_bonus(self, obs: Obs) -> float:
        """What the critics' targets add to a step's reward for its entropy, on average over these observations."""
        if not self._backs_up_entropy:
            return 0.0
        return self.policy.temperature.item() * mean_entropy(log_policy(self.policy.logits(obs)))


_is_unchanged = unchanged(
    DiscreteSAC, "_step_networks", "_critic_objective", "_critic_loss", "_cloning_loss", "_next_values"
)
