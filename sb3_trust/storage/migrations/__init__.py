"""Bring what an earlier release saved up to today's format, one format at a time."""

from collections.abc import Callable

from sb3_trust.storage.migrations import constrained, learners
from sb3_trust.storage.models import FORMAT_VERSION, SavedModel

#: For each older format, the steps to the next one. Each is listed with a class whose models, and subclasses, take it.
_STEPS: dict[int, list[tuple[str, Callable[[SavedModel], None]]]] = {
    1: [
        ("TrustAlgorithm", learners.leave_unscaled),
        ("LearnerHost", learners.drop_absorbing_reward),
        ("ACERTrust", learners.keep_full_traces),
        ("DistralSoftQ", learners.share_beta),
        ("CPO", constrained.cpo_from_1),
        ("PPOLagrangian", constrained.ppo_lagrangian_from_1),
    ],
    2: [
        ("TrustAlgorithm", learners.freeze_normalization),
        ("TrustAlgorithm", constrained.split_tracker),
        ("PPOLagrangian", constrained.merge_controllers),
        ("SACLagrangian", constrained.forget_recent_costs),
        ("ACERTrust", learners.size_acers_rewards),
        ("_SoftQCore", learners.soft_q_from_2),
    ],
}


def migrate(saved: SavedModel, algorithm: type) -> None:
    """Change ``saved`` in place. The zip of an imitation algorithm also takes the steps of its learner."""
    classes = algorithm, saved.attributes.get("learner_class") or object
    names = {
        parent.__name__ for each in classes for parent in each.__mro__ if parent.__module__.startswith("sb3_trust")
    }
    for version in range(saved.format_version, FORMAT_VERSION):
        for name, step in _STEPS[version]:
            if name in names:
                step(saved)
