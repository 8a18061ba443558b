"""Learning from demonstrations."""

from stable_baselines3.ppo import CnnPolicy, MlpPolicy, MultiInputPolicy

from sb3_trust.imitation.adversarial import AIRL, DAC, GAIL
from sb3_trust.imitation.asaf import ASAF, ASQF
from sb3_trust.imitation.bc import BC
from sb3_trust.imitation.dagger import DAgger
from sb3_trust.imitation.sqil import SQIL

__all__ = ["AIRL", "ASAF", "ASQF", "BC", "DAC", "GAIL", "SQIL", "CnnPolicy", "DAgger", "MlpPolicy", "MultiInputPolicy"]
