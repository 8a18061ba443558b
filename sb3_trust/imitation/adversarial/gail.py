"""Generative Adversarial Imitation Learning (Ho and Ermon 2016)."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule

from sb3_trust.common.constructors import arguments
from sb3_trust.common.hyperparameters import Rule, one_of
from sb3_trust.imitation.adversarial.base import AdversarialAlgorithm
from sb3_trust.imitation.adversarial.steps import Steps
from sb3_trust.ops.imitation_rewards import GAIL_REWARDS


class GAIL(AdversarialAlgorithm):
    """Generative Adversarial Imitation Learning: an RL learner is rewarded for passing as the expert.

    Paper: https://arxiv.org/abs/1606.03476

    ``model.learner`` is the learner. Its attributes are the model's too, such as ``cost_limit`` and ``replay_buffer``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, or a policy class of the learner
    :param env: the env to learn in, or its id. Its reward is only logged.
    :param demonstrations: whatever :func:`sb3_trust.demos.load_demonstrations` takes; needed by the time it learns
    :param learner: the class that trains the policy: this package's ``TRPO`` (the default), ``CPO``, ``PCPO``,
        ``PPOLagrangian``, ``DiscreteSAC`` or ``SoftQ``, SB3's ``PPO`` or ``SAC``, or a subclass
    :param learner_kwargs: arguments of the learner, such as ``n_steps`` or ``cost_limit``
    :param reward_type: with D the discriminator's belief that a step is the expert's, ``"positive"`` is −log(1 − D),
        ``"negative"`` is log D, and ``"logit"`` is their sum
    :param absorbing_states: whether a terminal state leads to an absorbing one, which is rewarded as far as the expert
        reaches it more often than the learner. Without it, the reward's sign decides whether ending an episode pays.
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
    :param fast_path: whether stock MLPs on the CPU act through NumPy, and Adam is fused. The algorithm is the same.
    :param stats_window_size: episodes over which the logged return is averaged
    :param tensorboard_log: the folder for TensorBoard's logs, or None
    :param policy_kwargs: further arguments for the learner's policy
    :param verbose: 0 prints nothing, 1 prints progress, 2 prints debug messages
    :param seed: seeds the random generators
    :param device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU where there is one
    """

    _rules: ClassVar[dict[str, Rule]] = {"reward_type": one_of(*GAIL_REWARDS)}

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
        fast_path: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        self.reward_type = reward_type
        super().__init__(**arguments(locals(), without=("reward_type",)))

    def _rewards_from(self, scores: th.Tensor, steps: Steps) -> th.Tensor:
        return GAIL_REWARDS[self.reward_type](scores)

    def _absorbing_reward_from(self, logit: float) -> float:
        return float(GAIL_REWARDS[self.reward_type](th.tensor(logit)))
