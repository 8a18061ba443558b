"""Demonstrations must look to an algorithm exactly as the env's own steps do."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, VecExtractDictObs, VecFrameStack, VecMonitor, VecNormalize
from stable_baselines3.common.vec_env import VecTransposeImage as Transpose

from sb3_trust.demos import load_demonstrations, record_demonstrations
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.ops.observations import concatenate_obs, map_obs
from tests.demos.samples import DATA

VECTOR = spaces.Box(-1000, 1000, (3,))
IMAGE = spaces.Box(0, 255, (6, 5, 3), np.uint8)
MIXED = spaces.Dict(image=IMAGE, vector=VECTOR)


class Slides(gym.Env):
    """Shows the same random observations whenever it is built, in episodes of five steps."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2)
        observation_space.seed(0)
        self.slides = iter([observation_space.sample() for _ in range(30)])

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return next(self.slides), {}

    def step(self, action):
        self.steps += 1
        return next(self.slides), 0.0, self.steps == 5, False, {}


def slides(space, action_space=None):
    return DummyVecEnv([lambda: Slides(copy.deepcopy(space), action_space)])


def frozen(env, **kwargs):
    env = VecNormalize(env, training=False, **kwargs)
    for statistics in env.obs_rms.values() if isinstance(env.obs_rms, dict) else [env.obs_rms]:
        statistics.mean += 30
        statistics.var *= 250_000
    return env


def seen_by_the_policy(env):
    before, after = [], []
    obs = env.reset()
    for _ in range(10):
        before.append(obs)
        obs, _, dones, infos = env.step(np.zeros(1, int))
        after.append(map_obs(lambda part: part[None], infos[0]["terminal_observation"]) if dones[0] else obs)
        before[-1], after[-1] = map_obs(np.copy, before[-1]), map_obs(np.copy, after[-1])
        obs = map_obs(np.copy, obs)
    return concatenate_obs(before), concatenate_obs(after)


def assert_same(actual, expected):
    map_obs(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), actual, expected)


WRAPPINGS = {
    "normalised": (VECTOR, frozen),
    "stacked": (VECTOR, lambda env: VecFrameStack(VecMonitor(env), 3)),
    "normalised then stacked": (VECTOR, lambda env: VecFrameStack(frozen(env), 3)),
    "stacked then normalised": (VECTOR, lambda env: frozen(VecFrameStack(env, 3))),
    "transposed": (IMAGE, Transpose),
    "stacked then transposed": (IMAGE, lambda env: Transpose(VecFrameStack(env, 2))),
    "transposed then stacked": (IMAGE, lambda env: VecFrameStack(Transpose(env), 2, channels_order="first")),
    "dict": (MIXED, lambda env: VecFrameStack(Transpose(frozen(env, norm_obs_keys=["vector"])), 2)),
}


@pytest.mark.parametrize("name", WRAPPINGS)
@pytest.mark.parametrize("recorded_through_wrappers", [False, True])
def test_observations_equal_those_that_the_wrappers_give(name, recorded_through_wrappers):
    space, wrap = WRAPPINGS[name]
    source = wrap(slides(space)) if recorded_through_wrappers else slides(space)
    expert = ExpertSteps(record_demonstrations(lambda obs: 0, source, 2), wrap(slides(space)))
    before, after = seen_by_the_policy(wrap(slides(space)))
    assert_same(expert.observations(np.arange(10)), before)
    assert_same(expert.next_observations(np.arange(10)), after)


def test_normalisation_follows_the_present_statistics():
    env = frozen(slides(VECTOR))
    demonstrations = record_demonstrations(lambda obs: 0, env, 1)
    expert, steps = ExpertSteps(demonstrations, env), np.arange(5)
    env.obs_rms.mean[:] = -100
    np.testing.assert_allclose(expert.observations(steps), (demonstrations[0].obs[:5] + 100) / 500, atol=1e-6)
    assert_same(expert.observations(steps, normalize=False), demonstrations[0].obs[:5])


def test_widened_and_channel_first_images_become_the_envs_uint8():
    (episode,) = record_demonstrations(lambda obs: 0, slides(IMAGE), 1)
    widened = {"obs": episode.obs.transpose(0, 3, 1, 2).astype(np.int64), "acts": episode.acts[:, None] * 1.0}
    expert = ExpertSteps(load_demonstrations([widened]), slides(IMAGE))
    assert_same(expert.observations(np.arange(5)), episode.obs[:5])
    assert_same(expert.actions, episode.acts)


def test_demonstrations_must_have_passed_a_wrapper_that_cannot_be_replayed():
    env = VecExtractDictObs(slides(MIXED), "vector")
    assert len(ExpertSteps(record_demonstrations(lambda obs: 0, env, 1), env)) == 5
    with pytest.raises(ValueError, match=r"obs has steps of shape .*image.* has the shape \(3,\)"):
        ExpertSteps(record_demonstrations(lambda obs: 0, slides(MIXED), 1), env)


def test_stacked_demonstrations_are_refused_where_single_frames_are_normalised():
    stacked = record_demonstrations(lambda obs: 0, VecFrameStack(slides(VECTOR), 2), 1)
    with pytest.raises(ValueError, match="VecNormalize lies beneath"):
        ExpertSteps(stacked, VecFrameStack(frozen(slides(VECTOR)), 2))


def test_single_steps_cannot_be_stacked():
    batch = load_demonstrations({"obs": np.zeros((8, 3)), "acts": np.zeros(8)})
    with pytest.raises(ValueError, match="earlier frames"):
        ExpertSteps(batch, VecFrameStack(slides(VECTOR), 2))


def make(env_id, **kwargs):
    return DummyVecEnv([lambda: gym.make(env_id, **kwargs)])


@pytest.mark.parametrize(
    ("file", "env_id", "terminal_steps"),
    [
        ("cartpole_expert", "CartPole-v1", []),  # no infos, and as long as the env's limit
        ("pendulum_short_with_infos", "Pendulum-v1", []),  # shorter than the limit, but the infos say truncated
        ("cartpole_no_rewards", "CartPole-v1", [9, 38, 49]),
        ("cartpole_fragment", "CartPole-v1", [33]),
    ],
)
def test_a_time_limit_is_not_a_terminal_state(file, env_id, terminal_steps):
    expert = ExpertSteps(load_demonstrations(DATA / file), make(env_id))
    assert np.flatnonzero(expert.terminated).tolist() == terminal_steps


def test_the_limit_of_an_unregistered_env_is_found():
    env = DummyVecEnv([lambda: gym.wrappers.TimeLimit(Slides(VECTOR), 4)])
    episodes = [{"obs": np.zeros((n + 1, 3)), "acts": np.zeros(n)} for n in (3, 4)]
    assert np.flatnonzero(ExpertSteps(load_demonstrations(episodes), env).terminated).tolist() == [2]


def test_steps_without_a_final_observation_are_left_out_where_next_states_are_needed():
    expert = ExpertSteps(load_demonstrations(DATA / "cartpole_sb2.npz"), make("CartPole-v1"))
    assert sorted(set(range(50)) - set(expert.steps_with_next())) == [9, 38, 49]
    with pytest.raises(ValueError, match="next observation"):
        ExpertSteps(
            load_demonstrations({"obs": np.zeros((8, 3)), "acts": np.zeros(8)}), slides(VECTOR)
        ).steps_with_next()


@pytest.mark.parametrize(
    ("action_space", "good", "bad", "message"),
    [
        (spaces.Discrete(2), 1, 2, "the value 2.0 at step 3, which lies outside"),
        (spaces.Discrete(2), 1, -1, "the value -1.0 at step 3"),
        (spaces.Discrete(2), 1, 0.5, "the value 0.5 at step 3, which is not a whole number"),
        (spaces.MultiDiscrete([5, 2]), [4, 1], [1, 4], "the value 4.0 at step 3"),
        (spaces.MultiBinary(2), [0, 1], [0, 2], "the value 2.0 at step 3"),
        (spaces.Box(-0.4, 0.4, (1,)), [0.4], [0.5], "the value 0.5 at step 3"),
    ],
)
def test_an_action_outside_the_space_is_named(action_space, good, bad, message):
    episodes = [{"obs": np.zeros((5, 3)), "acts": np.array([good] * 4, float)} for _ in range(2)]
    ExpertSteps(load_demonstrations(episodes), slides(VECTOR, action_space))
    episodes[1]["acts"][3] = bad
    with pytest.raises(ValueError, match=f"episode 1: acts has {message}"):
        ExpertSteps(load_demonstrations(episodes), slides(VECTOR, action_space))


@pytest.mark.parametrize(
    ("space", "obs", "acts", "message"),
    [
        (VECTOR, np.zeros((3, 4)), np.zeros(2), r"episode 0: obs has steps of shape \(4,\).*\(3,\)"),
        (VECTOR, np.zeros((3, 3)), np.zeros((2, 2)), r"episode 0: acts has steps of shape \(2,\).*Discrete"),
        (VECTOR, np.full((3, 3), 1e300), np.zeros(2), "episode 0: obs has the value 1e"),
        (IMAGE, np.full((3, 6, 5, 3), 0.5), np.zeros(2), "episode 0: obs has the value 0.5.*whole number"),
        (IMAGE, np.full((3, 6, 5, 3), 256), np.zeros(2), "episode 0: obs has the value 256"),
        (MIXED, {"vector": np.zeros((3, 3))}, np.zeros(2), "episode 0: obs .*'image'"),
        (spaces.Discrete(4), np.array([0, 1, 4]), np.zeros(2), "episode 0: obs has the value 4 at step 2"),
    ],
)
def test_what_does_not_fit_the_env_is_named(space, obs, acts, message):
    with pytest.raises(ValueError, match=message):
        ExpertSteps(load_demonstrations([{"obs": obs, "acts": acts}]), slides(space))


def test_rewards_and_costs_follow_the_steps_and_are_never_made_up():
    def steps_of(*extras):
        episodes = [{"obs": np.zeros((3, 4)), "acts": [0, 1], **more} for more in extras]
        return ExpertSteps(load_demonstrations(episodes), make_vec_env("CartPole-v1"))

    expert = steps_of(*({"rews": [k, 2], "costs": {"a": [k, 0], "b": [3, k]}} for k in (5, 7)))
    assert expert.rewards().tolist() == [5, 2, 7, 2]
    assert expert.costs(["b", "a"]).tolist() == [[3, 5], [5, 0], [3, 7], [7, 0]]
    with pytest.raises(ValueError, match=r"episode 1 has no costs under \['cost'\]"):
        steps_of({"costs": [0, 1]}, {}).costs(["cost"])
    with pytest.raises(ValueError, match="episode 0 has no rewards"):
        steps_of({}).rewards()


@pytest.mark.filterwarnings("error::UserWarning")
def test_observations_far_outside_the_space_get_a_warning_and_a_small_overshoot_does_not():
    def check(angle):
        episode = {"obs": [[0, 1e6, 0, 0], [0, 0, angle, 0]], "acts": [0]}
        ExpertSteps(load_demonstrations([episode]), make_vec_env("CartPole-v1"))

    check(0.5)
    with pytest.warns(UserWarning, match=r"obs\[2\] runs from 0 to 12, far outside"):
        check(12)
