"""Gymnasium environments and wrappers. Importing this module registers the ``sb3_trust/...`` ids."""

import gymnasium

from sb3_trust.envs.budget import EpisodeBudget
from sb3_trust.envs.heating import HeatingEnv
from sb3_trust.envs.history import History
from sb3_trust.envs.inventory import InventoryEnv
from sb3_trust.envs.point_circle import PointCircleEnv
from sb3_trust.envs.point_gather import PointGatherEnv
from sb3_trust.envs.residual import Residual
from sb3_trust.envs.shield import Shield
from sb3_trust.envs.two_rooms import TwoRoomsEnv
from sb3_trust.envs.velocity import SPEED_LIMITS, VelocityEnv
from sb3_trust.envs.wrappers import CostFunction, SafetyGymnasiumAdapter

__all__ = [
    "CostFunction",
    "EpisodeBudget",
    "HeatingEnv",
    "History",
    "InventoryEnv",
    "PointCircleEnv",
    "PointGatherEnv",
    "Residual",
    "SafetyGymnasiumAdapter",
    "Shield",
    "TwoRoomsEnv",
    "VelocityEnv",
]

gymnasium.register("sb3_trust/Heating-v0", "sb3_trust.envs:HeatingEnv")
gymnasium.register("sb3_trust/Inventory-v0", "sb3_trust.envs:InventoryEnv")
gymnasium.register("sb3_trust/PointCircle-v0", "sb3_trust.envs:PointCircleEnv", max_episode_steps=65)
gymnasium.register("sb3_trust/PointGather-v0", "sb3_trust.envs:PointGatherEnv", max_episode_steps=15)
gymnasium.register("sb3_trust/TwoRooms-v0", "sb3_trust.envs:TwoRoomsEnv", max_episode_steps=100)
for _robot in SPEED_LIMITS:
    gymnasium.register(
        f"sb3_trust/{_robot}Velocity-v0",
        "sb3_trust.envs.velocity:make_velocity_env",
        max_episode_steps=1000,
        kwargs={"robot": _robot},
    )
