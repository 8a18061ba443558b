import numpy as np
import torch as th
from stable_baselines3.common.logger import KVWriter, Logger


def collect(model, callback=None):
    """Gather one rollout, and stop short of the update."""
    _, callback = model._setup_learn(10**9, callback, reset_num_timesteps=False)
    assert model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)
    return model


def weights(module):
    return th.nn.utils.parameters_to_vector(module.parameters()).detach().cpu().clone()


def roughen(policy, seed=0):
    """A fresh policy is nearly uniform, which would hide mistakes in its distribution."""
    generator = th.Generator().manual_seed(seed)
    for parameter in policy.parameters():
        parameter.data += 0.15 * th.randn(parameter.shape, generator=generator).to(parameter)


class History(KVWriter):
    """Everything that a model logs. `history[key]` includes what the last update recorded but did not dump."""

    def __init__(self, model):
        self.model, self.rows = model, []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append(dict(key_values))

    def __getitem__(self, key):
        return np.array([row[key] for row in [*self.rows, self.model.logger.name_to_value] if key in row])
