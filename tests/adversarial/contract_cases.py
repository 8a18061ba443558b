from sb3_trust.imitation import AIRL, DAC, GAIL, SQIL
from tests.contract.case import Case

DISCRIMINATOR = {"disc_batch_size": 8, "disc_gradient_steps": 2, "disc_net_arch": [8]}
TRUST_REGION = {"n_steps": 32, "batch_size": 16, "n_critic_updates": 1, "cg_max_steps": 3}
REPLAY = {"buffer_size": 200, "learning_starts": 16, "batch_size": 8, "train_freq": 16}
FEW_UPDATES = REPLAY | {"gradient_steps": 4}

CASES = [
    Case(GAIL, DISCRIMINATOR | {"learner_kwargs": TRUST_REGION}),
    Case(AIRL, DISCRIMINATOR | {"learner_kwargs": TRUST_REGION}),
    Case(DAC, DISCRIMINATOR | FEW_UPDATES | {"disc_update_interval": 4}, actions=("box", "box_2d", "discrete")),
    Case(SQIL, REPLAY, actions=("discrete", "box", "box_2d")),
    Case(SQIL, FEW_UPDATES, actions=("box", "box_2d", "discrete"), label="continuous"),
]
