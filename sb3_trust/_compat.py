"""The differences between the oldest stack (SB3 2.2, Gymnasium 0.28) and the newest (SB3 2.9, Gymnasium 1.x)."""

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


def dump_logs(model: OffPolicyAlgorithm) -> None:
    """Write an off-policy model's logs. The method was private before SB3 2.6."""
    (model.dump_logs if hasattr(model, "dump_logs") else model._dump_logs)()
