"""This package's algorithms, under their RL Zoo names."""

from functools import partial
from typing import Any

from optuna.trial import BaseTrial, FixedTrial
from rl_zoo3 import ALGOS
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_trust.acer import ACERTrust
from sb3_trust.imitation import AIRL, ASAF, ASQF, BC, DAC, GAIL, SQIL, DAgger
from sb3_trust.offline import OfflineCPO
from sb3_trust.sac import SAC, SACLagrangian
from sb3_trust.soft_q import DiscreteSAC, DistralSoftQ, SoftQ
from sb3_trust.trust_region import CPO, PCPO, TRPO, PPOLagrangian
from sb3_trust.zoo.search_spaces import SearchSpace, acer, adversarial, imitation, sac, soft_q, trust_region

# Each name also has its file, hyperparams/<name>.yml.
ALGORITHMS: dict[str, tuple[type[BaseAlgorithm], SearchSpace]] = {
    "trust_trpo": (TRPO, trust_region.trust_trpo),
    "cpo": (CPO, trust_region.cpo),
    "pcpo": (PCPO, trust_region.pcpo),
    "ppo_lagrangian": (PPOLagrangian, trust_region.ppo_lagrangian),
    "offline_cpo": (OfflineCPO, trust_region.offline_cpo),
    "trust_sac": (SAC, sac.sac),
    "sac_lagrangian": (SACLagrangian, sac.sac),
    "acer_trust": (ACERTrust, acer.acer_trust),
    "discrete_sac": (DiscreteSAC, soft_q.discrete_sac),
    "soft_q": (SoftQ, soft_q.soft_q),
    "distral_soft_q": (DistralSoftQ, soft_q.distral_soft_q),
    "asaf": (ASAF, imitation.asaf),
    "asqf": (ASQF, imitation.asqf),
    "bc": (BC, imitation.bc),
    "dagger": (DAgger, imitation.dagger),
    "gail": (GAIL, adversarial.gail),
    "dac": (DAC, adversarial.dac),
    "airl": (AIRL, adversarial.airl),
    "sqil": (SQIL, adversarial.sqil),
}


def add_algorithms() -> None:
    """Enter each algorithm and its search space in RL Zoo's tables."""
    for name, (algorithm, space) in ALGORITHMS.items():
        ALGOS[name] = algorithm
        HYPERPARAMS_SAMPLER[name] = partial(_sample, space)
        HYPERPARAMS_CONVERTER[name] = partial(_replay, space)


def _sample(space: SearchSpace, trial: BaseTrial, *_sizes: Any) -> dict[str, Any]:
    return space(trial)


def _replay(space: SearchSpace, params: dict[str, Any]) -> dict[str, Any]:
    return space(FixedTrial(params))
