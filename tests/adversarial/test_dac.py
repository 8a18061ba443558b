"""DAC's batches, and that it learns from them."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_trust import DiscreteSAC
from sb3_trust.core.replay import TrustReplayBuffer
from sb3_trust.imitation import DAC
from sb3_trust.imitation.adversarial.endings import Endings
from sb3_trust.imitation.adversarial.replay import judged_steps
from sb3_trust.imitation.adversarial.steps import Steps
from sb3_trust.sac import SAC
from tests.adversarial.toys import Corridor, Signal, answers, corridor_demonstrations, small


@pytest.mark.parametrize("continuous", [False, True])
def test_it_learns_the_experts_answers_from_the_discriminator_alone(continuous):
    env = Signal(continuous)
    model = small(DAC, env, env.demonstrations(), gamma=0.3, demonstration_share=0, disc_update_interval=4).learn(768)
    assert type(model.learner) is (SAC if continuous else DiscreteSAC)
    assert answers(model) == pytest.approx([-1, 2] if continuous else [0, 1], abs=0.6)


def test_a_quarter_of_a_batch_is_the_experts_and_each_step_of_a_return_has_the_present_reward():
    """The expert walks from cell 1 to the exit in three steps."""
    model = small(DAC, Corridor(), corridor_demonstrations(1.0), gamma=0.5, absorbing_states=False).learn(96)
    batch = next(model.replay_batches(model.replay_buffer, 1, 64))
    paid = model._step_rewards(Steps(th.arange(1, 4), th.ones(3, 1), None, th.zeros(3, dtype=th.bool))).numpy()
    returns = [paid[start:] @ 0.5 ** np.arange(3 - start) for start in range(3)]
    assert batch.n_demonstrated == 16 and batch.actions[-16:].all() and batch.dones[-16:].all()
    assert batch.rewards[-16:, 0].numpy() == pytest.approx(np.take(returns, batch.observations[-16:, 0] - 1), abs=1e-5)


@pytest.mark.parametrize(
    ("absorbing_states", "has_ended", "n_shown"), [(True, True, 8), (False, True, 0), (True, False, 0)]
)
def test_the_discriminator_sees_both_sides_rare_endings_equally_often(absorbing_states, has_ended, n_shown):
    model = small(DAC, Corridor(), corridor_demonstrations(1.0), absorbing_states=absorbing_states).learn(0)
    ends = (th.arange(64) == 7) & has_ended
    rows, own = model._round_samples(np.zeros(64, int), Steps(th.ones(64).long(), th.ones(64, 1), None, ends))
    assert model._expert_steps.terminated[rows].sum() == n_shown
    assert own.terminated.sum() == (n_shown or has_ended)


def fenced(*rounds):
    """Each round is a list of endings' scores. Steps that go on score far higher, and must not count."""
    endings = Endings()
    for scores in rounds:
        obs = th.tensor([*scores, *[9.0] * 100])[:, None]
        endings.update(Steps(obs, obs, None, th.arange(len(obs)) < len(scores)), lambda steps: steps.actions[:, 0])
    return endings


@pytest.mark.parametrize(("level", "scale"), [(0, 1), (-3, 0.01)])
def test_a_tail_of_crashes_counts_as_failed_but_evenly_spread_or_skewed_endings_do_not(level, scale):
    landings, crashes = (level + scale * th.linspace(*each) for each in [(-0.1, 0.1, 48), (-1.5, -0.5, 16)])
    endings = fenced(landings.tolist(), [], crashes.tolist())
    assert (endings.judged(landings) == landings).all() and (endings.judged(crashes) < crashes - 4).all()
    for varied in (level - scale * th.linspace(0, 1.5, 64) ** power for power in (1, 1.5)):
        assert (fenced(varied.tolist()).judged(varied) == varied).all()


def test_rewards_are_centred_on_the_learners_own_so_that_an_early_ending_gains_nothing():
    model = small(DAC, Corridor(), corridor_demonstrations(0.5), demonstration_share=0).learn(80)
    batch = next(model.replay_batches(model.replay_buffer, 1, 256))
    goes_on = batch.dones[:, 0] == 0
    assert abs(batch.rewards[goes_on].mean()) < 0.2  # three steps would otherwise earn about 1.5


def test_only_enough_and_recent_endings_set_the_fence():
    crash = th.tensor(-1.0)
    assert fenced([0.0] * 3).judged(crash) == crash == fenced([0.0] * 200, [-1.0] * 64).judged(crash)


def test_an_ending_under_the_learners_usual_ones_earns_almost_nothing_afterwards():
    model = small(DAC, Corridor(), corridor_demonstrations(1.0)).learn(192)
    scores = model._scores(model._endings._steps)
    usual, lower = model._absorbing_rewards_from(th.stack([scores.max(), 4 * scores.min() - 3 * scores.max() - 0.01]))
    assert lower < 0.05 * usual


def test_half_of_the_steps_that_the_discriminator_judges_are_the_latest_in_any_of_its_minibatches():
    buffer = TrustReplayBuffer(200, spaces.Discrete(100), spaces.Discrete(2), "cpu")
    for step in range(100):
        buffer.add(np.array([step]), np.array([0]), np.array([0]), np.zeros(1), np.zeros(1, bool), [{}])
    is_latest = judged_steps(buffer, 8000, None, False).observations.view(2, -1) >= 90
    assert is_latest.float().mean(1).tolist() == pytest.approx([0.5 + 0.5 * 0.1] * 2, abs=0.03)
    assert buffer.recent_share == 1


def test_another_kind_of_buffer_gives_single_steps_with_the_discriminators_rewards():
    class Users(ReplayBuffer):
        pass

    model = small(DAC, Signal(), Signal().demonstrations(), learner_kwargs={"replay_buffer_class": Users}).learn(96)
    batch = next(model.replay_batches(model.replay_buffer, 1, 16))
    steps = Steps(batch.observations, batch.actions, None, batch.dones[:, 0] > 0)
    assert th.allclose(batch.rewards[:, 0], model._step_rewards(steps) - model._replay_baseline, atol=1e-6)


def test_steps_without_next_observations_serve_only_the_discriminator():
    steps = {"obs": np.float32([[1], [-1]]), "acts": np.array([1, 0])}
    with pytest.raises(ValueError, match="next observation"):
        small(DAC, Signal(), steps)
    with pytest.warns(UserWarning, match="No episode ends"):
        assert answers(small(DAC, Signal(), steps, demonstration_share=0, gamma=0.3).learn(384)).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"learner": PPO}, "learner must be"),
        ({"demonstration_share": 1}, "demonstration_share"),
        ({"tau": 0.1, "learner_kwargs": {"tau": 0.2}}, "tau is given twice"),
    ],
)
def test_settings_that_cannot_work_are_refused(kwargs, message):
    with pytest.raises(ValueError, match=message):
        DAC("MlpPolicy", Signal(), **kwargs)


@pytest.mark.parametrize(
    ("policy_kwargs", "expected"), [(None, True), ({"net_arch": [8]}, True), ({"layer_norm": False}, False)]
)
def test_discrete_critics_have_layer_norm_unless_told_otherwise_and_keep_it_when_saved(
    policy_kwargs, expected, tmp_path
):
    DAC("MlpPolicy", Signal(), Signal().demonstrations(), policy_kwargs=policy_kwargs).save(tmp_path / "dac.zip")
    policy = DAC.load(tmp_path / "dac.zip").policy
    policy.save(tmp_path / "policy.pt")
    for each in (policy, type(policy).load(tmp_path / "policy.pt")):
        assert each.critic.layer_norm is each.critic_target.layer_norm is each.average.layer_norm is expected
