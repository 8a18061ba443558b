"""Learning from logs alone: a simulator that is fitted to them, and CPO in it."""

from sb3_trust.offline.offline_cpo import OfflineCPO
from sb3_trust.trust_region.policies import MlpPolicy, MultiInputPolicy

__all__ = ["MlpPolicy", "MultiInputPolicy", "OfflineCPO"]
