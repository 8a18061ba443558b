"""Measure a policy's return and costs."""

from sb3_trust.deploy.episodes import ConstrainedEvaluation, evaluate_constrained

__all__ = ["ConstrainedEvaluation", "evaluate_constrained"]
