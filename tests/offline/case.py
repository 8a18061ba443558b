"""OfflineCPO for the contract's checks. It is not among all the cases, because it never runs its env."""

import numpy as np

from sb3_trust import OfflineCPO
from tests.contract.case import Case
from tests.contract.toys import toy_demonstrations


class OfflineCase(Case):
    def data(self, like=None):
        rng = np.random.default_rng(0)
        episodes = toy_demonstrations(like or self.env(), 30)
        return {"demonstrations": [each | {"rews": rng.random(7), "costs": rng.random(7) / 4} for each in episodes]}


CASE = OfflineCase(OfflineCPO, {"n_steps": 2, "n_critic_updates": 1}, ("discrete", "box", "box_2d"), steps_env=False)
