"""What History recovers when sensors miss part of the state, beside no memory, VecFrameStack and RecurrentPPO.

Each run is scored on 50 fresh episodes of its deterministic policy. Name tasks, such as Pendulum or
Pendulum:History, to run only those.
"""

import sys
from collections import deque
from functools import partial

import gymnasium as gym
import numpy as np
from sb3_contrib import RecurrentPPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack

from examples.benchmarks.harness import cached, cpu_seconds, one_thread, print_table
from sb3_trust import CPO, SAC, TRPO
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.envs import HeatingEnv, History


class Hidden(gym.ObservationWrapper):
    def __init__(self, env_id: str, kept: list[int]) -> None:
        super().__init__(gym.make(env_id))
        self.kept, space = kept, self.env.observation_space
        self.observation_space = gym.spaces.Box(space.low[kept], space.high[kept])

    def observation(self, observation):
        return observation[self.kept]


class LateHeating(HeatingEnv):
    """The power that is asked for arrives three steps later."""

    def reset(self, **options):
        self.on_the_way = deque([np.float32([2])] * 3)
        return super().reset(**options)

    def step(self, action):
        self.on_the_way.append(action)
        return super().step(self.on_the_way.popleft())


class Cue(gym.Env):
    """The first observation says which action earns 1 on the last step. Guessing earns 0.5."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def __init__(self, length: int) -> None:
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.age = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.age += 1
        ends = self.age == self.length
        return np.float32([0, self.age / self.length]), float(ends and action == self.cue), ends, False, {}


#: How to make each task, its learner, its steps, and the kinds of memory to try.
USUAL = ("History", "VecFrameStack", "none")
TASKS = {
    "Pendulum": (partial(Hidden, "Pendulum-v1", [0, 1]), SAC, 15_000, (*USUAL[:2], "RecurrentPPO")),
    "CartPole": (partial(Hidden, "CartPole-v1", [0, 2]), TRPO, 50_000, (*USUAL, "RecurrentPPO")),
    "Lander": (partial(Hidden, "LunarLanderContinuous-v3", [0, 1, 4, 6, 7]), SAC, 60_000, USUAL[:2]),
    "LateHeating": (LateHeating, CPO, 200_000, USUAL),
    "Cue4": (partial(Cue, 4), TRPO, 30_000, USUAL[:1]),
    "Cue30": (partial(Cue, 30), TRPO, 30_000, USUAL[:1]),
}


def make_env(task: str, memory: str, seed: int, n_envs: int = 1):
    env = make_vec_env(TASKS[task][0], n_envs, seed, wrapper_class=History if memory == "History" else None)
    return VecFrameStack(env, 4) if memory == "VecFrameStack" else env


def run(task: str, memory: str, seed: int) -> list[float]:
    _, learner, steps, _ = TASKS[task]
    learner, policy = (RecurrentPPO, "MlpLstmPolicy") if memory == "RecurrentPPO" else (learner, "MlpPolicy")
    model = learner(policy, make_env(task, memory, seed), seed=seed, device="cpu")
    seconds = cpu_seconds(lambda: model.learn(steps))
    keys = ["cost"] if learner is CPO else []
    result = evaluate_constrained(model, make_env(task, memory, 1000, 25), 50, cost_keys=keys)
    return [result.rewards.mean(), seconds, *(result.costs[key].mean() for key in keys)]


def row(task: str, memory: str) -> list[str]:
    seeds = [0] if memory == "RecurrentPPO" else [0, 1, 2]
    runs = [cached(f"history_memory/{task}-{memory}-{seed}", partial(run, task, memory, seed)) for seed in seeds]
    scores = ", ".join(" / ".join([f"{score:.3g}", *(f"{cost:.2f}" for cost in costs)]) for score, _, *costs in runs)
    return [task, memory, scores, f"{np.median([each[1] for each in runs]):.0f}"]


if __name__ == "__main__":
    one_thread()
    pairs = [(task, memory) for task, (*_, memories) in TASKS.items() for memory in memories]
    chosen = [pair for pair in pairs if not sys.argv[1:] or {pair[0], ":".join(pair)} & set(sys.argv[1:])]
    print_table(["Task", "Memory", "Return by seed", "CPU seconds"], (row(*pair) for pair in chosen))
