"""Safe RL, ACER, discrete SAC, Distral and imitation learning for Stable-Baselines3."""

from sb3_trust import envs as envs  # registers the sb3_trust/... environments
from sb3_trust._version import __version__
from sb3_trust.acer import ACERTrust
from sb3_trust.constraints import CostLimitWarning
from sb3_trust.deploy import certify, export_onnx
from sb3_trust.imitation import AIRL, ASAF, ASQF, BC, DAC, GAIL, SQIL, DAgger
from sb3_trust.offline import OfflineCPO
from sb3_trust.sac import SAC, SACLagrangian
from sb3_trust.soft_q import DiscreteSAC, DistralSoftQ, SoftQ
from sb3_trust.trust_region import CPO, PCPO, TRPO, PPOLagrangian

__all__ = [
    "AIRL",
    "ASAF",
    "ASQF",
    "BC",
    "CPO",
    "DAC",
    "GAIL",
    "PCPO",
    "SAC",
    "SQIL",
    "TRPO",
    "ACERTrust",
    "CostLimitWarning",
    "DAgger",
    "DiscreteSAC",
    "DistralSoftQ",
    "OfflineCPO",
    "PPOLagrangian",
    "SACLagrangian",
    "SoftQ",
    "__version__",
    "certify",
    "export_onnx",
]
