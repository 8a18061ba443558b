"""Which wrappers lie between a plant and a policy."""

import re
from dataclasses import dataclass

import gymnasium as gym
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from sb3_trust.envs.wrapping import RECORD

#: Wrappers that leave observations and actions alone, or that an export repeats.
_ACCOUNTED_FOR = frozenset(
    {"Monitor", "TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"}
    | {"HumanRendering", "RenderCollection", "TransformReward", "ClipReward", "NormalizeReward", "ActionMasker"}
    | {"CostFunction", "SafetyGymnasiumAdapter", "VelocityEnv", "CostColumns", "_ReportEnds"}
    | {"History", "Shield", "Residual"}
    | {"PatchedTimeLimit"}  # RL Zoo's, which replaces Gymnasium's once RL Zoo is imported
    | {"VecMonitor", "VecNormalize", "VecTransposeImage", "VecCheckNan", "VecVideoRecorder", "VecMasks"}
)


@dataclass(frozen=True)
class Wrappers:
    #: The record of ``History``, ``Shield`` and ``Residual``, if the env has any of them.
    shipped: str | None = None
    #: The other wrappers that may change observations or actions, the outermost first.
    others: tuple[str, ...] = ()


def wrappers_of(env: VecEnv) -> Wrappers:
    """The envs are asked only once, so the answer is still there when their processes are busy or closed."""
    names = []
    while isinstance(env, VecEnvWrapper):
        names.append(type(env).__name__)
        env = env.venv
    if "_sb3_trust_wrappers" not in vars(env):
        vars(env)["_sb3_trust_wrappers"] = _ask(env)
    shipped, inner = vars(env)["_sb3_trust_wrappers"]
    return Wrappers(shipped, tuple(name for name in (*names, *inner) if name not in _ACCOUNTED_FOR))


def _ask(env: VecEnv) -> tuple[str | None, list[str]]:
    if not isinstance(env, DummyVecEnv | SubprocVecEnv) or getattr(env, "closed", False):
        return None, []
    records = {metadata.get(RECORD) for metadata in env.get_attr("metadata")}
    if len(records) > 1:
        raise ValueError("The envs differ in their History, Shield or Residual. One policy needs the same in all.")
    return records.pop(), _names(env.envs[0]) if isinstance(env, DummyVecEnv) else _names_in_process(env)


def _names(env: gym.Env) -> list[str]:
    return [type(env).__name__, *_names(env.env)] if isinstance(env, gym.Wrapper) else []


def _names_in_process(env: SubprocVecEnv) -> list[str]:
    """A wrapped env prints as ``<Outer<Inner<Env instance>>>``, or as ``<Outer<Inner<Env<id>>>>``."""
    printed = env.env_method("__str__", indices=[0])[0]
    return re.findall(r"<(\w+)", re.sub(r"<\w+( instance|<[^<> ]+)>+$", "", printed))
