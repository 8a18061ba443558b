"""What lies between an env's raw observations and a model's policy.

SB3 keeps these steps in wrappers of the training env, and ``predict`` expects them to have run. Evaluation and export
start from raw observations, so they repeat the steps. A saved model keeps a record of them for that purpose.
"""

from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage, unwrap_vec_wrapper

from sb3_trust.envs.wrapping import RECORD
from sb3_trust.ops.observations import Obs
from sb3_trust.units.normalization import has_seen_observations, observation_normalizer, undoable_normalizer
from sb3_trust.units.wrappers import wrappers_of

#: The key of an observation that is a single array.
WHOLE = ""


def by_key(value: Any) -> dict[str, Any]:
    """The parts of an observation, or of its space, as a dict."""
    return dict(value.items()) if isinstance(value, dict | spaces.Dict) else {WHOLE: value}


def layout(space: spaces.Space) -> dict[str, tuple[Any, tuple[int, ...]]]:
    """All that a network needs to be the same in a space: each part's kind and shape, but not a Box's bounds."""

    def kind(part: spaces.Space) -> Any:
        return spaces.Box if isinstance(part, spaces.Box) else part

    return {key: (kind(part), part.shape or ()) for key, part in by_key(space).items()}


@dataclass(frozen=True)
class PolicyInputs:
    """The steps from raw observations to those that ``predict`` takes. By default there are none."""

    #: ``VecNormalize``'s mean and standard deviation for each key that it normalises.
    statistics: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    clip: float = 0.0
    #: The raw type of each of those keys. The policy's own space has float32 in place of a normalised image's uint8.
    dtypes: dict[str, str] = field(default_factory=dict)
    #: Whether a wrapper such as ``VecFrameStack`` changed the observations after ``VecNormalize`` had scaled them.
    is_reshaped: bool = False
    #: The keys of images that the env gives with their channels last, and the policy takes with their channels first.
    channels_last: tuple[str, ...] = ()
    #: Whether training gives the policy action masks.
    is_masked: bool = False
    #: The record of the env's ``History``, ``Shield`` and ``Residual``, if it has any.
    wrapping: str | None = None
    #: The names of its other wrappers that may change observations or actions.
    left_out: tuple[str, ...] = ()

    def under(self, normalizer: VecNormalize) -> "PolicyInputs":
        """With this wrapper's present statistics."""
        statistics = {
            key: (np.array(moments.mean), np.sqrt(moments.var + normalizer.epsilon))
            for key, moments in by_key(normalizer.obs_rms).items()
        }
        dtypes = {key: str(by_key(normalizer.venv.observation_space)[key].dtype) for key in statistics}
        return replace(self, statistics=statistics, clip=float(normalizer.clip_obs), dtypes=dtypes)

    def normalize(self, obs: Obs) -> Obs:
        parts = by_key(obs)
        for key, (mean, std) in self.statistics.items():
            parts[key] = ((parts[key] - mean) / std).clip(-self.clip, self.clip).astype(np.float32)
        return parts if isinstance(obs, dict) else parts[WHOLE]

    def fits(self, space: spaces.Space) -> bool:
        """Whether the statistics have the shapes of observations from ``space``."""
        shapes = {key: part.shape for key, part in by_key(space).items()}
        return all(shapes.get(key) == mean.shape for key, (mean, _) in self.statistics.items())

    def state(self) -> dict[str, Any]:
        statistics = {key: [mean.tolist(), std.tolist()] for key, (mean, std) in self.statistics.items()}
        return vars(self) | {"statistics": statistics}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "PolicyInputs":
        statistics = {key: (np.array(mean), np.array(std)) for key, (mean, std) in state["statistics"].items()}
        names = {"channels_last": tuple(state["channels_last"]), "left_out": tuple(state.get("left_out", ()))}
        return replace(cls(**state), statistics=statistics, **names)  # type: ignore[arg-type]


_OWNERS: "WeakKeyDictionary[BasePolicy, ref[BaseAlgorithm]]" = WeakKeyDictionary()


def own_policy(model: BaseAlgorithm) -> None:
    """Let ``algorithm_of`` find a model from its policy."""
    _OWNERS[model.policy] = ref(model)


def algorithm_of(model: Any) -> Any:
    """The model that a policy or one of Distral's task policies belongs to, if that is known, and else the argument."""
    if isinstance(model, BasePolicy):
        owner = _OWNERS[model]() if model in _OWNERS else None
        return owner if owner is not None and owner.policy is model else model
    return getattr(model, "model", None) or model if hasattr(model, "_predict_logits") else model


def inputs_of(model: Any) -> PolicyInputs:
    """The steps that the model's env takes. Where the env cannot tell, those that were saved with the model."""
    model = algorithm_of(model)
    state = getattr(model, "_saved_inputs", None)
    saved = PolicyInputs() if state is None else PolicyInputs.from_state(state)
    space = getattr(model, "observation_space", None)
    saved = replace(saved, wrapping=saved.wrapping or getattr(space, RECORD, None))
    env = model.get_env() if hasattr(model, "get_vec_normalize_env") else None
    if env is None:
        return saved
    channels_last: tuple[str, ...] = ()
    if (transposer := unwrap_vec_wrapper(env, VecTransposeImage)) is not None:
        before, after = by_key(transposer.venv.observation_space), by_key(transposer.observation_space)
        channels_last = tuple(key for key in before if before[key].shape != after[key].shape)
    learner = getattr(model, "learner", model)
    is_masked = bool(getattr(learner, "use_masking", False))
    wrappers = wrappers_of(env)
    inputs = replace(saved, channels_last=channels_last, is_masked=is_masked, left_out=wrappers.others)
    inputs = replace(inputs, wrapping=wrappers.shipped or saved.wrapping)
    normalizer = observation_normalizer(env)
    if normalizer is None or (saved.statistics and not has_seen_observations(normalizer)):
        return inputs
    return replace(inputs.under(normalizer), is_reshaped=undoable_normalizer(model) is None)
