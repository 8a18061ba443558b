import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO, SAC

from sb3_trust import DiscreteSAC, SoftQ, sac
from sb3_trust.imitation import AIRL, GAIL, SQIL
from tests.adversarial.toys import Corridor, Signal, answers, corridor_demonstrations, small


@pytest.mark.parametrize("continuous", [False, True])
def test_it_learns_the_experts_answers_with_the_learner_that_suits_the_actions(continuous):
    env = Signal(continuous)
    model = small(SQIL, env, env.demonstrations(), gamma=0.5).learn(768 if continuous else 256)
    assert isinstance(model.learner, sac.SAC if continuous else SoftQ)
    assert answers(model) == pytest.approx([-1, 2] if continuous else [0, 1], abs=0.6)


@pytest.mark.parametrize("continuous", [False, True])
def test_the_policy_is_drawn_to_the_experts_actions_even_where_the_rewards_say_nothing(continuous, monkeypatch):
    monkeypatch.setattr(SQIL, "_rewards", lambda self, reward, obs, actions, next_obs, terminated: 0.0 * terminated)
    env = Signal(continuous)
    model = small(SQIL, env, env.demonstrations(), gamma=0.5).learn(512)
    if continuous:
        assert answers(model) == pytest.approx([-1, 2], abs=0.1)
    else:
        assert (model.policy.logits(th.tensor([[-1.0], [1.0]])).softmax(1).diagonal() > 0.9).all()


def test_half_a_batch_is_the_experts_with_reward_one_and_actions_scaled_as_the_buffers():
    env = Signal(continuous=True)
    model = small(SQIL, env, env.demonstrations()).learn(40)
    batch = next(model.replay_batches(model.replay_buffer, 1, 10))
    assert batch.rewards[:, 0].tolist() == [0] * 5 + [1] * 5 and not batch.dones.any()
    # Within the bounds -2 and 4, the expert's 2 and -1 are 1/3 and -2/3.
    assert th.allclose(batch.actions[5:], th.where(batch.observations[5:] > 0, 1 / 3, -2 / 3))
    assert np.isin(batch.actions[:5], model.replay_buffer.actions).all()


def test_the_values_are_those_of_soft_value_iteration_on_the_experts_share_of_each_step():
    """With the buffer fixed, regression makes a step's reward its share of expert samples, the absorbing step's too."""
    gamma, temperature, demonstrations = 0.6, 0.1, corridor_demonstrations(0.8)
    settings = {"learning_starts": 1000, "batch_size": 512, "tau": 0.1, "policy_kwargs": {"net_arch": []}}
    model = small(SQIL, Corridor(), demonstrations, gamma=gamma, ent_coef=temperature, **settings).learn(1000)
    model.learner.train(gradient_steps=400, batch_size=512)
    model.lr_schedule = lambda progress: 0.002  # to average out the batches' noise
    model.learner.train(gradient_steps=200, batch_size=512)

    def shares(cells, actions):
        return np.bincount(2 * cells.ravel() + actions.ravel(), minlength=8).reshape(4, 2) / cells.size

    buffer = model.replay_buffer
    own = shares(buffer.observations[:1000], buffer.actions[:1000])
    shown = shares(
        *(np.concatenate(parts) for parts in zip(*((e.obs[:-1], e.acts) for e in demonstrations), strict=True))
    )
    rewards, following = shown / (shown + own), np.array([[0, 1], [0, 2], [1, 3], [2, 4]])
    q = np.zeros((4, 2))
    for _ in range(100):
        values = temperature * np.logaddexp.reduce(q / temperature, axis=1)
        log_pi = (q - values[:, None]) / temperature
        entropy = own.sum(axis=1) @ -(np.exp(log_pi) * log_pi).sum(axis=1)
        q = rewards + gamma * np.append(values, (rewards[3, 1] + temperature * entropy) / (1 - gamma))[following]
    assert model.policy.q_values(th.arange(4)).detach().numpy() == pytest.approx(q, abs=0.08)


class Masked(gym.Wrapper):
    """The corridor with a third action, which is never valid."""

    def __init__(self):
        super().__init__(Corridor())
        self.action_space = gym.spaces.Discrete(3)

    def action_masks(self):
        return np.array([True, True, False])

    def step(self, action):
        assert action != 2
        return super().step(action)


def test_an_invalid_action_is_never_taken_nor_valued():
    model = small(SQIL, Masked(), corridor_demonstrations(1.0), use_masking=True).learn(512)
    batch = next(model.replay_batches(model.replay_buffer, 1, 200))
    assert not batch.next_action_masks[batch.dones[:, 0] == 0, 2].any() and batch.next_action_masks.any(dim=1).all()
    assert model.predict(np.arange(1, 4), deterministic=True, action_masks=Masked().action_masks())[0].all()


def test_gail_follows_masks_and_airl_refuses_them():
    small(GAIL, Masked(), corridor_demonstrations(1.0), DiscreteSAC, {"use_masking": True}).learn(128)
    with pytest.raises(ValueError, match="action_masks"):
        small(AIRL, Masked(), corridor_demonstrations(1.0), DiscreteSAC, {"use_masking": True})


def test_an_on_policy_learner_is_refused():
    with pytest.raises(ValueError, match="learner must be"):
        SQIL("MlpPolicy", Corridor(), learner=PPO)


def test_a_policy_class_for_sb3s_sac_gets_that_learner():
    assert SQIL(SAC.policy_aliases["MlpPolicy"], Signal(continuous=True)).learner_class is SAC
