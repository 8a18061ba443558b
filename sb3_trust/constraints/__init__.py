"""Cost limits for any learner: one ledger of episodes, one aim, the multipliers, and the final trials."""

from sb3_trust.constraints.constraints import Constraints
from sb3_trust.constraints.learner import ConstrainedAlgorithm
from sb3_trust.constraints.verdict import CostLimitWarning, Verdict

__all__ = ["ConstrainedAlgorithm", "Constraints", "CostLimitWarning", "Verdict"]
