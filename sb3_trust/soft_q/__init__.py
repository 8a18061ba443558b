"""Soft Q-learning for discrete actions: DiscreteSAC, SoftQ and the multi-task DistralSoftQ."""

from sb3_trust.soft_q.discrete_sac import DiscreteSAC
from sb3_trust.soft_q.distral import DistralSoftQ
from sb3_trust.soft_q.distral_policies import DistralCnnPolicy, DistralMultiInputPolicy, DistralPolicy
from sb3_trust.soft_q.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, SoftQPolicy
from sb3_trust.soft_q.soft_q import SoftQ

__all__ = [
    "CnnPolicy",
    "DiscreteSAC",
    "DistralCnnPolicy",
    "DistralMultiInputPolicy",
    "DistralPolicy",
    "DistralSoftQ",
    "MlpPolicy",
    "MultiInputPolicy",
    "SoftQ",
    "SoftQPolicy",
]
