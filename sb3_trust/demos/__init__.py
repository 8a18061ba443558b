"""Demonstrations: load, record and save them, without the `imitation` library."""

from sb3_trust.demos.demonstrations import Demonstrations
from sb3_trust.demos.loading import load_demonstrations
from sb3_trust.demos.recording import record_demonstrations

__all__ = ["Demonstrations", "load_demonstrations", "record_demonstrations"]
