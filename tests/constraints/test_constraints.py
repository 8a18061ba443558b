"""The collaborator, as a learner and its user see it."""

import json
import zipfile

import numpy as np
import pytest
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_trust import CPO, PCPO, PPOLagrangian, SACLagrangian
from sb3_trust.constraints import CostLimitWarning
from tests.contract.toys import EachStep, stop_after
from tests.core.test_last_step import Reuses
from tests.release.test_saved_models import SAVED
from tests.trust_region.test_costs import reporting, small
from tests.trust_region.tools import History, collect

no_cost_warning = pytest.mark.filterwarnings("error::sb3_trust.constraints.CostLimitWarning")


def paying(cost, **kwargs):
    return reporting(lambda env, step: {"cost": cost(env)}, **kwargs)


def verdict_after(costs, noise=0.0, limit=10):
    """Judge rollouts of 16 one-step episodes with these mean costs."""
    rng = np.random.default_rng(0)
    env = paying(lambda env: costs[(env.total_steps - 1) // 16] + noise * rng.normal(), length=1)
    model = small(CPO, env, 16, cost_limit=limit)
    for _ in costs:
        collect(model)
    return model.constraints


@pytest.mark.parametrize("algorithm", [CPO, PCPO, PPOLagrangian])
def test_ending_over_a_limit_warns_with_the_cost_the_limit_and_a_remedy(algorithm):
    env = reporting(lambda env, step: {"heat": 1.0, "wear": 1.0})
    model = small(algorithm, env, cost_limit={"heat": 2.5, "wear": 7})
    with pytest.warns(CostLimitWarning, match=r"'heat' at 7 per episode, over its limit of 2\.5.*longer") as caught:
        model.learn(64)
    assert len(caught) == 1 and caught[0].filename == __file__
    assert [verdict.within for verdict in model.constraints.verdict().values()] == [False, True]


@pytest.mark.parametrize(
    ("costs", "remedy"),
    [
        (np.linspace(60, 20, 25), "still falling"),
        ([20] * 25, "stopped falling"),
        ([8, 12] * 12 + [20], "swings"),
    ],
)
def test_the_remedy_follows_the_course_of_the_cost(costs, remedy):
    with pytest.warns(CostLimitWarning, match=remedy):
        verdict_after(costs, noise=1.0).finish()


@no_cost_warning
@pytest.mark.parametrize("costs", [[90] * 18 + [50, 9], np.geomspace(80, 9, 20), [9.5] * 19 + [11.5]])
def test_a_cost_that_has_just_come_down_or_is_over_by_chance_does_not_warn(costs):
    verdict_after(costs, noise=4.0).finish()


def test_an_excess_too_small_for_one_rollout_to_show_is_clear_over_twenty():
    assert not verdict_after([13], noise=8.0).verdict()["cost"].clearly_over
    assert verdict_after([13] * 20, noise=8.0).verdict()["cost"].clearly_over


@no_cost_warning
def test_before_an_episode_has_ended_only_what_was_paid_counts():
    model = small(CPO, paying(lambda env: 1.0, length=1000), cost_limit=50)
    model.learn(32, callback=stop_after(3)).learn(32)
    with pytest.warns(CostLimitWarning):
        model.learn(32, reset_num_timesteps=False)


def test_a_learners_own_measurement_replaces_the_estimate():
    constraints = verdict_after([5])
    with pytest.warns(CostLimitWarning, match="at 12 per episode.*Try this"):
        constraints.finish("Try this.", measured=(np.array([12.0]), np.array([0.5])))


def test_a_policy_that_did_not_pass_its_trial_is_reported_even_if_its_mean_was_within():
    measured = np.array([9.5]), np.array([0.5])
    assert not verdict_after([5]).finish(measured=measured, bounds=np.array([9.9]))
    with pytest.warns(CostLimitWarning, match=r"9\.5 ± 0\.5 per episode, which may be over"):
        verdict_after([5]).finish(measured=measured, bounds=np.array([10.2]))


@pytest.mark.parametrize("n_envs", [1, 3])
def test_an_evaluation_on_the_training_env_warns_and_leaves_the_estimate_right(n_envs):
    model = small(CPO, make_vec_env(lambda: paying(lambda env: 1.0, length=15), n_envs), 64, cost_limit=20)
    history, callback = History(model), EvalCallback(model.get_env(), eval_freq=25, n_eval_episodes=1, verbose=0)
    with pytest.warns(UserWarning, match="reset from outside"):
        model.learn(256 * n_envs, callback=callback)
    assert history["constraint/cost_estimate"] == pytest.approx(15) == history["rollout/ep_cost_mean"]


def test_a_reset_of_one_env_beneath_the_vec_env_is_noticed_when_its_episode_ends():
    model = small(CPO, make_vec_env(lambda: paying(lambda env: 1.0, length=15), 2), 64, cost_limit=20)
    resets = EachStep(lambda step: model.env.env_method("reset", indices=0) if step.n_calls == 25 else None)
    with pytest.warns(UserWarning, match="reset from outside"):
        assert collect(model, resets).constraints.estimate.per_episode == pytest.approx(15)


def test_the_last_cost_counts_when_the_env_reuses_its_info():
    model = small(CPO, Reuses(), cost_limit=2)
    history = History(model)
    model.learn(64)
    assert history["constraint/cost_total"].tolist() == [6, 12]


def test_a_zip_holds_the_state_as_plain_data_and_names_none_of_our_classes(tmp_path):
    model = small(CPO, paying(lambda env: 1.0), cost_limit=9).learn(96)
    model.save(tmp_path / "model")
    assert "sb3_trust." not in zipfile.ZipFile(tmp_path / "model.zip").read("data").decode()
    loaded = CPO.load(tmp_path / "model")
    assert loaded.constraints.get_state() == model.constraints.get_state()
    assert loaded.constraints.verdict()["cost"].cost == pytest.approx(7)
    with pytest.raises(ValueError, match=r"critics for \['cost'\]"):
        CPO.load(tmp_path / "model", cost_limit={"other": 1})


def test_a_released_model_keeps_its_totals_its_feedback_and_its_gains():
    def released(name):
        return json.loads(zipfile.ZipFile(SAVED / "format_1" / name).read("data"))

    cpo = CPO.load(SAVED / "format_1/CPO.zip")
    assert cpo.constraints.ledger.totals == pytest.approx([45.710615])
    assert cpo.cost_limit * np.expm1(cpo._integrals) == pytest.approx(released("CPO.zip")["_feedback"])
    ppo = PPOLagrangian.load(SAVED / "format_1/PPOLagrangian.zip")
    assert (ppo.pid_kp, ppo.pid_ki, ppo.pid_kd) == (0.5, 0.05, 0.1)
    assert np.expm1(ppo._integrals) == pytest.approx(released("PPOLagrangian.zip")["_integrals"])


def aim_after(total_timesteps, limit=10, noise=1.0, action="discrete"):
    """Each episode is one step that costs 5 less than the limit, give or take the noise."""
    rng = np.random.default_rng(0)
    env = paying(lambda env: rng.normal(limit - 5, noise), length=1, action=action)
    model = small(CPO, env, 500, cost_limit=limit)
    model.constraints.n_updates = 1000
    _, callback = model._setup_learn(total_timesteps)
    model.collect_rollouts(model.env, callback, model.rollout_buffer, 500)
    return model.constraints.aims[0]


@pytest.mark.parametrize("limit", [10, 0, -10])
@pytest.mark.parametrize(("total_timesteps", "n_episodes"), [(500, 500), (100_000, 30_000)])
def test_the_aim_lies_under_the_limit_by_the_error_of_the_last_episodes_mean(limit, total_timesteps, n_episodes):
    assert limit - aim_after(total_timesteps, limit) == pytest.approx(2.5 / np.sqrt(n_episodes), rel=0.15)


@pytest.mark.filterwarnings("ignore::sb3_trust.CostLimitWarning")
def test_the_margin_leaves_room_to_certify_box_actions_and_never_takes_the_whole_limit():
    assert 8.8 < aim_after(100_000, action="box") < 9.4
    rng = np.random.default_rng(0)
    model = small(CPO, paying(lambda env: 1000.0 * (rng.random() < 0.1), length=1), 100, cost_limit=1)
    model.constraints.n_updates = 1000
    assert model.learn(100).constraints.aims == 0.5


@pytest.mark.parametrize(("algorithm", "n_updates"), [(CPO, 25), (SACLagrangian, 200)])
def test_a_quarter_of_the_margin_is_open_after_50_000_steps_of_an_endless_run(algorithm, n_updates):
    """The two estimate their costs every 2,048 and every 250 steps."""
    model = algorithm("MlpPolicy", paying(lambda env: 5.0, length=1, action="box"), cost_limit=10)
    model.learn(10**9, stop_after(50))
    model.constraints.n_updates = n_updates - 1
    model._count_step([{"cost": 5.0}], np.array([True]), np.zeros(1))
    model.constraints.update()
    assert model.constraints.aims[0] == pytest.approx(10 - 0.8 / 4)


LEARNERS = [(CPO, {"n_steps": 1000}), (PPOLagrangian, {"n_steps": 1024, "n_epochs": 1})]
LEARNERS += [(SACLagrangian, {"learning_starts": 10**6, "buffer_size": 10})]


@pytest.mark.filterwarnings("ignore::sb3_trust.CostLimitWarning")
@pytest.mark.parametrize(("algorithm", "settings"), LEARNERS)
def test_an_env_whose_episodes_never_end_is_told_of_time_limits_early(algorithm, settings):
    model = algorithm("MlpPolicy", paying(lambda env: 0.0, length=10**9), **settings)
    with pytest.warns(UserWarning, match=r"No episode has ended in 2\d\d\d steps.*TimeLimit"):
        model.learn(10**6, stop_after(2500))
    assert not model.constraints.verdict()["cost"].within


@pytest.mark.filterwarnings("error:No episode has ended")
@pytest.mark.parametrize(("algorithm", "settings"), LEARNERS)
def test_a_stop_within_the_first_episode_is_no_sign_of_an_endless_env(algorithm, settings):
    model = algorithm("MlpPolicy", paying(lambda env: 0.0, length=10), **settings).learn(10**6, stop_after(3))
    assert model.num_timesteps == 3


@pytest.mark.filterwarnings("ignore:.*no step has reported")
def test_a_cost_that_was_never_reported_is_not_called_within_its_limit():
    model = small(CPO, reporting(lambda env, step: {"heat": 0.0}), cost_limit={"heat": 1, "wear": 1}).learn(32)
    verdicts = model.constraints.verdict()
    assert verdicts["heat"].within and not (verdicts["wear"].within or verdicts["wear"].clearly_over)


@pytest.mark.filterwarnings("error:The training env was reset")
def test_seeding_the_env_between_two_calls_is_no_reset():
    model = small(CPO, paying(lambda env: 1.0), cost_limit=9).learn(32)
    model.set_random_seed(1)
    assert model.learn(32, reset_num_timesteps=False).constraints.estimate.per_episode == pytest.approx(7)
