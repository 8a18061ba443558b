from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from scipy.special import rel_entr, softmax
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_trust.soft_q import DistralSoftQ
from tests.contract.toys import ToyEnv
from tests.soft_q.toys import Bandit

SMALL = {"learning_starts": 20, "buffer_size": 5000, "seed": 0, "policy_kwargs": {"net_arch": [16]}}
QUICK = SMALL | {"learning_rate": lambda remaining: 0.02 * remaining}


class Dumps(KVWriter):
    def write(self, key_values, key_excluded, step=0):
        self.last = dict(key_values)


@pytest.fixture(scope="module")
def model():
    """Task 0 pays for action 0, and tasks 1 and 2 for action 1."""
    tasks = [Bandit([1, 0, 0]), Bandit([0, 2, 0]), Bandit([0, 3, 0])]
    model = DistralSoftQ("MlpPolicy", tasks, alpha=0.5, beta=5, stats_window_size=20, **QUICK)
    model.set_logger(Logger(None, [Dumps()]))
    return model.learn(900)


def test_each_task_has_its_policy_and_without_a_task_the_distilled_one_acts(model):
    assert [model.predict(0, deterministic=True, task=task)[0] for task in range(3)] == [0, 1, 1]
    np.testing.assert_allclose(model.distilled_policy.action_probabilities(0), [1 / 3, 2 / 3, 0], atol=0.03)
    assert np.mean(model.predict(np.zeros(2000, int))[0]) == pytest.approx(2 / 3, abs=0.05)
    assert evaluate_policy(model.task_policy(0), Monitor(Bandit([1, 0, 0])), 3)[0] == 1
    assert evaluate_policy(model.distilled_policy, Monitor(Bandit([1, 0, 0])), 3)[0] == 0


def test_with_one_task_the_model_acts_as_that_task():
    model = DistralSoftQ("MlpPolicy", Bandit([0, 1]), freeze_prior=True, **QUICK).learn(100)
    assert model.predict(np.zeros(100, int))[0].mean() > 0.95
    np.testing.assert_array_equal(model.distilled_policy.action_probabilities(0), [0.5, 0.5])


def test_each_tasks_return_and_kl_are_logged(model):
    logs, distilled = model.logger.output_formats[0].last, model.distilled_policy.action_probabilities(0)
    for task, best in enumerate([1, 2, 3]):
        assert logs[f"task_{task}/ep_rew_mean"] == pytest.approx(best, rel=0.11)
        kl = rel_entr(model.task_policy(task).action_probabilities(0), distilled).sum()
        assert logs[f"task_{task}/kl_to_distilled"] == pytest.approx(kl, abs=0.01)


@pytest.mark.parametrize(("discounted", "visits"), [(True, (1 - 0.5**5) / 0.5), (False, 5)])
def test_the_distilled_policy_weighs_tasks_by_an_episodes_discounted_visits(discounted, visits):
    tasks = [Bandit([5, 0]), Bandit([0, 5], length=5)]
    model = DistralSoftQ(
        "MlpPolicy",
        tasks,
        alpha=0,
        beta=12,
        gamma=0.5,
        optimism=0,
        distillation_smoothing=0,
        discount_distillation=discounted,
        **QUICK,
    ).learn(800)
    assert model.distilled_policy.action_probabilities(0)[1] == pytest.approx(visits / (1 + visits), abs=0.025)


def test_the_target_holds_the_plain_reward():
    """Adding the KL and entropy terms to the reward as well would halve beta."""
    model = DistralSoftQ("MlpPolicy", Bandit([0, 1]), beta=1, freeze_prior=True, **QUICK).learn(300)
    np.testing.assert_allclose(model.policy.action_probabilities(0), softmax([0, 1]), atol=0.01)


@pytest.mark.parametrize("observation", ["box", "image"])
def test_with_alpha_0_no_task_affects_another(observation):
    def critics(scale):
        other = ToyEnv(observation, tamper=lambda env, step: step.update(reward=scale * step["reward"]))
        policy = "CnnPolicy" if observation == "image" else "MlpPolicy"
        tasks = [ToyEnv(observation), other]
        model = DistralSoftQ(policy, tasks, alpha=0, max_grad_norm=0.5, batch_size=4, device="cpu", **SMALL).learn(30)
        return th.cat([weight.detach().flatten(1) for weight in model.policy.critic.weights], dim=1)

    plain, scaled = critics(1), critics(-1000)
    th.testing.assert_close(plain[0], scaled[0])
    assert not th.allclose(plain[1], scaled[1])


def test_by_default_each_task_may_have_its_own_reward_unit(tmp_path):
    def policies(unit):
        DistralSoftQ("MlpPolicy", [Bandit([1, 0]), Bandit([0, unit])], **QUICK).learn(100).save(tmp_path / "model")
        model = DistralSoftQ.load(tmp_path / "model")
        return np.array([model.task_policy(task).action_probabilities(0) for task in range(2)])

    plain = policies(1)
    assert plain.diagonal().min() > 0.8
    np.testing.assert_allclose(policies(1000), plain, atol=1e-3)


@pytest.mark.parametrize("form", ["model", "view", "file"])
def test_a_prior_is_the_distilled_policys_start_and_can_be_frozen(model, form, tmp_path):
    model.save(tmp_path / "prior")
    prior = {"model": model, "view": model.distilled_policy, "file": tmp_path / "prior"}[form]
    start = model.distilled_policy.action_probabilities(0)
    for frozen in (True, False):
        new = DistralSoftQ("MlpPolicy", Bandit([1, 0, 0]), prior=prior, freeze_prior=frozen, **SMALL)
        np.testing.assert_array_equal(new.distilled_policy.action_probabilities(0), start)
        new.learn(30).save(tmp_path / "new")
        ended = DistralSoftQ.load(tmp_path / "new").distilled_policy.action_probabilities(0)
        assert np.array_equal(ended, start) == frozen
    np.testing.assert_array_equal(model.distilled_policy.action_probabilities(0), start)


def test_a_prior_that_does_not_fit_is_refused(model):
    for env, kwargs, cause in [
        (Bandit([0, 1]), SMALL | {"prior": model}, "action_space"),
        (Bandit([0, 1, 2]), {"prior": model}, "net_arch"),
        (Bandit([0, 1, 2]), {"prior": model.task_policy(0)}, "prior must be"),
    ]:
        with pytest.raises(ValueError, match=cause):
            DistralSoftQ("MlpPolicy", env, **kwargs)


def test_tasks_come_as_envs_ids_factories_or_a_vec_env():
    make = partial(gym.make, "CartPole-v1")
    for tasks, count in [([make(), "CartPole-v1", make], 3), (DummyVecEnv([make] * 2), 2), ("CartPole-v1", 1)]:
        assert DistralSoftQ("MlpPolicy", tasks, **SMALL).learn(30).n_tasks == count


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [
        ([ToyEnv, ToyEnv, partial(ToyEnv, "discrete")], "Task 2 has the observation space"),
        (DummyVecEnv([partial(Bandit, [0, 1]), partial(Bandit, [0, 1, 2])]), "Task 1 has the action space"),
        ([ToyEnv, 7], "Task 1 must be"),
        ([], "empty"),
    ],
)
def test_a_task_that_does_not_fit_is_refused_by_number(tasks, cause):
    with pytest.raises(ValueError, match=cause):
        DistralSoftQ("MlpPolicy", tasks)


def test_load_and_set_env_take_task_lists_of_the_same_length_only(model, tmp_path):
    model.save(tmp_path / "model")
    task = partial(Bandit, [0, 0, 1])
    DistralSoftQ.load(tmp_path / "model", [task] * 3).learn(30, reset_num_timesteps=False)
    loaded = DistralSoftQ.load(tmp_path / "model")
    assert loaded.predict(0, deterministic=True, task=0)[0] == 0
    for wrong in ([task] * 2, task()):
        with pytest.raises(ValueError, match="3 tasks"):
            DistralSoftQ.load(tmp_path / "model", wrong)
        with pytest.raises(ValueError, match="3 tasks"):
            loaded.set_env(wrong)
    loaded.set_env([task] * 3)
    loaded.learn(30, reset_num_timesteps=False)


@pytest.mark.parametrize("task", [3, -1, 0.5, "0"])
def test_an_unknown_task_is_refused(model, task):
    with pytest.raises(ValueError, match="from 0 to 2"):
        model.predict(0, task=task)


@pytest.mark.parametrize(("name", "value"), [("alpha", 1.1), ("alpha", -0.1), ("beta", 0), ("distillation_window", 0)])
def test_an_impossible_setting_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        DistralSoftQ("MlpPolicy", Bandit([0, 1]), **{name: value})


def test_the_first_goals_that_are_found_do_not_keep_the_other_tasks_from_theirs():
    tasks = [Monitor(gym.make("sb3_trust/TwoRooms-v0", goal=goal)) for goal in [(0, 0), (6, 1), (0, 6), (6, 7)]]
    model = DistralSoftQ("MlpPolicy", tasks, gamma=0.95, seed=0).learn(20_000)
    # A task that never crosses the corridor earns about -5.
    assert min(evaluate_policy(model.task_policy(task), env, 20)[0] for task, env in enumerate(tasks)) > -1
