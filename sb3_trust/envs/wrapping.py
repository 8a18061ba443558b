"""A record of the wrappers that ship with a policy, and of the plant beneath them."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_trust.envs.stages import STAGES, Deviation, Stage

#: Where the record stands, as JSON: in a wrapped env's metadata, and as an attribute of its observation space.
#: SB3 saves the space with any model, so even its own models remember their wrappers.
RECORD = "sb3_trust_wrapping"


@dataclass
class Wrapping:
    """All that an export needs in order to do what ``History``, ``Shield`` and ``Residual`` do."""

    #: The plant's own spaces.
    observation_space: spaces.Space
    action_space: spaces.Space
    #: The innermost first.
    stages: list[Stage]

    @property
    def outer_action_space(self) -> spaces.Space:
        """What the policy chooses from."""
        is_residual = any(isinstance(stage, Deviation) for stage in self.stages)
        return spaces.Box(-1, 1, self.action_space.shape, np.float32) if is_residual else self.action_space

    def to_json(self) -> str:
        record = {
            "observation_space": describe_space(self.observation_space),
            "action_space": describe_space(self.action_space),
            "stages": {stage.name: asdict(stage) for stage in self.stages},
        }
        return json.dumps(record, default=lambda array: array.tolist())

    @classmethod
    def from_json(cls, text: str) -> "Wrapping":
        record = json.loads(text)
        stages = [
            STAGES[name](**{k: np.array(v, np.float32) if isinstance(v, list) else v for k, v in own.items()})
            for name, own in record["stages"].items()
        ]
        return cls(build_space(record["observation_space"]), build_space(record["action_space"]), stages)

    def __str__(self) -> str:
        shown = ("lags", "has_bounds", "max_change", "max_deviation")
        settings = [(each.name, [f"{k}={v}" for k, v in vars(each).items() if k in shown]) for each in self.stages]
        return " within ".join(f"{name}({', '.join(values)})" for name, values in settings)


def stages_in(record: str | None) -> list[Any]:
    """The wrappers and their settings, as plain data to compare."""
    return [] if record is None else list(json.loads(record)["stages"].items())


def describe_space(space: spaces.Space) -> list[Any]:
    """A space as plain data. A bound is text, because strict JSON has no infinity."""
    if isinstance(space, spaces.Dict):
        return ["Dict", {key: describe_space(part) for key, part in space.items()}]
    if isinstance(space, spaces.Box):
        # An image's bounds would make up most of the record.
        low, high = (each.flat[0] if (each == each.flat[0]).all() else each for each in (space.low, space.high))
        return ["Box", json.dumps(low.tolist()), json.dumps(high.tolist()), space.shape, space.low.dtype.name]
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return ["Discrete", int(space.n)]
    if isinstance(space, spaces.MultiDiscrete) and not np.any(getattr(space, "start", 0)):
        return ["MultiDiscrete", space.nvec.tolist()]
    if isinstance(space, spaces.MultiBinary):
        return ["MultiBinary", np.asarray(space.n).tolist()]
    raise ValueError(f"SB3's policies do not take {space}. Flatten or shift it with a Gymnasium wrapper first.")


def build_space(description: list[Any]) -> spaces.Space:
    kind, *arguments = description
    if kind == "Dict":
        return spaces.Dict([(key, build_space(part)) for key, part in arguments[0].items()])
    if kind == "Box":
        low, high, shape, dtype = arguments
        low, high = (np.full(shape, json.loads(bound), dtype) for bound in (low, high))
        return spaces.Box(low, high, dtype=dtype)
    plain = {"Discrete": spaces.Discrete, "MultiDiscrete": spaces.MultiDiscrete, "MultiBinary": spaces.MultiBinary}
    return plain[kind](*arguments)
