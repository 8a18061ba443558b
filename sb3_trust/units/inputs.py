"""What lies between an env's raw observations and a model's policy.

SB3 keeps these steps in wrappers of the training env, and ``predict`` expects them to have run. Evaluation and export
start from raw observations, so they repeat the steps. A saved model keeps a record of them for that purpose.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage, unwrap_vec_wrapper

from sb3_trust.ops.observations import Obs
from sb3_trust.units.normalization import undoable_normalizer

#: The key of an observation that is a single array.
WHOLE = ""


def by_key(value: Any) -> dict[str, Any]:
    """The parts of an observation, or of its space, as a dict."""
    return dict(value.items()) if isinstance(value, dict | spaces.Dict) else {WHOLE: value}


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
        return replace(cls(**state), statistics=statistics, channels_last=tuple(state["channels_last"]))


def algorithm_of(model: Any) -> Any:
    """The model itself, or the model that one of Distral's task policies belongs to."""
    return getattr(model, "model", model) if hasattr(model, "_predict_logits") else model


def has_seen_observations(normalizer: VecNormalize) -> bool:
    return normalizer.norm_obs and any(moments.count >= 1 for moments in by_key(normalizer.obs_rms).values())


def inputs_of(model: Any) -> PolicyInputs:
    """The steps that the model's env takes. Where the env cannot tell, those that were saved with the model."""
    model = algorithm_of(model)
    state = getattr(model, "_saved_inputs", None)
    saved = PolicyInputs() if state is None else PolicyInputs.from_state(state)
    env = model.get_env() if hasattr(model, "get_vec_normalize_env") else None
    if env is None:
        return saved
    channels_last: tuple[str, ...] = ()
    if (transposer := unwrap_vec_wrapper(env, VecTransposeImage)) is not None:
        before, after = by_key(transposer.venv.observation_space), by_key(transposer.observation_space)
        channels_last = tuple(key for key in before if before[key].shape != after[key].shape)
    learner = getattr(model, "learner", model)
    is_masked = bool(getattr(learner, "use_masking", False))
    inputs = replace(saved, channels_last=channels_last, is_masked=is_masked)
    normalizer = model.get_vec_normalize_env()
    if normalizer is None or not normalizer.norm_obs or (saved.statistics and not has_seen_observations(normalizer)):
        return inputs
    statistics = {
        key: (np.array(moments.mean), np.sqrt(moments.var + normalizer.epsilon))
        for key, moments in by_key(normalizer.obs_rms).items()
    }
    dtypes = {key: str(by_key(normalizer.venv.observation_space)[key].dtype) for key in statistics}
    is_reshaped = undoable_normalizer(model) is None
    return replace(
        inputs, statistics=statistics, clip=float(normalizer.clip_obs), dtypes=dtypes, is_reshaped=is_reshaped
    )
