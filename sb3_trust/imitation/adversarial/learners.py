"""The RL algorithms that can be held as a learner, and their arguments."""

import inspect
from typing import Any

from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_trust import sac
from sb3_trust.core.algorithm import TrustAlgorithm
from sb3_trust.core.constructors import parameters
from sb3_trust.soft_q import DiscreteSAC
from sb3_trust.trust_region import TRPO

ON_POLICY = (TRPO, PPO)
OFF_POLICY = (DiscreteSAC, SAC)


def sac_for(policy: Any) -> type[BaseAlgorithm]:
    """Our SAC, unless the policy is a class that was written for SB3's."""
    return SAC if isinstance(policy, type) and not issubclass(policy, sac.SACPolicy) else sac.SAC


def off_policy_defaults(learner: type[BaseAlgorithm]) -> dict[str, Any]:
    """SB3's SAC takes a large batch at every step and starts hot, which is slow and suits imitation no better."""
    if issubclass(learner, SAC) and not issubclass(learner, TrustAlgorithm):
        return {"learning_rate": 1e-3, "batch_size": 128, "train_freq": 2, "tau": 0.02, "ent_coef": "auto_0.1"}
    return {}


def merged(learner_kwargs: dict[str, Any] | None, forwarded: dict[str, Any]) -> dict[str, Any]:
    """``learner_kwargs``, with those of the host's arguments that are the learner's and are not ``None``."""
    if not isinstance(learner_kwargs, dict | None):
        raise ValueError(f"learner_kwargs must be a dict or None, not {learner_kwargs!r}")
    given = {name: value for name, value in forwarded.items() if value is not None}
    if twice := given.keys() & (learner_kwargs or {}):
        raise ValueError(f"{min(twice)} is given twice: as an argument, and in learner_kwargs")
    return given | (learner_kwargs or {})


def check_arguments(learner: type[BaseAlgorithm], arguments: dict[str, Any]) -> None:
    takes_any = inspect.getfullargspec(learner).varkw is not None
    for name in arguments:
        if name in ("policy", "env", "demonstrations", "_init_setup_model") or not (
            takes_any or name in parameters(learner)
        ):
            raise ValueError(f"learner_kwargs has {name!r}, which the learner {learner.__name__} cannot take")
