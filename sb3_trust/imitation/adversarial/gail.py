"""Generative Adversarial Imitation Learning (Ho and Ermon 2016)."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.utils import update_learning_rate
from torch.nn import functional

from sb3_trust._guards import require_finite, restored_on_error
from sb3_trust.core import hyperparameters as rules
from sb3_trust.core.constructors import arguments
from sb3_trust.core.on_policy import BatchedOnPolicyAlgorithm
from sb3_trust.core.replay import ReplayBatch
from sb3_trust.core.rollouts import Rollout, env_actions
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.imitation.adversarial import pretraining
from sb3_trust.imitation.adversarial.discriminator import Discriminator
from sb3_trust.imitation.adversarial.host import LearnerHost
from sb3_trust.imitation.adversarial.learners import off_policy_defaults
from sb3_trust.imitation.adversarial.likelihood import entropy_bonus
from sb3_trust.imitation.adversarial.memory import RolloutMemory
from sb3_trust.imitation.adversarial.replay import judged_steps, terminal_rate
from sb3_trust.imitation.adversarial.steps import (
    Steps,
    concatenate_steps,
    expert_steps,
    normalized,
    raw_rollout,
    rollout_steps,
    usable_rows,
)
from sb3_trust.imitation.base import checksum
from sb3_trust.ops.gradient_penalty import gradient_penalty
from sb3_trust.ops.imitation_rewards import GAIL_REWARDS, absorbing_logit, absorbing_value, ending_logits
from sb3_trust.ops.observations import Obs, flatten_steps
from sb3_trust.trust_region import TRPO
from sb3_trust.units.descent import Descent
from sb3_trust.units.normalization import undoable_normalizer

_LOGS = ("loss", "gradient_penalty", "accuracy", "expert_accuracy", "learner_accuracy")
_WIDTHS = rules.Rule(
    "a list of positive integers",
    lambda widths: isinstance(widths, list | tuple) and all(map(rules.POSITIVE_INT.accepts, widths)),
)


class GAIL(LearnerHost):
    """Generative Adversarial Imitation Learning: an RL learner is rewarded for passing as the expert.

    Paper: https://arxiv.org/abs/1606.03476

    ``model.learner`` is the learner. Its public attributes, such as ``cost_limit``, are the model's too.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, or a policy class of the learner
    :param env: the env to learn in, or its id. Its reward is only logged.
    :param demonstrations: whatever :func:`sb3_trust.demos.load_demonstrations` takes; needed by the time it learns
    :param learner: the class that trains the policy: this package's ``TRPO`` (the default), ``CPO``, ``PCPO``,
        ``PPOLagrangian``, ``SAC``, ``DiscreteSAC`` or ``SoftQ``, SB3's ``PPO`` or ``SAC``, or a subclass
    :param learner_kwargs: arguments of the learner, such as ``n_steps`` or ``cost_limit``
    :param reward_type: with D the discriminator's belief that a step is the expert's, ``"positive"`` is −log(1 − D),
        ``"negative"`` is log D, ``"logit"`` is their sum, and ``"probability"`` is D
    :param absorbing_states: whether a terminal state leads to an absorbing one, which is rewarded as far as the expert
        reaches it more often than the learner. Without it, the reward's sign decides whether ending an episode pays.
    :param pretrain: whether an on-policy learner starts as a noisy clone. Weights that you have loaded are left alone.
    :param multi_head: whether a Discrete action selects one of the discriminator's outputs, rather than being an input
    :param gradient_penalty_coef: weight of the squared slope of the discriminator between expert and learner samples
    :param disc_learning_rate: of the discriminator's Adam; a number, or a function of the progress remaining
    :param disc_batch_size: steps in a minibatch of the discriminator, half of them the expert's
    :param disc_gradient_steps: minibatches in a round of the discriminator
    :param disc_update_interval: an off-policy learner's gradient steps between two rounds. An on-policy learner has
        one round after each rollout.
    :param disc_buffer_size: an on-policy learner's latest steps, from which the discriminator draws half of that
        learner's samples. The other half, or all if this is 0, come from the latest rollout.
    :param disc_max_grad_norm: limit on the norm of the discriminator's gradient, or None
    :param disc_net_arch: widths of the discriminator's hidden layers, which follow its own copy of the policy's kind
        of features extractor
    :param learning_rate: the learner's, if not its default
    :param gamma: the learner's discount factor; by default 0.97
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

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = PPO.policy_aliases
    _rules: ClassVar[dict[str, rules.Rule]] = {
        "reward_type": rules.one_of(*GAIL_REWARDS),
        "pretrain": rules.FLAG,
        "multi_head": rules.FLAG,
        "gradient_penalty_coef": rules.NON_NEGATIVE,
        "disc_learning_rate": rules.NON_NEGATIVE | rules.SCHEDULE,
        "disc_batch_size": rules.integer(2),
        "disc_gradient_steps": rules.POSITIVE_INT,
        "disc_update_interval": rules.POSITIVE_INT,
        "disc_buffer_size": rules.NON_NEGATIVE_INT,
        "disc_max_grad_norm": rules.POSITIVE | rules.NONE,
        "disc_net_arch": _WIDTHS,
    }
    shaping = False
    state_only = False

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str | None,
        demonstrations: Any = None,
        learner: type[BaseAlgorithm] | None = None,
        learner_kwargs: dict[str, Any] | None = None,
        *,
        reward_type: str = "logit",
        absorbing_states: bool = True,
        pretrain: bool = True,
        multi_head: bool = False,
        gradient_penalty_coef: float = 0.03,
        disc_learning_rate: float | Schedule = 3e-3,
        disc_batch_size: int = 512,
        disc_gradient_steps: int = 8,
        disc_update_interval: int = 64,
        disc_buffer_size: int = 32_768,
        disc_max_grad_norm: float | None = 10.0,
        disc_net_arch: Sequence[int] = (64, 64),
        learning_rate: float | Schedule | None = None,
        gamma: float | None = None,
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
        super().__init__(**arguments(locals(), without=(*GAIL._rules, "_init_setup_model")))
        self.reward_type = reward_type
        self.pretrain = pretrain
        self.multi_head = multi_head
        self.gradient_penalty_coef = gradient_penalty_coef
        self.disc_learning_rate = disc_learning_rate
        self.disc_batch_size = disc_batch_size
        self.disc_gradient_steps = disc_gradient_steps
        self.disc_update_interval = disc_update_interval
        self.disc_buffer_size = disc_buffer_size
        self.disc_max_grad_norm = disc_max_grad_norm
        self.disc_net_arch = disc_net_arch
        #: The log ratio of the two sides' rates of terminal steps, and a soft learner's entropy bonus after one
        self._absorbing_logit = self._absorbing_bonus = 0.0
        #: The mean of `_logit_offsets` over the learner's steps in the last round
        self._mean_offset = 0.0
        #: What is taken off every reward of an off-policy learner, the absorbing state's included.
        self._replay_baseline = 0.0
        self._accuracy = 1.0
        self._n_batches = 0
        self._first_checksum: float | None = None
        if _init_setup_model:
            self._setup_model()

    def _logit_offsets(self, steps: Steps) -> th.Tensor:
        """What is added to each step's score f to give its logit."""
        return th.zeros(len(steps), device=self.device)

    def _rewards_from(self, scores: th.Tensor, steps: Steps) -> th.Tensor:
        return GAIL_REWARDS[self.reward_type](scores)

    def _absorbing_rewards_from(self, scores: th.Tensor) -> th.Tensor:
        """The reward of each step after a terminal step that has this score."""
        return GAIL_REWARDS[self.reward_type](ending_logits(scores, self._absorbing_logit))

    def _choose_learner(self) -> type[BaseAlgorithm]:
        return TRPO

    def _learner_defaults(self, learner_class: type[BaseAlgorithm]) -> dict[str, Any]:
        # A learned reward is dense, so a short horizon serves. It also keeps changing, so updates come often.
        # Costs are neither, and keep the constrained learners' own horizon.
        horizons = {"gamma": 0.97, "gae_lambda": 0.8, "cost_gamma": 0.99, "cost_gae_lambda": 0.95}
        on_policy = {"n_steps": max(1024 // self.n_envs, 32), **horizons}
        if issubclass(learner_class, TRPO):
            step = {"target_kl": 0.02, "cg_damping": 0.01, "cg_max_steps": 10}
            return {"learning_rate": 3e-3, "n_critic_updates": 8, **step, **on_policy}
        if issubclass(learner_class, PPO):
            return {"learning_rate": 1e-3, "batch_size": 128, **on_policy}
        return horizons | off_policy_defaults(learner_class)

    def _check_hyperparameters(self) -> None:
        super()._check_hyperparameters()
        if self.multi_head and not isinstance(self.action_space, spaces.Discrete):
            raise ValueError(f"multi_head needs Discrete actions, not {self.action_space}")

    def _check_expert(self, expert: ExpertSteps) -> None:
        usable_rows(expert, self.shaping)

    def _setup_model(self) -> None:
        is_new = not self._has_learner_state
        super()._setup_model()
        action_input = "none" if self.state_only else "head" if self.multi_head else "input"
        self.discriminator = Discriminator(self.policy, self.disc_net_arch, action_input, self.shaping)
        self.discriminator.to(self.device).train(False)
        self.disc_optimizer = th.optim.Adam(self.discriminator.parameters())
        self._memory = RolloutMemory()
        if is_new and isinstance(self.learner, BatchedOnPolicyAlgorithm):
            self._first_checksum = checksum(self.policy)

    def _before_learning(self, reset_num_timesteps: bool) -> None:
        super()._before_learning(reset_num_timesteps)
        # Weights that a user has loaded, or that have been trained, are left as they are.
        if self.pretrain and self._first_checksum == checksum(self.policy):
            pretraining.pretrain(self.learner, self._expert_steps)
        self._first_checksum = None

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        super().set_env(env, force_reset)
        self._memory = RolloutMemory()

    def rollout_rewards(self, rollout: Rollout) -> np.ndarray:
        """Train the discriminator on an on-policy learner's rollout, and give the rewards to put in the env's place."""
        actions, normalizer = env_actions(self)(flatten_steps(rollout.actions)), undoable_normalizer(self)
        raw = rollout_steps(raw_rollout(rollout, normalizer), actions, self.shaping, self.action_space, self.device)
        self._memory.add(raw, self.disc_buffer_size)
        drawn = normalized(self._memory.draw(self._draws_per_round), normalizer)
        self._train_discriminator(drawn, self._memory.terminal_rate())
        return self._learner_rewards(normalized(raw, normalizer), True).cpu().numpy().reshape(rollout.rewards.shape)

    def replay_batches(self, buffer: ReplayBuffer, n_batches: int, batch_size: int) -> Iterator[ReplayBatch]:
        """An off-policy learner's next batches, with the present discriminator's rewards."""

        def rewards(obs: Obs, actions: th.Tensor, next_obs: Obs, terminated: th.Tensor) -> th.Tensor:
            return self._learner_rewards(Steps(obs, actions, next_obs if self.shaping else None, terminated), False)

        while n_batches:
            since_round = self._n_batches % self.disc_update_interval
            if since_round == 0:
                own = judged_steps(buffer, self._draws_per_round, self._vec_normalize_env, self.shaping)
                self._train_discriminator(own, terminal_rate(buffer))
                self.logger.record("rollout/learned_rew_mean", float(self._step_rewards(own).mean()))
            count = min(n_batches, self.disc_update_interval - since_round)
            self._n_batches, n_batches = self._n_batches + count, n_batches - count
            yield from self._draw_batches(buffer, self._shown_share, count, batch_size, rewards, rewards)

    @property
    def _shown_share(self) -> float:
        """The share of an off-policy learner's batch that is the expert's."""
        return 0.0

    def step_share(self) -> float:
        """Unless the user chose ``target_kl``, shorten the steps as the policy nears the expert, and towards the end.

        A policy that matches the expert gets only noise from the discriminator. A trust region would still take full
        steps along that noise, and sooner or later wander into a failure.
        """
        if "target_kl" in self.learner_kwargs:
            return 1.0
        kl_share = float(np.interp(self._accuracy, [0.5, 0.75], [0.05, 1]))
        start, end = self._num_timesteps_at_start, self._total_timesteps
        # A call of a few updates is a slice of a longer run, and has no end to settle for.
        shrinks_from = max((start + end) / 2, start + 10 * self.n_steps * self.n_envs)
        if shrinks_from < end:
            kl_share *= float(np.interp(self.num_timesteps, [shrinks_from, end], [1, 0.1]))
        return kl_share**0.5

    @property
    def _draws_per_round(self) -> int:
        """Steps of each side."""
        return self.disc_gradient_steps * (self.disc_batch_size // 2)

    @th.no_grad()
    def _scores(self, steps: Steps) -> th.Tensor:
        network = self.discriminator
        scores = th.cat([network(network.inputs(part), self.gamma) for part in steps.chunks()])
        require_finite("learned reward", scores)
        return scores

    def _step_rewards(self, steps: Steps) -> th.Tensor:
        return self._rewards_from(self._scores(steps), steps)

    def _learner_rewards(self, steps: Steps, is_rollout: bool) -> th.Tensor:
        """The steps' rewards, with the absorbing state's value added at each terminal step."""
        scores, baseline = self._scores(steps), self._replay_baseline
        rewards = self._rewards_from(scores, steps)
        if is_rollout:
            # Where episodes go on for ever, a constant changes no policy's rank, and only gives the critic work.
            self.logger.record("rollout/learned_rew_mean", baseline := float(rewards.mean()))
        if not self.absorbing_states:
            return rewards
        afterwards = self._absorbing_rewards_from(scores) + self._absorbing_bonus
        return rewards - baseline + absorbing_value(afterwards - baseline, self.gamma) * steps.terminated

    def _train_discriminator(self, own: Steps, own_terminal_rate: float) -> None:
        """One round, on these steps of the learner and as many of the expert."""
        expert, half = self._expert_steps, self.disc_batch_size // 2
        rows, own = self._round_samples(np.random.choice(usable_rows(expert, self.shaping), len(own)), own)
        steps = concatenate_steps([expert_steps(expert, rows, self.shaping, self.device), own])
        offsets = self._logit_offsets(steps)
        # Each row is a balanced minibatch, with the expert's steps first.
        minibatches = np.hstack(list(np.arange(len(steps)).reshape(2, -1, half)))

        rate = self.disc_learning_rate
        update_learning_rate(self.disc_optimizer, rate(self._current_progress_remaining) if callable(rate) else rate)
        descent = Descent(self.disc_optimizer, fast_path=self.fast_path, max_norm=self.disc_max_grad_norm)
        with restored_on_error(self.discriminator.state_dict().values()):
            self.discriminator.update_scales(steps)
            self.discriminator.train(True)
            results = [self._discriminator_step(descent, steps[rows], offsets[rows]) for rows in minibatches]
            self.discriminator.train(False)
        means = dict(zip(_LOGS, th.stack(results).mean(0).tolist(), strict=True))
        self._accuracy = means["accuracy"]
        for key, mean in means.items():
            self.logger.record(f"discriminator/{key}", mean)

        self._mean_offset = float(offsets[len(own) :].mean())
        if self.absorbing_states:
            self._judge_absorbing_state(float(expert.terminated.mean()), own_terminal_rate, own[:half])

    def _round_samples(self, rows: np.ndarray, own: Steps) -> tuple[np.ndarray, Steps]:
        """The expert's rows and the learner's steps that a round trains on, given those that were drawn."""
        return rows, own

    def _judge_absorbing_state(self, expert_rate: float, own_rate: float, own: Steps) -> None:
        if expert_rate or own_rate:  # otherwise there is no news of it, and the last verdict stands
            self._absorbing_logit = absorbing_logit(expert_rate, own_rate)
        self._absorbing_bonus = entropy_bonus(self.learner, own.observations)
        typical = float(self._absorbing_rewards_from(th.zeros(()))) + self._absorbing_bonus
        self.logger.record("discriminator/absorbing_reward", typical)

    def _discriminator_step(self, descent: Descent, steps: Steps, offsets: th.Tensor) -> th.Tensor:
        """Descend on a minibatch whose first half is the expert's, and return the values of ``_LOGS``."""
        network, half = self.discriminator, len(steps) // 2
        inputs = network.inputs(steps)
        logits = network(inputs, self.gamma) + offsets
        is_expert = th.arange(len(steps), device=self.device) < half
        loss = self._discriminator_loss(logits, is_expert)
        penalty = th.zeros_like(loss)
        if self.gradient_penalty_coef:
            shown, own = zip(*(part.chunk(2) for part in inputs), strict=True)
            penalty = gradient_penalty(lambda points: network(points, self.gamma), shown, own)
        descent(loss + self.gradient_penalty_coef * penalty, "discriminator loss")
        accuracies = ((logits > 0) == is_expert).float().view(2, half).mean(1)
        return th.stack([loss, penalty, accuracies.mean(), *accuracies]).detach()

    def _discriminator_loss(self, logits: th.Tensor, is_expert: th.Tensor) -> th.Tensor:
        """The loss to which the gradient penalty is added. Both arguments are (batch,)."""
        return functional.binary_cross_entropy_with_logits(logits, is_expert.float())

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_memory"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "discriminator", "disc_optimizer"], variables
