"""TRPO, and the safe-RL algorithms CPO, PCPO and PPOLagrangian."""

from sb3_trust.trust_region.cpo import CPO
from sb3_trust.trust_region.pcpo import PCPO
from sb3_trust.trust_region.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_trust.trust_region.ppo_lagrangian import PPOLagrangian
from sb3_trust.trust_region.trpo import TRPO

__all__ = ["CPO", "PCPO", "TRPO", "CnnPolicy", "MlpPolicy", "MultiInputPolicy", "PPOLagrangian"]
