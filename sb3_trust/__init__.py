"""Safe RL, ACER, discrete SAC, Distral and imitation learning for Stable-Baselines3."""

from sb3_trust import envs as envs  # registers the sb3_trust/... environments
from sb3_trust._version import __version__
from sb3_trust.trust_region import CPO, PCPO, TRPO, PPOLagrangian

__all__ = ["CPO", "PCPO", "TRPO", "PPOLagrangian", "__version__"]
