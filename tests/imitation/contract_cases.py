from sb3_trust.imitation import ASAF, ASQF, BC
from tests.contract.case import Case

SMALL = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}

CASES = [
    Case(ASAF, {**SMALL, "window_size": 4}, bootstraps=False),
    Case(ASQF, SMALL, actions=("discrete",), bootstraps=False),
    Case(BC, {"batch_size": 16}, bootstraps=False, steps_env=False),
]
