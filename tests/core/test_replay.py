import io

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3 import SAC
from stable_baselines3.common import buffers
from stable_baselines3.common import buffers as sb3_buffers
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_trust.core.off_policy import TrustOffPolicyAlgorithm
from sb3_trust.core.replay import TrustReplayBuffer, end_episodes
from sb3_trust.core.replay_loop import ReplayLoop
from sb3_trust.soft_q import DiscreteSAC
from tests.contract.toys import ToyEnv, differences, state_of, stop_after

SPACES = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)
#: What happens at each step. A cut is the end of a `learn()` after which the env is reset.
histories = st.lists(st.sampled_from(["on", "on", "on", "terminal", "limit", "cut"]), min_size=1, max_size=30)


def play(buffer, history):
    """Step t starts at observation t with reward t, and leads to t + 1, or to t + 0.5 if its episode ends there."""
    for step, event in enumerate(history):
        if isinstance(buffer, TrustReplayBuffer):
            buffer.add_masks(np.array([[step % 2, 1]]), np.array([[1, step % 3]]))
        following, done = step + (1 if event == "on" else 0.5), event in ("terminal", "limit")
        infos = [{"TimeLimit.truncated": event == "limit"}]
        buffer.add(
            np.array([[step]]), np.array([[following]]), np.array([0]), np.array([step]), np.array([done]), infos
        )
        if event == "cut":
            end_episodes(buffer)
    return buffer


@given(histories, st.integers(1, 4), st.booleans(), st.integers(2, 12))
def test_a_sample_is_a_stretch_of_one_episode(history, n_steps, optimize_memory_usage, size):
    buffer = TrustReplayBuffer(size, *SPACES, device="cpu", optimize_memory_usage=optimize_memory_usage)
    buffer.n_steps, buffer.gamma = n_steps, 0.5
    batch = play(buffer, history).sample(20)
    for row, first in enumerate(batch.observations[:, 0].int().tolist()):
        last = first
        while history[last] == "on" and last - first + 1 < n_steps and last + 1 < len(history):
            last += 1
        assert batch.rewards[row] == sum(step * 0.5 ** (step - first) for step in range(first, last + 1))
        assert batch.next_observations[row] == last + (1 if history[last] == "on" else 0.5)
        assert batch.dones[row] == (history[last] == "terminal")
        assert batch.discounts is None if n_steps == 1 else batch.discounts[row] == 0.5 ** (last - first + 1)
        assert batch.action_masks[row, 0] == bool(first % 2)
        assert batch.next_action_masks[row, 1] == bool(last % 3)


@pytest.mark.skipif(not hasattr(sb3_buffers, "NStepReplayBuffer"), reason="this SB3 has no n-step buffer")
@given(histories)
def test_n_step_returns_are_sb3s(history):
    ours = TrustReplayBuffer(10, *SPACES, device="cpu")
    ours.n_steps = 3
    theirs = buffers.NStepReplayBuffer(10, *SPACES, device="cpu", n_steps=3)
    rows = np.arange(min(10, len(history)))
    samples = [play(buffer, history)._get_samples(rows) for buffer in (ours, theirs)]
    for name in samples[1]._fields:
        np.testing.assert_allclose(*(getattr(batch, name) for batch in samples), rtol=1e-5)


def test_steps_are_counted_from_their_episodes_start():
    buffer = play(TrustReplayBuffer(4, *SPACES), ["on", "limit", "on", "on", "cut", "on"])
    assert buffer.episode_steps[buffer.newest_rows(9), 0].tolist() == [0, 2, 1, 0]


class GuardedSAC(TrustOffPolicyAlgorithm, SAC, ReplayLoop):
    pass


def small(algorithm=DiscreteSAC, env=None, policy="MlpPolicy", **kwargs):
    env = env or ToyEnv(action="box" if algorithm is GuardedSAC else "discrete")
    settings = {"learning_starts": 10, "buffer_size": 200, "batch_size": 8, "train_freq": 2, "seed": 0}
    return algorithm(policy, env, policy_kwargs={"net_arch": [8]}, **settings | kwargs)


@pytest.mark.parametrize("algorithm", [DiscreteSAC, GuardedSAC])
def test_a_loaded_model_waits_until_its_empty_buffer_holds_enough(algorithm, tmp_path):
    model = small(algorithm).learn(20)
    model.save(tmp_path / "model")
    loaded = algorithm.load(tmp_path / "model", model.env)
    before = state_of(loaded)
    assert not differences(before, state_of(loaded.learn(8, reset_num_timesteps=False)))
    assert differences(before, state_of(loaded.learn(4, reset_num_timesteps=False)))


def test_sb3s_sac_does_not_step_on_an_infinite_loss():
    model = small(GuardedSAC).learn(20)
    model.replay_buffer.rewards[:] = np.inf
    before = [parameter.clone() for parameter in model.policy.parameters()]
    with pytest.raises(ValueError, match="loss"):
        model.learn(2, reset_num_timesteps=False)
    assert all(map(th.equal, before, model.policy.parameters()))


@pytest.mark.parametrize("stacks", [False, True])
def test_under_vec_normalize_a_sample_looks_as_it_did_to_the_policy(stacks):
    env = VecNormalize(DummyVecEnv([ToyEnv]), training=False)
    env.obs_rms.mean += 5
    model = small(env=VecFrameStack(env, 2) if stacks else env, device="cpu").learn(20)
    batch = next(model._sample_batches(1, 100))
    for newest_frame in (batch.observations[:, -3:], batch.next_observations[:, -3:]):
        assert ((newest_frame + 5).abs() <= 1).all()
    assert (np.abs(model.replay_buffer.observations[:20]).max() <= 1) != stacks


def test_the_step_at_which_a_callback_stops_is_kept():
    model = small().learn(50, callback=stop_after(7))
    assert (model.replay_buffer.size(), model._episode_num, len(model.ep_info_buffer)) == (7, 1, 1)


def test_hindsight_replay_waits_for_an_episode_and_never_joins_two(tmp_path):
    env = gym.wrappers.TimeLimit(BitFlippingEnv(12, max_steps=50), 9)
    model = small(env=env, policy="MultiInputPolicy", replay_buffer_class=HerReplayBuffer, learning_starts=0)
    assert model.learn(4)._n_updates == 0
    model.learn(10)
    assert model.replay_buffer.ep_length[:14, 0].tolist() == [4] * 4 + [9] * 9 + [0]
    model.save(tmp_path / "model")
    loaded = DiscreteSAC.load(tmp_path / "model")
    loaded.set_env(env)
    assert loaded.learn(12)._n_updates > model._n_updates


def test_a_failed_save_leaves_the_earlier_buffer_file_whole(tmp_path):
    model = small().learn(6)
    model.save_replay_buffer(tmp_path / "buffer")
    model.learn(6).replay_buffer.unpicklable = (each for each in ())
    with pytest.raises(TypeError):
        model.save_replay_buffer(tmp_path / "buffer")
    model.load_replay_buffer(tmp_path / "buffer")
    assert model.replay_buffer.size() == 6


def test_a_buffer_that_does_not_fit_is_refused_and_the_present_one_stays():
    model, saved = small().learn(4), io.BytesIO()
    small(env=ToyEnv("discrete")).learn(6).save_replay_buffer(saved)
    for content, cause in [(saved.getvalue(), "observation_space"), (saved.getvalue()[:-50], "damaged")]:
        with pytest.raises(ValueError, match=cause):
            model.load_replay_buffer(io.BytesIO(content))
        assert model.replay_buffer.size() == 4
