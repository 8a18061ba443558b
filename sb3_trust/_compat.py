"""The differences between the oldest stack (SB3 2.2, Gymnasium 0.28) and the newest (SB3 2.9, Gymnasium 1.x)."""

import inspect

import gymnasium
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

#: The newest version of the MuJoCo robots that this Gymnasium has.
ROBOT_VERSION = "v5" if "Hopper-v5" in gymnasium.registry else "v4"

#: Whether SB3's off-policy algorithms take ``n_steps``.
HAS_N_STEP_RETURNS = "n_steps" in inspect.signature(OffPolicyAlgorithm.__init__).parameters
