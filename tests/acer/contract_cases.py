from sb3_trust.acer import ACERTrust
from tests.contract.case import Case

SMALL = {"n_steps": 16, "learning_starts": 32, "buffer_size": 500, "replay_ratio": 1}

CASES = [
    Case(ACERTrust, SMALL, actions=("discrete", "box", "box_2d")),
    Case(ACERTrust, SMALL, actions=("box", "box_2d", "discrete"), label="continuous"),
]
