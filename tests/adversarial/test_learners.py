"""Every learner imitates, saves and resumes as part of the model."""

import io

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust import CPO, PCPO, TRPO, DiscreteSAC, PPOLagrangian, SoftQ, sac
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.demos import record_demonstrations
from sb3_trust.imitation import AIRL, GAIL, SQIL
from sb3_trust.imitation.adversarial.steps import Steps
from sb3_trust.ops.constrained_step import StepCase
from tests.adversarial.contract_cases import DISCRIMINATOR, REPLAY, TRUST_REGION
from tests.adversarial.toys import LEARNERS, Signal, answers, small
from tests.contract import test_episodes, test_guards, test_saving, test_spaces
from tests.contract.case import Case
from tests.contract.toys import EachStep, ToyEnv, differences, state_of, toy_demonstrations

SMALL_PPO = {"n_steps": 32, "batch_size": 16, "n_epochs": 2, "clip_range_vf": 0.1}
SMALL = {CPO: TRUST_REGION, PPO: SMALL_PPO, DiscreteSAC: REPLAY, SAC: REPLAY}
MORE = {PCPO: TRUST_REGION, PPOLagrangian: SMALL_PPO, SoftQ: REPLAY, sac.SAC: REPLAY}


def case_of(learner, algorithm=AIRL, **learner_kwargs):
    kwargs = {"learner": learner, "learner_kwargs": (SMALL | MORE)[learner] | learner_kwargs}
    kwargs |= {"disc_update_interval": 4, "policy_kwargs": {"net_arch": [8]}}
    return Case(algorithm, DISCRIMINATOR | kwargs, actions=("box",) if issubclass(learner, SAC) else ("discrete",))


def by_name(learner):
    return "our_SAC" if learner is sac.SAC else learner.__name__


@pytest.mark.parametrize("algorithm", [GAIL, AIRL], ids=by_name)
@pytest.mark.parametrize("learner", LEARNERS, ids=by_name)
def test_each_learner_learns_the_experts_answers(algorithm, learner):
    env = Signal(continuous=learner in (SAC, sac.SAC, PPO))
    settings = {"gamma": 0.1, "gradient_penalty_coef": 0.2, "disc_update_interval": 4, "disc_learning_rate": 0.01}
    if algorithm is AIRL:  # its discriminator has to follow log π as well
        settings |= {"disc_gradient_steps": 8, "gradient_penalty_coef": 0.03}
    model = small(algorithm, env, env.demonstrations(), learner, **settings)
    low, high = answers(model.learn({SAC: 512, sac.SAC: 512, DiscreteSAC: 256, PPO: 2560}.get(learner, 1024)))
    assert isinstance(model.learner, learner) and model.policy is model.learner.policy
    assert low < -0.3 and high > 1.2 if env.continuous else (low, high) == (0, 1)  # the expert's are -1 and 2


@pytest.mark.parametrize("learner", SMALL | MORE, ids=by_name)
def test_each_learner_trains_on_after_a_load_exactly_as_before(learner, tmp_path):
    test_saving.test_a_loaded_model_trains_on_exactly_as_the_original(case_of(learner), tmp_path)


@pytest.mark.parametrize("learner", SMALL, ids=by_name)
def test_each_learner_keeps_the_contract_on_rewards_and_episode_ends(learner, tmp_path):
    # GAIL's reward does not read the next observation, so only the bootstrap can.
    test_episodes.test_a_time_limit_bootstraps_from_the_true_final_observation(case_of(learner, GAIL))
    test_episodes.test_a_terminal_observation_has_no_value(case_of(learner))
    test_episodes.test_imitation_never_learns_from_the_reward(case_of(learner))
    test_guards.assert_poison_is_caught(case_of(learner), "observation", np.nan, 65)
    test_saving.test_a_model_loads_without_an_env_and_predicts_alike(case_of(learner), tmp_path)


@pytest.mark.parametrize("learner", [PPO, DiscreteSAC, SAC], ids=by_name)
def test_each_learner_takes_dict_observations_with_channel_last_images(learner):
    test_spaces.test_it_learns_from_each_observation_space(case_of(learner), "dict_with_image")


@pytest.mark.parametrize("learner", [PPO, SAC], ids=by_name)
def test_sb3s_learners_explore_with_gsde(learner):
    case = case_of(learner, use_sde=True)
    test_spaces.assert_updates(case.model(case.env(action="box"), like=case.env(action="box")))


def test_ppo_clips_its_value_function():
    def trained(clip_range_vf):
        return state_of(case_of(PPO, GAIL, clip_range_vf=clip_range_vf).model(device="cpu").learn(32))

    assert "/policy/value_net.weight" in differences(trained(1e-4), trained(None))


def test_a_users_subclass_keeps_its_own_methods_and_is_saved_by_name():
    class Counting(PPO):
        def train(self):
            self.n_calls = getattr(self, "n_calls", 0) + 1
            super().train()

    stream = io.BytesIO()
    case_of(PPO).model(learner=Counting).learn(64).save(stream)
    assert case_of(PPO).load(stream, ToyEnv()).learn(32).n_calls == 3


def test_an_off_policy_learner_gets_the_present_discriminators_rewards_and_the_buffer_keeps_the_envs():
    model = case_of(DiscreteSAC, GAIL).model(ToyEnv(tamper=lambda env, step: step.update(reward=7.0))).learn(48)
    assert model._n_batches % model.disc_update_interval  # no round is due
    with th.no_grad():
        model.discriminator.reward_net[-1].bias += 100
    model.replay_buffer.n_steps = 1  # by default a sample adds up two steps' rewards
    batch = next(model.replay_batches(model.replay_buffer, 1, 16))
    steps = Steps(batch.observations, batch.actions, None, batch.dones[:, 0] > 0)
    assert th.equal(batch.rewards[:, 0], model._step_rewards(steps)) and batch.rewards.min() > 90
    assert (model.replay_buffer.rewards[:48] == 7).all()


def test_a_checkpoint_holds_the_discriminator_and_the_logs_its_accuracy_and_reward(tmp_path):
    env, logged = Signal(), {}
    model = small(GAIL, env, env.demonstrations(), reward_type="positive")
    spy = EachStep(lambda callback: None)
    spy._on_rollout_end = lambda: logged.update(spy.logger.name_to_value)
    model.learn(512, callback=[CheckpointCallback(512, tmp_path), spy])
    assert logged["discriminator/accuracy"] > 0.5 and logged["rollout/learned_rew_mean"] > 0
    loaded = GAIL.load(tmp_path / "rl_model_512_steps", env, demonstrations=env.demonstrations())
    assert loaded.discriminator.scales[0].count == 3 and loaded.disc_optimizer.state
    assert loaded.learn(128, reset_num_timesteps=False).num_timesteps == 640


def test_under_cpo_the_limit_overrules_the_expert_and_can_change_in_training():
    def cost(model):
        return evaluate_constrained(model, make_vec_env(Signal, 20, seed=0), 100, False).costs["cost"].mean()

    env = Signal()
    model = small(GAIL, env, env.demonstrations(), CPO, {"n_steps": 256, "target_kl": 0.02}, gamma=0.5).learn(2048)
    assert cost(model) > 3  # the expert's is 4
    model.learn(4096, callback=EachStep(lambda callback: setattr(callback.model, "cost_limit", 2.0)))
    assert model.cost_limits == {"cost": 2.0} and 0.2 < cost(model) <= 2 and answers(model)[0] == 0


@pytest.mark.parametrize("algorithm", [GAIL, AIRL, SQIL], ids=by_name)
def test_demonstrations_are_normalised_as_the_envs_observations(algorithm):
    env = VecNormalize(make_vec_env(lambda: Signal(scale=1000.0), 1))
    model = small(algorithm, env, Signal(scale=1000.0).demonstrations(), gamma=0.5).learn(640)
    shown = model._expert_steps.observations(np.arange(100))
    assert np.abs(shown) == pytest.approx(1, abs=0.2) and answers(model, 1000).tolist() == [0, 1]


def test_load_takes_the_arguments_of_the_constructor_again_but_no_other_learner():
    stream = io.BytesIO()
    case_of(CPO).model().learner.save(stream)
    loaded = AIRL.load(stream, learner=CPO, learner_kwargs={"cost_limit": 9}, entropy_weight=0.5)
    assert (loaded.cost_limits, loaded.entropy_weight) == ({"cost": 9}, 0.5)
    with pytest.raises(ValueError, match=r"CPO.*cannot become.*TRPO"):
        AIRL.load(stream, learner=TRPO)


def test_only_a_learner_that_replays_has_a_buffer_to_save():
    assert hasattr(case_of(SAC).model(), "save_replay_buffer")
    assert not hasattr(case_of(PPO).model(), "save_replay_buffer")


def test_learner_kwargs_may_hold_the_policys_arguments_and_are_left_unchanged():
    kwargs = {"policy_kwargs": {"net_arch": [5]}, "gamma": 0.9, "seed": 3}
    model = GAIL("MlpPolicy", ToyEnv(), learner_kwargs=kwargs)
    assert (model.policy.net_arch, model.gamma, model.seed) == ([5], 0.9, 3) and len(kwargs) == 3


def test_learning_without_demonstrations_says_how_to_give_them():
    with pytest.raises(ValueError, match="GAIL has no demonstrations"):
        GAIL("MlpPolicy", ToyEnv()).learn()


def test_only_shaping_needs_the_next_observations_and_missing_ends_are_reported():
    episode = toy_demonstrations(ToyEnv())[0]
    steps = {"obs": episode["obs"][:-1], "acts": episode["acts"]}
    with pytest.warns(UserWarning, match="No episode ends"):
        small(AIRL, ToyEnv(), steps, shaping=False).learn(1)
    for algorithm in (AIRL, SQIL):
        with pytest.raises(ValueError, match="next observation"):
            small(algorithm, ToyEnv(), steps)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"learner": DQN}, "learner must be one of .*sb3_trust.TRPO.*DQN"),
        ({"learner": "cpo"}, "learner must be one of the classes"),
        ({"learner_kwargs": {"cost_limit": 5}}, "'cost_limit', which the learner TRPO cannot take"),
        ({"learner_kwargs": [("gamma", 0.9)]}, "learner_kwargs must be a dict"),
        ({"learner_kwargs": {"gamma": 0.9}, "gamma": 0.8}, "gamma is given twice"),
        ({"learner": DiscreteSAC, "learner_kwargs": {"demonstrations": []}}, "'demonstrations', which"),
        ({"learner": PPO, "learner_kwargs": {"n_epochs": 0}}, "n_epochs"),
    ],
)
def test_a_learner_that_cannot_work_is_refused(kwargs, message):
    with pytest.raises(ValueError, match=message):
        GAIL("MlpPolicy", ToyEnv(), **kwargs)


@pytest.mark.parametrize(
    ("chosen", "n_updates", "last_share"), [({}, 24, 0.1), ({}, 8, 1), ({"target_kl": 0.02}, 24, 1)]
)
def test_the_default_trust_region_shrinks_at_the_end_of_a_long_call(chosen, n_updates, last_share):
    bounds = []

    class Spy(TRPO):
        def train(self):
            self._reward_source._accuracy = 1.0
            bounds.append(self.target_kl * self._step_share() ** 2)  # the KL grows with the square of a step

    model = GAIL("MlpPolicy", ToyEnv(), toy_demonstrations(ToyEnv()), Spy, {"n_steps": 4} | chosen, **DISCRIMINATOR)
    assert model.learn(4 * n_updates).target_kl == 0.02
    assert bounds[:8] == [0.02] * 8 and bounds[-1] == pytest.approx(0.02 * last_share)


def test_the_default_trust_region_shrinks_as_the_discriminator_nears_chance():
    def share(demonstrations):
        return GAIL("MlpPolicy", Signal(), demonstrations, pretrain=False, seed=0).learn(2048).step_share()

    rng = np.random.default_rng(0)
    like_a_new_policy = record_demonstrations(lambda obs: rng.integers(2), Signal(), 200, seed=0)
    assert share(like_a_new_policy) < 0.45 < 0.75 < share(Signal().demonstrations())


@pytest.mark.parametrize(("case", "share"), [(StepCase.RECOVERY, 1), (StepCase.UNCONSTRAINED, 0.05**0.5)])
def test_cpos_recovery_step_keeps_its_full_length(case, share):
    model = case_of(CPO, GAIL).model().learn(32)
    model._accuracy, model.learner._last_case = 0.5, int(case)
    assert model.learner._step_share() == pytest.approx(share)
