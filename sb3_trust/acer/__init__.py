"""ACER, for discrete and continuous actions."""

from sb3_trust.acer.acer import ACERTrust
from sb3_trust.acer.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["ACERTrust", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
