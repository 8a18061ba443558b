"""Safe RL, ACER, discrete SAC, Distral and imitation learning for Stable-Baselines3."""

from sb3_trust._version import __version__

__all__ = ["__version__"]
