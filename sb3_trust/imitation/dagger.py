"""DAgger: cloning on the states that the learner itself meets (Ross et al. 2011)."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.type_aliases import GymEnv, Schedule
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage

from sb3_trust._guards import restored_on_error
from sb3_trust.core.acting import Actor
from sb3_trust.core.constructors import arguments
from sb3_trust.core.hyperparameters import POSITIVE_INT, UNIT, Rule
from sb3_trust.core.rollouts import Rollout
from sb3_trust.demos import Demonstrations, load_demonstrations
from sb3_trust.demos.cloning import observe_expert
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.deploy.fitting import require_fit
from sb3_trust.deploy.policy import Moment, Policy
from sb3_trust.deploy.sources import as_policy
from sb3_trust.imitation.cloning import CloningInRounds
from sb3_trust.imitation.labels import Labels
from sb3_trust.imitation.likelihood import Samples
from sb3_trust.ops.observations import Obs, concatenate_obs, obs_parts
from sb3_trust.units.normalization import observation_normalizer


class DAgger(CloningInRounds):
    """Dataset aggregation: asks an expert what it would do in each state that the learner meets, and clones it.

    Each step of ``learn`` asks for one label, and a saved model keeps them all.
    Paper: https://arxiv.org/abs/1011.0686

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"``, or an ``ActorCriticPolicy`` class
    :param env: the env to learn in, or its id. Its reward is only logged.
    :param expert: a controller that is called with one raw observation, a model with SB3's ``predict``, which is asked
        for its deterministic action, or the path of an exported file. A controller with a ``reset()`` is reset with
        each episode, and copied for each env if there are several. The expert is not saved with the model.
    :param demonstrations: earlier labels or episodes to learn from as well: whatever
        :func:`sb3_trust.demos.load_demonstrations` takes
    :param expert_decay: the expert drives every step of the first round, and its share of the steps is multiplied by
        this after each round
    :param learning_rate: a number, or a function of the remaining progress (from 1 to 0). By default it falls from
        3e-3 to 0 over each ``learn()``.
    :param n_steps: steps that each env takes in a round
    :param gradient_steps: minibatches after each round, drawn from all the labels so far
    :param batch_size: steps in a minibatch
    :param max_grad_norm: limit on the gradient's norm, or None
    :param auto_scale: learn the same whatever the units of Box observations and actions
    :param use_masking: take only the actions that the env's masks allow
    :param fast_path: whether a stock MLP on the CPU takes shortcuts. The algorithm is the same.
    :param stats_window_size: episodes over which the logged return is averaged
    :param tensorboard_log: the folder for TensorBoard's logs, or None
    :param policy_kwargs: further arguments for the policy
    :param verbose: 0 prints nothing, 1 prints progress, 2 prints debug messages
    :param seed: seeds the random generators
    :param device: ``"cpu"``, ``"cuda"``, or ``"auto"`` for a GPU where there is one
    """

    _rules: ClassVar[dict[str, Rule]] = {
        "expert_decay": UNIT,
        "gradient_steps": POSITIVE_INT,
        "batch_size": POSITIVE_INT,
    }

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: GymEnv | str | None,
        expert: Any = None,
        demonstrations: Any = None,
        *,
        expert_decay: float = 0.5,
        learning_rate: float | Schedule | None = None,
        n_steps: int = 250,
        gradient_steps: int = 125,
        batch_size: int = 128,
        max_grad_norm: float | None = 1.0,
        auto_scale: bool = True,
        use_masking: bool = False,
        fast_path: bool = True,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
    ) -> None:
        super().__init__(**arguments(locals(), without=("expert", "expert_decay", "gradient_steps")))
        self.expert, self.expert_decay, self.gradient_steps = expert, expert_decay, gradient_steps
        self._expert_share = 1.0
        self._gathered: Sequence[list] = ()
        if _init_setup_model:
            self._setup_model()

    @property
    def demonstrations(self) -> Demonstrations | None:
        """The demonstrations that were given, and then every label gathered so far."""
        episodes = [*(() if self._given is None else load_demonstrations(self._given)), *self._labels.episodes()]
        return Demonstrations(episodes) if episodes else None

    @demonstrations.setter
    def demonstrations(self, demonstrations: Any) -> None:
        self._given, self._expert = demonstrations, None

    def _setup_model(self) -> None:
        # `load` writes its arguments straight into the instance, past the property.
        given, self._given = vars(self).pop("demonstrations", self._given), None
        self._asked: tuple[Any, Policy] | None = None
        self._labels = Labels()
        super()._setup_model()
        self._labels = Labels(self._gathered)
        self._gathered = self._labels.state
        if given is not None:
            self.set_demonstrations(given)
        if self.expert is not None:
            self._expert_policy()  # refuses one that does not fit

    def _require_expert(self) -> None:
        if self.expert is None:
            raise ValueError(
                "DAgger has no expert, and a saved model does not hold one. Pass expert=... to the constructor or to "
                "load(path, env, expert=...), or set model.expert."
            )

    def _collect(self, env: VecEnv, callback: BaseCallback, n_steps: int) -> Rollout | None:
        self.policy.set_training_mode(False)
        # Labels may be dear, so the last round stops at the number that was asked for.
        n_steps = min(n_steps, int(np.ceil((self._total_timesteps - self.num_timesteps) / env.num_envs)))
        return self._collect_rollout(env, callback, _LabellingActor(self), max(n_steps, 1))

    def _store(self, rollout: Rollout, buffer: RolloutBuffer) -> None:
        self._round_steps = rollout.rewards.size

    def _expert_policy(self) -> Policy:
        if self._asked is None or self._asked[0] is not self.expert:
            policy = as_policy(self.expert, deterministic=True, name="expert")
            space = (self.env.venv if isinstance(self.env, VecTransposeImage) else self).observation_space
            require_fit(policy, space, self.action_space, exactly=False)
            policy.start(space, self.action_space)
            self._asked = self.expert, policy
        return self._asked[1]

    def _label(self, masks: np.ndarray | None) -> np.ndarray:
        """Ask the expert about the envs' present observations, and keep its answers."""
        expert, normalizer, starts = self._expert_policy(), observation_normalizer(self.env), self._last_episode_starts
        assert starts is not None
        raw = shown = _channels_as_given(self._last_obs, self.env) if normalizer is None else normalizer.old_obs
        if expert.inputs.statistics:
            shown = expert.inputs.normalize(raw)
        elif normalizer is not None and hasattr(self.expert, "predict") and getattr(self.expert, "env", None) is None:
            if normalizer.training:
                raise ValueError(
                    "The expert is a model without its env, so DAgger cannot tell whether it expects normalised "
                    "observations. If the env's VecNormalize is the expert's, set its training=False. If the expert "
                    "takes raw observations, leave VecNormalize out: auto_scale does its work."
                )
            shown = self._last_obs
        actions = expert(Moment(shown, starts, range(len(starts)), masks))
        self._labels.add(raw, actions, masks, starts)
        return actions

    def _loss(self, batch: Samples) -> th.Tensor:
        """Minus the mean log-probability of the expert's actions."""
        return -self._log_probs(batch).mean()

    def train(self) -> None:
        """Fit the policy to all the labels and demonstrations."""
        assert self.env is not None
        sets = self._labels.fitted(self.env)
        for labels in sets:
            self._check_expert(labels)
        if self._given is not None:
            if self._expert is None or self._expert.env is not self.env:
                self._given = load_demonstrations(self._given)
                self._expert = ExpertSteps(self._given, self.env)
                self._check_expert(self._expert)
            observe_expert(self, self._expert)
            sets.append(self._expert)

        self.policy.set_training_mode(True)
        descent, losses = self._descent(self.policy.optimizer, self.max_grad_norm), []
        with restored_on_error(self.policy.parameters()):
            for done, batch in enumerate(self._minibatches(sets)):
                self._set_rate(self._share_left(self._round_steps, done / self.gradient_steps))
                losses.append(descent(self._loss(batch)))

        self._n_updates += self.gradient_steps
        self.logger.record("train/loss", float(np.mean(losses)))
        self.logger.record("train/expert_share", self._expert_share)
        self.logger.record("train/n_labels", sum(map(len, sets)))
        self._log_progress()
        self._expert_share *= self.expert_decay

    def _minibatches(self, sets: list[ExpertSteps]) -> Iterator[Samples]:
        """Steps drawn evenly from all the sets, and gathered for as many minibatches at a time as memory allows."""
        ends = np.cumsum([len(each) for each in sets])
        step_size = sum(part.size for part in obs_parts(sets[0].observations(np.arange(1))))
        per_block = max(2**24 // (step_size * self.batch_size), 1)
        for first in range(0, self.gradient_steps, per_block):
            count = min(per_block, self.gradient_steps - first) * self.batch_size
            picks = np.sort(np.random.randint(ends[-1], size=count))
            parts = zip(sets, ends, np.split(picks, picks.searchsorted(ends[:-1])), strict=True)
            drawn = [(each, steps - end + len(each)) for each, end, steps in parts if len(steps)]
            masks = np.concatenate([each.allowed_actions(steps) for each, steps in drawn]) if self.use_masking else None
            obs = concatenate_obs([each.observations(steps) for each, steps in drawn])
            block = Samples.of(self.policy, obs, np.concatenate([each.actions[steps] for each, steps in drawn]), masks)
            for rows in th.as_tensor(np.random.permutation(count), device=self.device).split(self.batch_size):
                yield block[rows]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "expert", "_asked", "_given", "_labels"]


class _LabellingActor(Actor):
    """Gets a label for every step, and lets the expert drive its share of them."""

    def __init__(self, model: DAgger) -> None:
        super().__init__(model.policy, model.fast_path)
        self._model = model

    def __call__(self, obs: Obs, masks: np.ndarray | None = None) -> np.ndarray:
        model = self._model
        labels, actions = model._label(masks), super().__call__(obs, masks)
        if isinstance(model.action_space, spaces.Box) and model.policy.squash_output:
            labels = model.policy.scale_action(labels)
        drives = np.random.random(len(labels)) < model._expert_share
        actions[drives] = labels.reshape(actions.shape)[drives]
        return actions


def _channels_as_given(obs: Obs, env: VecEnv | None) -> Obs:
    """Undo the transposition of images that SB3 adds, which a user's function does not expect."""
    if not isinstance(env, VecTransposeImage) or env.skip:
        return obs
    if not isinstance(obs, dict):
        return np.moveaxis(obs, 1, -1)
    return obs | {key: np.moveaxis(obs[key], 1, -1) for key in env.image_space_keys}
