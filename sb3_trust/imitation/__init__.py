"""Learning from demonstrations."""

from sb3_trust.imitation.asaf import ASAF, ASQF
from sb3_trust.imitation.bc import BC
from sb3_trust.imitation.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["ASAF", "ASQF", "BC", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
