from sb3_trust import CPO, PCPO, TRPO, PPOLagrangian
from tests.contract.case import Case

SMALL = {"n_steps": 32, "batch_size": 16, "n_critic_updates": 1, "cg_max_steps": 3}

CASES = [
    Case(TRPO, SMALL),
    Case(CPO, SMALL),
    Case(PCPO, SMALL),
    Case(PPOLagrangian, {"n_steps": 32, "batch_size": 16, "n_epochs": 1}),
]
