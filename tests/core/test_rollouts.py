import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust import TRPO
from sb3_trust.core.acting import Actor
from sb3_trust.ops.observations import obs_parts
from tests.contract.toys import ToyEnv, policy_for
from tests.trust_region.tools import collect


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize(("observation", "action"), [("box", "box_2d"), ("discrete", "discrete"), ("dict", "box")])
def test_the_buffer_holds_what_sb3s_own_loop_leaves(observation, action, terminates):
    def buffer(algorithm, **kwargs):
        env = make_vec_env(lambda: ToyEnv(observation, action, terminates=terminates), 3)
        model = algorithm(policy_for(observation), env, n_steps=20, gae_lambda=0.9, seed=0, device="cpu", **kwargs)
        return collect(model).rollout_buffer

    ours, theirs = buffer(TRPO, fast_path=False, auto_scale=False), buffer(A2C)
    for name in (
        "observations",
        "actions",
        "rewards",
        "episode_starts",
        "values",
        "log_probs",
        "advantages",
        "returns",
    ):
        for first, second in zip(obs_parts(getattr(ours, name)), obs_parts(getattr(theirs, name)), strict=True):
            assert first.shape == second.shape and np.allclose(first, second, atol=1e-5), name


def test_an_unnormalized_rollout_holds_the_envs_own_steps_and_true_final_observations():
    steps = []
    env = ToyEnv(tamper=lambda env, step: steps.append((env.obs, step["obs"], step["reward"])))
    model = TRPO("MlpPolicy", VecNormalize(make_vec_env(lambda: env)), seed=0)
    _, callback = model._setup_learn(100)
    rollout = model._collect_rollout(model.env, callback, Actor(model.policy), 20, normalizer=model.env)
    found = rollout.observations, rollout.next_observations(), rollout.rewards
    for ours, true in zip(found, zip(*steps, strict=True), strict=True):
        assert np.allclose(ours[:, 0], true, atol=1e-5)
    assert rollout.truncated[:, 0].nonzero()[0].tolist() == [6, 13]
