"""This package's algorithms, under their RL Zoo names."""

from optuna.trial import FixedTrial
from rl_zoo3 import ALGOS
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_trust.acer import ACERTrust
from sb3_trust.imitation import AIRL, ASAF, ASQF, BC, DAC, GAIL, SQIL, DAgger
from sb3_trust.offline import OfflineCPO
from sb3_trust.sac import SAC, SACLagrangian
from sb3_trust.soft_q import DiscreteSAC, DistralSoftQ, SoftQ
from sb3_trust.trust_region import CPO, PCPO, TRPO, PPOLagrangian
from sb3_trust.zoo import search_spaces

# Each name also has its file, hyperparams/<name>.yml.
ALGORITHMS: dict[str, tuple[type[BaseAlgorithm], search_spaces.SearchSpace]] = {
    "trust_trpo": (TRPO, search_spaces.TRPO),
    "cpo": (CPO, search_spaces.CPO),
    "pcpo": (PCPO, search_spaces.PCPO),
    "ppo_lagrangian": (PPOLagrangian, search_spaces.PPO_LAGRANGIAN),
    "offline_cpo": (OfflineCPO, search_spaces.OFFLINE_CPO),
    "trust_sac": (SAC, search_spaces.SAC),
    "sac_lagrangian": (SACLagrangian, search_spaces.SAC),
    "acer_trust": (ACERTrust, search_spaces.ACER),
    "discrete_sac": (DiscreteSAC, search_spaces.DISCRETE_SAC),
    "soft_q": (SoftQ, search_spaces.SOFT_Q),
    "distral_soft_q": (DistralSoftQ, search_spaces.DISTRAL),
    "asaf": (ASAF, search_spaces.ASAF),
    "asqf": (ASQF, search_spaces.ASQF),
    "bc": (BC, search_spaces.BC),
    "dagger": (DAgger, search_spaces.DAGGER),
    "gail": (GAIL, search_spaces.GAIL),
    "dac": (DAC, search_spaces.DAC),
    "airl": (AIRL, search_spaces.AIRL),
    "sqil": (SQIL, search_spaces.SQIL),
}


def add_algorithms() -> None:
    """Enter each algorithm and its search space in RL Zoo's tables."""
    for name, (algorithm, space) in ALGORITHMS.items():
        ALGOS[name] = algorithm
        _add_search_space(name, space)


def _add_search_space(name: str, space: search_spaces.SearchSpace) -> None:
    HYPERPARAMS_SAMPLER[name] = lambda trial, *_sizes: search_spaces.sample(space, trial)
    HYPERPARAMS_CONVERTER[name] = lambda sampled_params: search_spaces.sample(space, FixedTrial(sampled_params))
