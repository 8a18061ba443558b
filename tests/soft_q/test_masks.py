import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from sb3_contrib.common.maskable.evaluation import evaluate_policy
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_trust.soft_q import DiscreteSAC, DistralSoftQ, SoftQ
from tests.exact.soft_runs import MaskedTabularEnv, allowed_actions, problem_for
from tests.exact.tabular import TabularEnv
from tests.soft_q.toys import Bandit

ALLOWED = allowed_actions(problem_for(0))
SMALL = {"use_masking": True, "learning_starts": 30, "batch_size": 16, "buffer_size": 400, "train_freq": 2, "seed": 0}
each_learner = pytest.mark.parametrize(
    "algorithm",
    [DiscreteSAC, partial(DiscreteSAC, use_actor=True), SoftQ, DistralSoftQ],
    ids=["actor-free", "actor", "SoftQ", "Distral"],
)


def masked_env(limit=3):
    return gym.wrappers.TimeLimit(MaskedTabularEnv(problem_for(0)), limit)


def forbid_always(env, mask):
    return ActionMasker(env, lambda _: mask)


@each_learner
@pytest.mark.parametrize("fast_path", [True, False])
def test_a_masked_action_is_never_taken(algorithm, fast_path):
    model = algorithm("MlpPolicy", DummyVecEnv([masked_env] * 2), fast_path=fast_path, **SMALL).learn(150)
    evaluate_policy(model, masked_env(), n_eval_episodes=3, deterministic=False, warn=False)
    states = np.tile(np.arange(5), 100)
    for deterministic in (False, True):
        actions, _ = model.predict(states, deterministic=deterministic, action_masks=ALLOWED[states])
        assert ALLOWED[states, actions].all()


@each_learner
def test_the_value_of_a_masked_action_enters_no_target(algorithm):
    def trained(masked_value):
        env = forbid_always(gym.wrappers.TimeLimit(TabularEnv(problem_for(0)), 3), [True, True, False])
        model = algorithm("MlpPolicy", env, policy_kwargs={"dueling": False}, **SMALL)
        with th.no_grad():
            for critic in (model.policy.critic, model.policy.critic_target):
                critic.biases[-1][..., 2] = masked_value
        return model.learn(100).policy.critic.weights[0]

    assert th.equal(trained(1e6), trained(-1e6))


@pytest.mark.parametrize("options", [{}, {"n_steps": 2}, {"optimize_memory_usage": True}], ids=str)
def test_the_next_mask_at_a_time_limit_is_that_of_the_final_observation(options):
    envs = [masked_env(), masked_env(limit=1)]
    venv = DummyVecEnv([lambda env=env: env for env in envs])
    model = SoftQ("MlpPolicy", VecNormalize(venv, norm_obs=False), device="cpu", **SMALL, **options).learn(100)
    batch = model.replay_buffer.sample(500)
    np.testing.assert_array_equal(batch.action_masks, ALLOWED[batch.observations[:, 0]])
    np.testing.assert_array_equal(batch.next_action_masks, ALLOWED[batch.next_observations[:, 0]])
    assert venv.envs == envs


class ReportsMask(gym.Wrapper):
    def step(self, action):
        *step, info = self.env.step(action)
        return *step, info | {"action_mask": self.unwrapped.action_masks()}


@pytest.mark.filterwarnings("ignore:.*to get variables from other wrappers")
def test_across_processes_a_final_mask_comes_from_info_or_its_step_is_left_out():
    env = SubprocVecEnv([masked_env, lambda: ReportsMask(masked_env())], start_method="fork")
    model = DiscreteSAC("MlpPolicy", env, use_actor=True, **SMALL)
    with pytest.warns(UserWarning, match="action_mask"):
        model.learn(24)
    buffer = model.replay_buffer
    np.testing.assert_array_equal(buffer.next_action_masks[:12, 1], ALLOWED[buffer.next_observations[:12, 1, 0]])
    assert buffer.next_action_masks[:12, 0].any(axis=1).tolist() == [True, True, False] * 4
    buffer.rewards[2:12:3, 0] = 1e9
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        model.learn(60, reset_num_timesteps=False, log_interval=None)
    env.close()
    assert model.logger.name_to_value["train/critic_loss"] < 100


def test_hindsight_samples_keep_the_masks_of_their_steps():
    env = ActionMasker(BitFlippingEnv(4, max_steps=3), lambda env: np.append(env.state[:3] == 0, True))
    model = DiscreteSAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, device="cpu", **SMALL).learn(60)
    batch = model.replay_buffer.sample(200)
    going_on = batch.dones[:, 0] == 0
    assert th.equal(batch.action_masks[:, :3], batch.observations["observation"][:, :3] == 0)
    assert th.equal(batch.next_action_masks[going_on, :3], batch.next_observations["observation"][going_on, :3] == 0)


def test_the_entropy_target_counts_only_valid_actions():
    env = forbid_always(Bandit([0, 1, 0, 0, 0, 0]), [1, 1, 0, 0, 0, 0])
    masked, plain = (
        DiscreteSAC("MlpPolicy", each, **SMALL).learn(40, log_interval=None)
        for each in (env, forbid_always(Bandit([0, 1]), [1, 1]))
    )
    assert masked.logger.name_to_value["train/target_entropy"] == pytest.approx(
        plain.logger.name_to_value["train/target_entropy"]
    )


@pytest.mark.parametrize(("mask", "cause"), [([False, False], "no action"), ([True] * 3, "shape")])
def test_an_impossible_mask_is_refused(mask, cause):
    model = SoftQ("MlpPolicy", forbid_always(Bandit([0, 1]), mask), **SMALL)
    with pytest.raises(ValueError, match=cause):
        model.learn(5)
    with pytest.raises(ValueError, match=cause):
        model.predict(0, action_masks=mask)


class MaskInInfo(gym.Wrapper):
    """Offers its masks only as Gymnasium's Taxi does."""

    def reset(self, **kwargs):
        obs, info = self.env.reset(**kwargs)
        return obs, info | {"action_mask": np.int8(ALLOWED[obs])}

    def step(self, action):
        obs, *step, info = self.env.step(action)
        return obs, *step, info | {"action_mask": np.int8(ALLOWED[obs])}


@pytest.mark.parametrize("algorithm", [DiscreteSAC, SoftQ, DistralSoftQ])
def test_a_mask_in_the_info_is_followed_on_request_and_otherwise_warned_of(algorithm):
    def allowed_share(**kwargs):
        env = MaskInInfo(gym.wrappers.TimeLimit(TabularEnv(problem_for(0)), 3))
        buffer = algorithm("MlpPolicy", env, **SMALL | kwargs).learn(50).replay_buffer
        return ALLOWED[buffer.observations[:50], buffer.actions[:50]].mean()

    assert allowed_share(use_masking=True) == 1
    with pytest.warns(UserWarning, match="use_masking=True"):
        assert allowed_share(use_masking=False) < 1


def test_masks_are_never_ignored_in_silence():
    class OwnBuffer(ReplayBuffer):
        pass

    with pytest.raises(ValueError, match="OwnBuffer"):
        SoftQ("MlpPolicy", masked_env(), replay_buffer_class=OwnBuffer, **SMALL).learn(5)
    with pytest.raises(ValueError, match="Env 1 has action_masks"):
        DistralSoftQ("MlpPolicy", [TabularEnv(problem_for(0)), masked_env()], **SMALL).learn(5)
