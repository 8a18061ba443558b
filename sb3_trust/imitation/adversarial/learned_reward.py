"""A VecEnv whose reward comes from a discriminator."""

from copy import deepcopy

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_trust.imitation.adversarial.discriminator import Discriminator
from sb3_trust.imitation.adversarial.steps import env_steps
from sb3_trust.ops.observations import map_obs


class LearnedReward(VecEnvWrapper):
    """Pays g of each observation and the action taken there, from a copy of the discriminator.

    :param terminal_reward: added at a terminal state, and not at a time limit
    """

    def __init__(self, venv: VecEnv, discriminator: Discriminator, terminal_reward: float) -> None:
        super().__init__(venv)
        self._discriminator = deepcopy(discriminator).requires_grad_(False).train(False)
        self._device = next(discriminator.parameters()).device
        self._terminal_reward = terminal_reward

    def reset(self) -> VecEnvObs:
        obs = self.venv.reset()
        self._obs = map_obs(np.copy, obs)  # VecFrameStack reuses its array
        return obs

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.array(actions)
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        obs, env_rewards, dones, infos = self.venv.step_wait()
        terminated = dones & ~np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        steps = env_steps(self._obs, self._actions, None, terminated, self.action_space, self._device)
        with th.no_grad():
            rewards = self._discriminator(self._discriminator.inputs(steps), gamma=0.0).cpu().numpy()
        rewards[terminated] += self._terminal_reward
        for info, reward in zip(infos, env_rewards.tolist(), strict=True):
            info["env_reward"] = reward
        self._obs = map_obs(np.copy, obs)
        return obs, rewards, dones, infos
