"""Demonstrations replay as a learner's own steps do."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_trust.core.demo_replay import demonstration_buffer, draw_batches
from sb3_trust.core.replay import TrustReplayBuffer
from sb3_trust.demos import load_demonstrations
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.soft_q import SoftQ
from tests.contract.toys import ToyEnv

LINE = spaces.Box(-100, 100, (1,), np.float32)


def episode(start, length, **fields):
    """Step t goes from observation t to t + 1, with the reward t and the cost 10 t."""
    times = np.arange(start, start + length + 1, dtype=np.float32)
    acts, costs = times[:-1].astype(int) % 3, {"cost": 10 * times[:-1]}
    return {"obs": times[:, None], "acts": acts, "rews": times[:-1], "costs": costs, **fields}


def shown_buffer(**kwargs):
    model = SoftQ("MlpPolicy", ToyEnv(LINE), gamma=0.5, n_steps=2, buffer_size=10, **kwargs)
    episodes = [episode(1, 3, terminal=True, truncated=False), episode(11, 2, terminal=True, truncated=True)]
    return demonstration_buffer(model, ExpertSteps(load_demonstrations(episodes), model.env), cost_keys=["cost"])


def own_buffer(n_steps, size=100):
    buffer = TrustReplayBuffer(size, LINE, spaces.Discrete(3), device="cpu")
    for time in -1.0 - np.arange(n_steps):
        buffer.add_costs(["cost"], [[0.0]])
        buffer.add(np.array([[time]]), np.array([[time - 1]]), np.zeros(1), np.zeros(1), np.zeros(1), [{}])
    return buffer


def test_returns_of_demonstrations_stop_at_the_ends_of_their_episodes():
    batch = shown_buffer().gather(np.arange(5), np.zeros(5, int))
    assert batch.rewards.ravel().tolist() == [2, 3.5, 3, 17, 12]
    assert batch.costs.ravel().tolist() == [20, 35, 30, 170, 120]
    assert batch.next_observations.ravel().tolist() == [3, 4, 4, 13, 13]
    assert batch.discounts.ravel().tolist() == [0.25, 0.25, 0.5, 0.25, 0.5]
    assert batch.dones.ravel().tolist() == [0, 1, 1, 0, 0]


def test_a_reward_function_is_asked_for_every_step_of_a_return():
    def reward_fn(obs, actions, next_obs, terminated):
        assert th.equal(obs + 1, next_obs) and th.equal(obs.long() % 3, actions)
        return -obs[:, 0] + 100 * terminated

    batch = shown_buffer().gather(np.arange(5), np.zeros(5, int), None, reward_fn)
    assert batch.rewards.ravel().tolist() == [-2, 46.5, 97, -17, -12]


def test_every_batch_ends_with_its_share_of_demonstrations():
    batches = list(draw_batches(own_buffer(20), shown_buffer(), 0.25, 5, 8, None))
    assert [batch.n_demonstrated for batch in batches] == [2] * 5
    for batch in batches:
        assert (batch.observations.ravel() > 0).tolist() == [False] * 6 + [True] * 2
        assert th.equal(batch.costs, 10 * batch.rewards)
    assert len({tuple(batch.observations.ravel().tolist()) for batch in batches}) == 5


@pytest.mark.parametrize(("n_steps", "size", "oldest"), [(20, 100, 11), (20, 16, 11), (40, 16, 25)])
def test_a_recent_share_counts_the_steps_that_were_overwritten_too(n_steps, size, oldest):
    np.random.seed(0)
    buffer = own_buffer(n_steps, size)
    buffer.recent_share = 0.5
    assert set(-buffer.sample(500).observations.numpy().ravel()) == set(range(oldest, n_steps + 1))
