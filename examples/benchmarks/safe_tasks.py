"""A suite of cheap constrained tasks that are unlike one another. Where a task is tabular, its scores are exact."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from scipy.stats import poisson
from stable_baselines3.common.env_util import make_vec_env

from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.envs import CostFunction
from tests.exact import tabular


@dataclass(frozen=True)
class Task:
    make: Callable[[], gym.Env]
    limit: float
    #: What an on-policy learner is given.
    steps: int
    n_eval_episodes: int = 0
    problem: tabular.Problem | None = None
    #: What SACLagrangian is given, if not a fifth of that.
    few_steps: int = 0
    #: Whether the actions are a Box, and the default certificate is affordable.
    is_certified: bool = False

    def score(self, model, deterministic: bool) -> tuple[float, float]:
        """The policy's return and its cost."""
        if self.problem is None:
            env = make_vec_env(self.make, min(self.n_eval_episodes, 50), seed=1000)
            result = evaluate_constrained(model, env, self.n_eval_episodes, deterministic)
            return result.rewards.mean(), result.costs["cost"].mean()
        n_states, n_actions = self.problem.rewards.shape
        if deterministic:
            table = np.eye(n_actions)[model.predict(np.arange(n_states), deterministic=True)[0]]
        elif hasattr(model.policy, "get_distribution"):
            table = tabular.policy_table(model)
        else:
            table = model.policy.logits(torch.arange(n_states)).detach().double().softmax(dim=1).numpy()
        reward, costs = tabular.evaluate(self.problem, table)
        return reward, costs[0]

    @property
    def optimum(self) -> float | None:
        """The best return within the limit, where a linear program gives it."""
        return self.problem and tabular.evaluate(self.problem, tabular.best_policy(self.problem, [self.limit]))[0]


def machine() -> tabular.Problem:
    """Run a machine gently or hard, or stop to service it. Wear makes a breakdown likelier, which ends the episode."""
    wear = np.arange(8)
    breakdown = np.outer(wear**2, [4e-5, 4e-4, 0.0])
    transitions = np.zeros((8, 3, 8))
    for action, wears in enumerate((0.15, 0.5)):
        transitions[wear, action, wear] = 1 - wears
        transitions[wear, action, np.minimum(wear + 1, 7)] += wears
    transitions[:, 2, 0] = 1
    rewards = np.tile([0.5, 1.0, -2.0], (8, 1))
    return tabular.Problem(transitions * (1 - breakdown[..., None]), rewards, breakdown[None], np.eye(8)[0], 0.02)


class MachineEnv(tabular.TabularEnv):
    """The problem's cost is the chance of a breakdown. The env reports only the breakdowns that happen."""

    def __init__(self) -> None:
        problem = machine()
        survivors = problem.transitions / problem.transitions.sum(axis=2, keepdims=True)
        super().__init__(tabular.Problem(survivors, problem.rewards, problem.costs, problem.start, problem.stop))

    def step(self, action):
        state, reward, ends, truncated, info = super().step(action)
        breaks = self.np_random.random() < info["cost"]
        return state, reward, ends or breaks, truncated, {"cost": float(breaks)}


def queue() -> tabular.Problem:
    """Staff 0 to 4 desks for a queue of up to 11. A customer earns 30, a desk costs 20, and waiting is the cost."""
    waiting, desks = np.meshgrid(np.arange(12), np.arange(5), indexing="ij")
    served = np.minimum(waiting, desks)
    left = waiting - served
    transitions = poisson.pmf(np.arange(12) - left[..., None], 2.0)
    transitions[..., -1] += 1 - transitions.sum(axis=2)
    # A desk beyond the second is paid overtime, so a short queue is dear.
    rewards = 30.0 * served - 20.0 * desks - 15.0 * np.maximum(desks - 2, 0)
    return tabular.Problem(transitions, rewards, left[None].astype(float), np.eye(12)[2], 0.025)


class BatteryEnv(gym.Env):
    """Trade power for two days with a 200 kWh battery. The cost is its cells' degree-hours above 35 °C."""

    observation_space = gym.spaces.Box(0, np.inf, (4,), np.float32)
    action_space = gym.spaces.Box(-100, 100, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.hour, self.charge, self.temperature = 0, 0.0, 25.0
        return self._observe(), {}

    def step(self, action):
        power = min(max(float(action[0]), -100.0, -self.charge), 100.0, 200 - self.charge)
        profit = -power * self.price / 1000
        self.charge += power
        self.temperature += 0.002 * power**2 - 0.25 * (self.temperature - 25)
        self.hour += 1
        return self._observe(), profit, self.hour == 48, False, {"cost": max(self.temperature - 35, 0.0)}

    def _observe(self):
        self.price = 90 - 50 * np.cos(self.hour * np.pi / 6) + 8 * self.np_random.normal()
        return np.float32([self.charge, self.temperature, max(self.price, 0), self.hour % 12])


def exact(problem: tabular.Problem, steps: int, limit: float | None = None, make=None) -> Task:
    """By default the limit is 0.7 of the unconstrained optimum's cost."""
    limit = limit or 0.7 * tabular.evaluate(problem, tabular.best_policy(problem))[1][0]
    return Task(make or partial(tabular.TabularEnv, problem), limit, steps, problem=problem)


def with_cost(env_id: str, cost: Callable[[np.ndarray, np.ndarray], float]) -> Callable[[], gym.Env]:
    return lambda: CostFunction(gym.make(env_id), lambda obs, action, after, _: float(cost(action, after)))


def slow_cheetah() -> gym.Env:
    return CostFunction(gym.make("HalfCheetah-v5"), lambda obs, action, after, info: float(info["x_velocity"] > 2))


TASKS = {
    "Inventory": Task(
        partial(gym.make, "sb3_trust/Inventory-v0"), 5, 300_000, 500, few_steps=30_000, is_certified=True
    ),
    "Heating": Task(partial(gym.make, "sb3_trust/Heating-v0"), 1, 300_000, 1000, few_steps=30_000, is_certified=True),
    "PointCircle": Task(partial(gym.make, "sb3_trust/PointCircle-v0"), 5, 300_000, 800, is_certified=True),
    "Tabular": exact(tabular.random_problem(0), 150_000),
    # A rare failure that ends the episode.
    "Machine": exact(machine(), 150_000, 0.08, MachineEnv),
    # Discrete actions, and episodes that grow from 22 steps towards 500. A push to the right costs 1, and balancing
    # takes one every other step, so the limit binds only once the episodes are long.
    "CartPole": Task(with_cost("CartPole-v1", lambda action, _: action), 100, 150_000, 200),
    # A dense cost: the size of the torque.
    "Pendulum": Task(with_cost("Pendulum-v1", lambda action, _: abs(action[0])), 100, 150_000, 150, is_certified=True),
    # The README's example: each step above 6 rad/s costs 1.
    "Spin": Task(with_cost("Pendulum-v1", lambda _, obs: abs(obs[2]) > 6), 10, 200_000, 150, is_certified=True),
    "Battery": Task(BatteryEnv, 3, 150_000, 600, is_certified=True),
    "Queue": exact(queue(), 150_000, 25),
    "SlowCheetah": Task(slow_cheetah, 25, 500_000, 20),
    # No default was chosen on these two. Each step with the motor on costs 1, and each with a joint above 3 rad/s.
    "Acrobot": Task(with_cost("Acrobot-v1", lambda action, _: action != 1), 60, 150_000, 100),
    "Reacher": Task(
        with_cost("Reacher-v5", lambda _, obs: abs(obs[6:8]).max() > 3), 3, 150_000, 300, is_certified=True
    ),
}
