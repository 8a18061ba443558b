"""Adversarial Soft Advantage Fitting (Barde et al. 2020), and its per-step form ASQF."""

from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust._guards import restored_on_error
from sb3_trust.core.constructors import arguments
from sb3_trust.core.hyperparameters import FLAG, NONE, POSITIVE, POSITIVE_INT, Rule, integer
from sb3_trust.core.rollouts import Rollout, env_actions
from sb3_trust.demos.cloning import observe_expert
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.imitation.base import checksum
from sb3_trust.imitation.cloning import CloningInRounds
from sb3_trust.imitation.likelihood import Samples, actor_outputs
from sb3_trust.imitation.outcome import warn_if_unlike_expert
from sb3_trust.ops.observations import concatenate_obs, flatten_steps, map_obs, row_chunks
from sb3_trust.ops.windows import Windows, cross_entropy, slide_windows

#: Pretraining sees as many demonstrated steps as ``learn()`` takes env steps, up to what BC sees by default.
_MOST_CLONED = 100_000


class _PolicyAsDiscriminator(CloningInRounds):
    """Each round, trains the policy to tell the expert's windows from those that it has just produced."""

    _rules: ClassVar[dict[str, Rule]] = {
        "batch_size": integer(2),
        "n_epochs": POSITIVE_INT,
        "max_grad_value": POSITIVE | NONE,
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        demonstrations: Any = None,
        learning_rate: float | Schedule | None = None,
        n_steps: int = 2048,
        batch_size: int = 1024,
        n_epochs: int = 20,
        max_grad_norm: float | None = 1.0,
        max_grad_value: float | None = None,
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
        super().__init__(**arguments(locals(), without=("n_epochs", "max_grad_value")))
        self.n_epochs = n_epochs
        self.max_grad_value = max_grad_value
        if _init_setup_model:
            self._setup_model()

    def _windows(self, episode_lengths: np.ndarray, stream_lengths: np.ndarray) -> Windows:
        """The windows over steps that form these episodes, and these unbroken streams of episodes."""
        return slide_windows(episode_lengths, 1)

    def _store(self, rollout: Rollout, buffer: RolloutBuffer) -> None:
        self._rollout = rollout

    def _scores(self, batch: Samples) -> th.Tensor:
        """What the discriminator sets against log π_old(a|s) at each step."""
        return self._log_probs(batch)

    def _loss(self, expert_logits: th.Tensor, own_logits: th.Tensor) -> th.Tensor:
        """The discriminator's loss, given its logits for a minibatch of the expert's and of the policy's windows."""
        return cross_entropy(expert_logits, own_logits)

    def train(self) -> None:
        """Fit the policy to the latest rollout and the demonstrations."""
        observe_expert(self, self._expert_steps)
        samples, minibatches = self._plan_round()
        self.policy.set_training_mode(False)
        with th.no_grad():
            chunks = row_chunks(samples.observations, 2**24)
            old_log_probs = th.cat([self._log_probs(samples[rows]) for rows in chunks])

        self.policy.set_training_mode(True)
        descent = self._descent(self.policy.optimizer, self.max_grad_norm, self.max_grad_value)
        losses, correct = [], []
        with restored_on_error(self.policy.parameters()):
            for done, windows in enumerate(minibatches):
                self._set_rate(self._share_left(self._rollout.rewards.size, done / len(minibatches)))
                steps = th.as_tensor(windows.steps(), device=self.device)
                # logit(w) = Σ over t in w of (log π(aₜ|sₜ) − log π_old(aₜ|sₜ))
                expert_logits, own_logits = windows.sums(self._scores(samples[steps]) - old_log_probs[steps]).chunk(2)
                losses.append(descent(self._loss(expert_logits, own_logits), "discriminator loss"))
                correct += [expert_logits > 0, own_logits <= 0]

        self._n_updates += self.n_epochs
        n_own = self._rollout.rewards.size
        self.logger.record("train/loss", float(np.mean(losses)))
        self.logger.record("train/accuracy", th.cat(correct).float().mean().item())
        self.logger.record("train/expert_log_prob", float(old_log_probs[n_own:].mean()))
        self.logger.record("train/entropy_loss", float(old_log_probs[:n_own].mean()))
        self._log_progress()

    def _plan_round(self) -> tuple[Samples, list[Windows]]:
        """The round's steps, the policy's first, and its minibatches of windows, whose first half is the expert's."""
        rollout, expert = self._rollout, self._expert_steps
        n_steps, n_envs = rollout.dones.shape
        ends = rollout.dones.T.copy()
        ends[:, -1] = True
        own = self._windows(np.diff(np.flatnonzero(ends), prepend=-1), np.full(n_envs, n_steps))
        shown = self._windows(expert.lengths, np.array([len(expert)]))

        # An epoch takes each of the policy's windows once, and as many of the expert's.
        n_drawn = self.n_epochs * len(own)
        own_order = np.concatenate([np.random.permutation(len(own)) for _ in range(self.n_epochs)])
        shown_order = np.concatenate([np.random.permutation(len(shown)) for _ in range(-(-n_drawn // len(shown)))])
        shown_order = shown_order[:n_drawn]
        # Only the expert steps that were drawn are scored, so a round costs no more with a larger set.
        used = np.unique(shown[np.unique(shown_order)].steps())
        starts = np.stack([ends.size + np.searchsorted(used, shown.starts[shown_order]), own.starts[own_order]])
        lengths = np.stack([shown.lengths[shown_order], own.lengths[own_order]])

        per_epoch = int(np.clip(round(lengths.sum() / self.n_epochs / self.batch_size), 1, len(own)))
        cuts = np.arange(self.n_epochs * per_epoch + 1) * len(own) // per_epoch
        minibatches = [Windows(starts[:, a:b].ravel(), lengths[:, a:b].ravel()) for a, b in pairwise(cuts)]

        def env_by_env(steps: Any) -> Any:
            return flatten_steps(map_obs(lambda part: part.swapaxes(0, 1), steps))

        # The demonstrations hold clipped actions, so the policy's are scored as the env got them too.
        obs = concatenate_obs([env_by_env(rollout.observations), expert.observations(used)])
        actions = np.concatenate([env_actions(self)(env_by_env(rollout.actions)), expert.actions[used]])
        # The discriminator must treat both sides alike, so it uses masks only if the demonstrations have them too.
        masks = None
        if rollout.masks is not None and expert.action_masks is not None:
            masks = np.concatenate([env_by_env(rollout.masks), expert.action_masks[used]])
        return Samples.of(self.policy, obs, actions, masks), minibatches

    def _after_learning(self) -> None:
        warn_if_unlike_expert(self, self._expert_steps)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_rollout"]


class ASAF(_PolicyAsDiscriminator):
    """Adversarial Soft Advantage Fitting: imitation with no reward and no critic. The discriminator is the policy.

    Paper: https://arxiv.org/abs/2006.13258

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, or an ``ActorCriticPolicy`` class
    :param env: the env to learn in, or its id. Its reward is only logged.
    :param demonstrations: whatever :func:`sb3_trust.demos.load_demonstrations` takes; needed by the time it learns
    :param window_size: steps that the discriminator judges together. 1 is ASAF-1, and None takes whole episodes.
    :param window_stride: steps between the starts of two windows; by default the size
    :param windows_cross_episodes: slide over the whole stream of steps, for tasks with very short episodes
    :param learning_rate: a number, or a function of the remaining progress (from 1 to 0). By default it falls from
        3e-3 to 0 over each ``learn()``.
    :param n_steps: steps that each env takes in a round
    :param batch_size: steps in a minibatch, the expert's and the policy's together. It is rounded to whole windows,
        of which each side has the same number and at least one.
    :param n_epochs: passes over a round's windows
    :param max_grad_norm: limit on the gradient's norm, or None
    :param max_grad_value: limit on each of the gradient's elements, applied first, or None
    :param fast_path: whether a stock MLP on the CPU takes shortcuts. The algorithm is the same.
    :param stats_window_size: episodes over which the logged return is averaged
    :param tensorboard_log: the folder for TensorBoard's logs, or None
    :param policy_kwargs: further arguments for the policy
    :param verbose: 0 prints nothing, 1 prints progress, 2 prints debug messages
    :param seed: seeds the random generators
    :param device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU where there is one
    :param auto_scale: learn the same whatever the units of Box observations and actions
    :param use_masking: take only the actions that the env's masks allow
    :param pretrain: whether a new policy starts as a clone. By default it does if the actions are a Box and
        ``learning_rate`` is not given. Weights that you have loaded are left alone.
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "window_size": POSITIVE_INT | NONE,
        "window_stride": POSITIVE_INT | NONE,
        "windows_cross_episodes": FLAG,
        "pretrain": FLAG | NONE,
    }
    _first_checksum: float | None = None

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        demonstrations: Any = None,
        window_size: int | None = 32,
        window_stride: int | None = None,
        windows_cross_episodes: bool = False,
        learning_rate: float | Schedule | None = None,
        n_steps: int = 2048,
        batch_size: int = 1024,
        n_epochs: int = 20,
        max_grad_norm: float | None = 1.0,
        max_grad_value: float | None = None,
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
        pretrain: bool | None = None,
    ) -> None:
        self.pretrain = pretrain
        self.window_size = window_size
        self.window_stride = window_stride
        self.windows_cross_episodes = windows_cross_episodes
        super().__init__(**arguments(locals(), without=tuple(ASAF._rules)))
        if _init_setup_model:
            self._first_checksum = checksum(self.policy)

    def _setup_learn(self, total_timesteps: int, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        setup = super()._setup_learn(total_timesteps, *args, **kwargs)
        # A new Gaussian's own windows lie far from the expert's, and there the loss only moves its mean at random.
        by_default = isinstance(self.action_space, spaces.Box) and self.learning_rate is None
        if (by_default if self.pretrain is None else self.pretrain) and self._first_checksum == checksum(self.policy):
            self._clone(self._expert_steps, min(total_timesteps, _MOST_CLONED))
        return setup

    def _check_hyperparameters(self) -> None:
        super()._check_hyperparameters()
        if self.window_size is None and (self.window_stride is not None or self.windows_cross_episodes):
            name = "windows_cross_episodes" if self.windows_cross_episodes else "window_stride"
            raise ValueError(f"{name} needs an integer window_size; None takes whole episodes")

    def _check_expert(self, expert: ExpertSteps) -> None:
        super()._check_expert(expert)
        if self.window_size != 1 and not expert.in_order:
            raise ValueError(
                f"window_size={self.window_size} needs consecutive steps, but the demonstrations are single steps in "
                "no known order. Pass window_size=1, or give whole episodes (obs one longer than acts, or with "
                "has_final_obs=False)."
            )

    def _windows(self, episode_lengths: np.ndarray, stream_lengths: np.ndarray) -> Windows:
        runs = stream_lengths if self.windows_cross_episodes else episode_lengths
        return slide_windows(runs, self.window_size, self.window_stride)


class ASQF(_PolicyAsDiscriminator):
    """Adversarial Soft Q-Fitting: ASAF's per-step form for Discrete actions.

    The policy is softmax(f), and a step's logit is f(s, a) − log π_old(a|s).
    The arguments are those of :class:`ASAF`, without the windows.
    """

    _action_spaces = (spaces.Discrete,)

    def _scores(self, batch: Samples) -> th.Tensor:
        outputs = actor_outputs(self.policy, batch.observations)
        if batch.masks is None:
            return outputs.gather(1, batch.actions[:, None])[:, 0]
        # f is log π plus a level for the state, and only π depends on the mask.
        return self._log_probs(batch) + outputs.logsumexp(1)
