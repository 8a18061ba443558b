"""A tiny env with any spaces, and tools to compare models."""

import copy

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.save_util import recursive_getattr

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
OBSERVATIONS = {
    "box": spaces.Box(-1, 1, (3,), np.float32),
    "box_2d_float64": spaces.Box(-1, 1, (2, 3), np.float64),
    "discrete": spaces.Discrete(5),
    "multi_discrete": spaces.MultiDiscrete([3, 2]),
    "multi_binary": spaces.MultiBinary(4),
    "image": IMAGE,
    "dict": spaces.Dict(position=spaces.Box(-1, 1, (2,), np.float32), room=spaces.Discrete(3)),
    "dict_with_image": spaces.Dict(camera=IMAGE, speed=spaces.Box(-1, 1, (2,), np.float32)),
}
ACTIONS = {
    "discrete": spaces.Discrete(3),
    "box": spaces.Box(np.float32([-2, 0]), np.float32([2, 0.5])),
    "box_2d": spaces.Box(-1, 1, (2, 2), np.float32),
    "multi_discrete": spaces.MultiDiscrete([2, 3]),
    "multi_binary": spaces.MultiBinary(3),
}


def policy_for(observation):
    return "MultiInputPolicy" if "dict" in observation else "CnnPolicy" if observation == "image" else "MlpPolicy"


class ToyEnv(gym.Env):
    """Random observations, with a reward and a cost that depend on the action. It fails on an action outside its space.

    :param tamper: `tamper(env, step)` may change the dict of what `step()` is about to return
    """

    metadata = {"render_modes": [], "cost_limit": 2.0}  # noqa: RUF012

    def __init__(self, observation="box", action="discrete", length=7, terminates=False, tamper=None):
        self.observation_space = copy.deepcopy(
            OBSERVATIONS.get(observation) if isinstance(observation, str) else observation
        )
        self.action_space = copy.deepcopy(ACTIONS.get(action) if isinstance(action, str) else action)
        self.length, self.terminates, self.tamper = length, terminates, tamper
        self.total_steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.age, self.obs = 0, self.observation_space.sample()
        return self.obs, {}

    def step(self, action):
        action = np.asarray(action)
        as_declared = action.astype(self.action_space.dtype)
        assert self.action_space.contains(as_declared) and np.abs(as_declared - 1.0 * action).max() < 1e-5, action
        self.age += 1
        self.total_steps += 1
        size, ends = float(action.mean()), self.age >= self.length
        step = {
            "obs": self.observation_space.sample(),
            "reward": size + self.np_random.random(),
            "terminated": ends and self.terminates,
            "truncated": ends and not self.terminates,
            "info": {"cost": abs(size) * self.np_random.random()},
        }
        if self.tamper is not None:
            self.tamper(self, step)
        self.obs = step["obs"]
        return tuple(step.values())


def toy_demonstrations(env, n_episodes=4):
    observations, actions = copy.deepcopy(env.observation_space), copy.deepcopy(env.action_space)
    observations.seed(1)
    actions.seed(1)

    def stack(rows):
        return (
            {key: np.array([row[key] for row in rows]) for key in rows[0]}
            if isinstance(rows[0], dict)
            else np.array(rows)
        )

    return [
        {"obs": stack([observations.sample() for _ in range(8)]), "acts": stack([actions.sample() for _ in range(7)])}
        for _ in range(n_episodes)
    ]


class EachStep(BaseCallback):
    """Calls `function(callback)` at every step, and stops training if that returns False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self) is not False


def stop_after(n_calls):
    return EachStep(lambda callback: callback.n_calls < n_calls)


def state_of(model):
    """A copy of every tensor that the model saves, optimizers' included, by name."""
    variables = {name: recursive_getattr(model, name) for name in model._get_torch_save_params()[1]}
    found = {}

    def visit(name, value):
        if isinstance(value, dict):
            for key, part in value.items():
                visit(f"{name}/{key}", part)
        elif isinstance(value, th.Tensor):
            found[name] = value.detach().cpu().clone()

    visit("", model.get_parameters() | variables)
    return found


def acting_network(model):
    """The module whose output chooses the actions in training."""
    policy = model.policy
    if hasattr(policy, "action_net"):
        return policy.action_net
    actor = getattr(policy, "actor", None)
    return policy.critic if actor is None else getattr(actor, "mu", getattr(actor, "action_net", actor))


def acting_heads(model):
    """The weight and bias of that module's last layer."""
    network = acting_network(model)
    return list(network.layers[-1] if hasattr(network, "layers") else network.parameters())


def differences(first, second):
    """The names of the tensors in which two states differ."""
    shared = first.keys() & second.keys()
    return sorted((first.keys() ^ second.keys()) | {name for name in shared if not th.equal(first[name], second[name])})


def is_finite(state):
    return all(th.isfinite(tensor).all() for tensor in state.values())
