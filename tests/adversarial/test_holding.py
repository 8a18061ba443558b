"""The model and the learner that it holds are two objects, which act as one."""

import copy
import io
import pickle

import numpy as np
import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust import CPO, GAIL, TRPO
from sb3_trust.imitation.adversarial.steps import expert_steps
from tests.adversarial.test_learners import by_name, case_of
from tests.contract import test_episodes
from tests.contract.case import Case
from tests.contract.toys import EachStep, ToyEnv, differences, state_of


class UsersPPO(PPO):
    pass


class UsersSAC(SAC):
    pass


def case_of_subclass(learner, algorithm=GAIL):
    case = case_of(learner.__base__, algorithm)
    return Case(algorithm, case.small | {"learner": learner}, case.actions)


def test_attributes_exist_once_and_callbacks_see_the_model():
    model, seen = case_of(CPO, GAIL).model(), []
    assert type(model.learner) is CPO and vars(model).keys().isdisjoint(vars(model.learner))
    model.cost_limit, model.gradient_penalty_coef = 7, 0.5
    assert model.learner.cost_limits == {"cost": 7} and not hasattr(model.learner, "gradient_penalty_coef")
    model.learn(32, EachStep(lambda callback: seen.append((callback.model, callback.model.num_timesteps))))
    assert seen == [(model, step) for step in range(1, 33)]


def test_a_copy_trains_on_its_own_discriminator():
    model = case_of(CPO, GAIL).model().learn(32)
    before, twin = state_of(model), copy.deepcopy(model)
    assert "/discriminator/reward_net.0.weight" in differences(before, state_of(twin.learn(32)))
    assert not differences(before, state_of(model))


def test_load_refuses_a_misspelt_argument_of_the_learner():
    case_of(CPO, GAIL).model().save(stream := io.BytesIO())
    with pytest.raises(ValueError, match="'cost_limt', which the learner CPO cannot take"):
        GAIL.load(stream, learner_kwargs={"cost_limt": 9})


@pytest.mark.parametrize("learner", [UsersPPO, UsersSAC], ids=by_name)
def test_a_subclass_of_sb3s_learners_is_held_as_it_is_and_learns_from_the_discriminator_alone(learner):
    case = case_of_subclass(learner)
    assert type(case.model().learner) is learner
    test_episodes.test_imitation_never_learns_from_the_reward(case)
    test_episodes.test_a_time_limit_bootstraps_from_the_true_final_observation(case)
    test_episodes.test_a_terminal_observation_has_no_value(case)


def test_the_saved_buffer_of_a_subclass_of_sb3s_sac_is_a_plain_one(tmp_path):
    case_of_subclass(UsersSAC).model().learn(32).save_replay_buffer(tmp_path / "buffer.pkl")
    saved = pickle.loads((tmp_path / "buffer.pkl").read_bytes())
    assert type(saved) is ReplayBuffer and saved.size() == 32


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_weights_follow_a_subclasses_loss(fast_path):
    class Raising(GAIL):
        def _discriminator_loss(self, logits, is_expert):
            return (logits - 5).square().mean()

    small = case_of(CPO, GAIL).small | {"disc_gradient_steps": 40, "disc_learning_rate": 0.1}
    model = Case(Raising, small, ("discrete",)).model(fast_path=fast_path).learn(32)
    steps = expert_steps(model._expert_steps, np.arange(28), False, model.device)
    assert float(model._step_rewards(steps).mean()) == pytest.approx(5, abs=0.7)


def test_the_memory_keeps_raw_observations_and_shows_them_under_the_present_statistics():
    def drift(env, step):
        step["obs"] = np.full(3, env.total_steps, np.float32)

    shown = []

    class Spy(GAIL):
        def _train_discriminator(self, own, own_terminal_rate):
            shown.append(self.get_vec_normalize_env().unnormalize_obs(own.observations.numpy())[:, 0])

    env = VecNormalize(make_vec_env(lambda: ToyEnv(length=1000, tamper=drift)))
    Case(Spy, {"learner": TRPO, "learner_kwargs": {"n_steps": 16}}, ("discrete",)).model(env).learn(48)
    steps = shown[-1][shown[-1] > 1]
    assert steps == pytest.approx(steps.round(), abs=1e-3) and set(steps.round()) >= set(range(2, 48))


def test_a_users_own_attribute_stays_on_the_model_and_is_saved_with_it():
    model = case_of(CPO, GAIL).model()
    model.my_counter, model.learner.its_counter = 1, 2
    model.save(stream := io.BytesIO())
    for each in (model, GAIL.load(stream)):
        assert vars(each)["my_counter"] == 1 and not hasattr(each.learner, "my_counter")
        assert vars(each.learner)["its_counter"] == 2 and not hasattr(each, "_scaling")
