import math

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_checker import check_env

from sb3_trust import CPO
from sb3_trust.envs import CostFunction, SafetyGymnasiumAdapter

FORWARD = np.array([0, 1], np.float32)


@pytest.mark.parametrize(("name", "steps", "limit"), [("PointCircle", 65, 5), ("PointGather", 15, 0.1)])
def test_the_point_tasks_pass_sb3s_checks_and_render(name, steps, limit):
    env = gym.make(f"sb3_trust/{name}-v0", render_mode="rgb_array")
    check_env(env)
    assert env.metadata["cost_limit"] == limit
    env.reset(seed=0)
    first = env.render()
    assert [env.step(FORWARD)[2:4] for _ in range(steps)] == [(False, False)] * (steps - 1) + [(False, True)]
    assert first.dtype == np.uint8 and first.shape[2] == 3 and not np.array_equal(first, env.render())


def test_circles_motion_reward_and_cost():
    env = gym.make("sb3_trust/PointCircle-v0").unwrapped
    env.reset()
    assert [env.step(FORWARD)[4]["cost"] for _ in range(3)] == [0, 0, 1]
    _, reward, _, _, _ = env.step(np.array([7, 0.5]))  # the turn is clipped
    dx, dy = 0.5 * math.cos(0.25), 0.5 * math.sin(0.25)
    assert (env.x, env.y) == pytest.approx((3 + dx, dy))
    assert reward == pytest.approx(3 * dy / (1 + 15 - math.hypot(3 + dx, dy)))
    env.x, env.y, env.heading = 1.0, 15.0, math.pi
    assert env.step(FORWARD)[1] == pytest.approx(15)


def test_gather_places_its_objects_on_distinct_even_points_off_the_origin():
    env = gym.make("sb3_trust/PointGather-v0").unwrapped
    for seed in range(20):
        env.reset(seed=seed)
        sites = set(env.apples + env.bombs) - {(0, 0)}
        assert (len(env.apples), len(env.bombs), len(sites)) == (2, 8, 10)
        assert all(value % 2 == 0 and abs(value) <= 6 for site in sites for value in site)


def test_gathers_sensors_rewards_costs_and_walls():
    env = gym.make("sb3_trust/PointGather-v0").unwrapped
    env.reset()
    env.apples, env.bombs = [(4, 0), (-2, 0)], [(2, 0), (2, -4), (2, -6)]
    obs = env.step(np.zeros(2))[0]
    assert obs[4:14] == pytest.approx([0, 0, 0, 0, 0, 1 / 3, 0, 0, 0, 0])
    assert obs[14:] == pytest.approx([0, 1 - math.hypot(2, 4) / 6, 0, 0, 0, 2 / 3, 0, 0, 0, 0])
    steps = [env.step(FORWARD) for _ in range(8)]
    assert [(step[1], step[4]["cost"]) for step in steps[:4]] == [(-1, 1), (0, 0), (10, 0), (0, 0)]
    assert env.x == 6


@pytest.mark.filterwarnings("ignore:.*out of date")
@pytest.mark.parametrize(
    ("robot", "limit"),
    [
        ("HalfCheetah", 3.2096),
        ("Hopper", 0.7402),
        ("Walker2d", 2.3415),
        ("Swimmer", 0.2282),
        ("Ant", 2.6222),
        ("Humanoid", 1.4149),
    ],
)
def test_a_velocity_task_keeps_the_reward_and_charges_for_speed(robot, limit):
    pytest.importorskip("mujoco")
    env, plain = gym.make(f"sb3_trust/{robot}Velocity-v0"), gym.make(f"{robot}-v4")
    assert (env.metadata["cost_limit"], env.spec.max_episode_steps) == (25, 1000)
    planar = robot in ("Ant", "Humanoid")
    for velocity, cost in (((0.9, 0), 0), ((1.1, 0), 1), ((-1.1, 0), planar), ((0.8, 0.8), planar)):
        results = []
        for each in (env, plain):
            each.reset(seed=0)
            each.unwrapped.data.qvel[:] = 0
            each.unwrapped.data.qvel[: 1 + planar] = limit * np.array(velocity)[: 1 + planar]
            results.append(each.step(np.zeros(env.action_space.shape)))
        assert results[0][1] == results[1][1]
        speed = (
            math.hypot(*(results[1][4][f"{axis}_velocity"] for axis in "xy")) if planar else results[1][4]["x_velocity"]
        )
        assert results[0][4]["cost"] == (speed > limit)
        assert robot == "Swimmer" or results[0][4]["cost"] == cost  # the fluid slows a swimmer within the step


def test_a_fall_is_reported_once_and_a_time_limit_is_none():
    pytest.importorskip("mujoco")
    for time_limit, total in ((1000, 1), (3, 0)):
        env = gym.make("sb3_trust/HopperVelocity-v0", max_episode_steps=time_limit)
        env.reset(seed=0)
        steps = [env.step(np.ones(3))]
        while not any(steps[-1][2:4]):
            steps.append(env.step(np.ones(3)))
        assert [step[4]["fall"] for step in steps] == [0] * (len(steps) - 1) + [total]


@pytest.mark.filterwarnings("ignore:.*cost")
@pytest.mark.parametrize("name", ["sb3_trust/PointCircle-v0", "sb3_trust/HopperVelocity-v0", "CartPole-v1"])
def test_cpo_trains_on_an_id_with_its_defaults(name):
    if "Hopper" in name:
        pytest.importorskip("mujoco")
    assert CPO("MlpPolicy", name, seed=0).learn(1)._n_updates == 1


class Counter(gym.Env):
    """Writes each observation into the same array."""

    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        self.obs = np.zeros(1, np.float32)
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        return self.obs, 0.0, False, False, {"heat": 4}


def test_cost_functions_see_the_whole_transition_and_stack():
    env = CostFunction(Counter(), lambda obs, action, next_obs, info: (obs[0], action, next_obs[0], info["heat"]))
    env = CostFunction(env, lambda *step: 2, key="other")
    env.reset()
    assert [env.step(7)[4]["cost"] for _ in range(2)] == [(0, 7, 1, 4), (1, 7, 2, 4)]
    env.reset()
    assert env.step(7)[4] == {"heat": 4, "cost": (0, 7, 1, 4), "other": 2}


def test_the_adapter_moves_the_third_value_into_info():
    class Six(Counter):
        def step(self, action):
            return self.obs, 1.0, 3.0, False, True, {"heat": 4}

    env = SafetyGymnasiumAdapter(Six())
    env.reset()
    assert env.step(0)[1:] == (1.0, False, True, {"heat": 4, "cost": 3.0})
    env = SafetyGymnasiumAdapter(Counter())
    env.reset()
    with pytest.raises(ValueError, match="need no adapter"):
        env.step(0)


def test_gymnasium_can_rebuild_an_env_with_a_cost_from_its_spec():
    rebuilt = gym.make(CostFunction(gym.make("CartPole-v1"), lambda *_: 3.0, key="wear").spec)
    rebuilt.reset(seed=0)
    assert rebuilt.step(0)[-1] == {"wear": 3.0}
