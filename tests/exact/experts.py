"""A stochastic expert in a tabular problem, and how far a policy is from it."""

import numpy as np

from sb3_trust.demos import record_demonstrations
from tests.exact.tabular import TabularEnv, policy_table, random_problem, visits


class TabularExpert:
    def __init__(self, seed, n_episodes, n_states=10, n_actions=4):
        self.problem = random_problem(seed, n_states, n_actions)
        rng = np.random.default_rng(seed)
        self.policy = rng.dirichlet(np.ones(n_actions), n_states)
        thresholds = self.policy.cumsum(axis=1)[:, :-1]
        self.demonstrations = record_demonstrations(
            lambda state: thresholds[state].searchsorted(rng.random()), self.env(), n_episodes, seed=seed
        )

    def env(self):
        return TabularEnv(self.problem)

    def distances(self, model):
        """The total variation between the model's action probabilities and the expert's, in each state."""
        return np.abs(policy_table(model) - self.policy).sum(axis=1) / 2

    def distance(self, model):
        """Their mean over the expert's visits."""
        return np.average(self.distances(model), weights=visits(self.problem, self.policy).sum(axis=1))
