"""The table of moves: where each class that a release pickled has gone since."""

#: Stands for a class that no longer exists. A migration finds its saved attributes with ``vars()``.
RETIRED = "types.SimpleNamespace"

MOVES = {
    "sb3_trust.common.costs.CostTracker": RETIRED,
    "sb3_trust.trust_region.aim.Scatter": RETIRED,
    "sb3_trust.trust_region.cost_estimate.CostEstimator": RETIRED,
    "sb3_trust.common.replay.TrustDictReplayBuffer": "sb3_trust.core.replay.TrustDictReplayBuffer",
    "sb3_trust.common.replay.TrustHerReplayBuffer": "sb3_trust.core.replay.TrustHerReplayBuffer",
    "sb3_trust.common.replay.TrustReplayBuffer": "sb3_trust.core.replay.TrustReplayBuffer",
}


def moved(module: str, name: str) -> tuple[str, str]:
    """The module and the name that a pickled class has today."""
    if (path := MOVES.get(f"{module}.{name}")) is not None:
        module, _, name = path.rpartition(".")
    return module, name
