import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from sb3_trust.envs import TwoRoomsEnv

UP, DOWN, LEFT, RIGHT, STAY = range(5)


def starting_at(cell, **kwargs):
    env = TwoRoomsEnv(**kwargs)
    obs, _ = env.reset(seed=0)
    while env.cells[obs[0]] != cell:
        obs, _ = env.reset()
    return env


def test_it_passes_gymnasiums_checks():
    check_env(gym.make("sb3_trust/TwoRooms-v0", render_mode="rgb_array").unwrapped)


def test_two_rooms_are_joined_by_a_corridor_of_four():
    assert starting_at((6, 0), goal=[1, 7], render_mode="ansi").render().split() == [
        "##########",
        "#..####..#",
        "#..####.G#",
        "#..####..#",
        "#........#",
        "#..####..#",
        "#..####..#",
        "#A.####..#",
        "##########",
    ]


def test_steps_cost_walls_cost_more_and_the_goal_ends_the_episode():
    env = starting_at((2, 1), goal=(3, 2))
    steps = [env.step(action) for action in (RIGHT, STAY, DOWN, RIGHT)]
    assert [(env.cells[obs[0]], obs[1]) for obs, *_ in steps] == [
        ((2, 1), RIGHT),
        ((2, 1), STAY),
        ((3, 1), DOWN),
        ((3, 2), RIGHT),
    ]
    assert [step[1] for step in steps] == pytest.approx([-0.6, -0.1, -0.1, 1])
    assert [step[2] for step in steps] == [False, False, False, True]


def test_an_episode_starts_anywhere_but_on_the_goal():
    env = TwoRoomsEnv(goal=(3, 3))
    env.reset(seed=0)
    assert {env.cells[env.reset()[0][0]] for _ in range(600)} == set(env.cells) - {(3, 3)}


def test_the_picture_shows_walls_floor_goal_and_agent():
    image = starting_at((0, 0), render_mode="rgb_array").render()
    assert image.dtype == np.uint8
    assert len(np.unique(image[::8, ::8].reshape(-1, 3), axis=0)) == 4


@pytest.mark.parametrize("goal", [(0, 3), (7, 0), (-1, 0), 5, (1, 1, 1), "left", (0.5, 0)])
def test_a_goal_outside_the_rooms_is_refused(goal):
    with pytest.raises(ValueError, match="goal"):
        TwoRoomsEnv(goal=goal)
