"""`train` and `enjoy`."""

import sys
from argparse import Namespace
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.train import train as rl_zoo_train
from stable_baselines3.common.monitor import load_results

from sb3_trust import CPO, TRPO
from sb3_trust.zoo import register, search_spaces
from sb3_trust.zoo.cli import main
from sb3_trust.zoo.run.folders import new_run_folder
from sb3_trust.zoo.run.saved_run import SavedRun, run_parser
from sb3_trust.zoo.run.tuning import score
from tests.zoo.commands import enjoy, model_file, printed, record, train
from tests.zoo.envs import CHOICE, LENGTH, Choice

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

TRPO_FILE = str(Path(rl_zoo3.__file__).parent / "hyperparams" / "trpo.yml")


@pytest.mark.parametrize(("algo", "cls"), [("trust_trpo", TRPO), ("cpo", CPO)])
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", "Hopper-v4"])
def test_rl_zoos_trpo_file_trains_and_replays(capsys, algo, cls, env):
    if env == "Hopper-v4":
        pytest.importorskip("mujoco")
    folder = train(algo, env, "-conf", TRPO_FILE, "-n", "1", "--eval-freq", "-1")
    model = cls.load(model_file(folder))
    assert folder == Path("logs", algo, f"{env}_1")
    assert model.num_timesteps == {"CartPole-v1": 1024}.get(env, 2048)
    assert model.use_sde == (env == "Pendulum-v1")
    assert (folder / env / "vecnormalize.pkl").exists() == (env == "Hopper-v4")
    assert printed("Reward", enjoy(capsys, algo, env, "-n", "400"))


def test_a_users_script_gets_the_algorithms_and_their_shipped_files(monkeypatch):
    register()
    register()
    model, saved = ExperimentManager(Namespace(), "trust_trpo", "Pendulum-v1", "logs", eval_freq=-1).setup_experiment()
    assert type(model) is TRPO and saved["n_timesteps"] == 1e5  # the entry of Pendulum, where the default is 1e6
    model, saved = ExperimentManager(
        Namespace(), "distral_soft_q", "sb3_trust/TwoRooms-v0", "logs", eval_freq=-1
    ).setup_experiment()
    assert model.gamma == saved["gamma"] == 0.95
    monkeypatch.setattr(sys, "argv", ["mine.py", "--algo", "trust_trpo", "-n", "1", "--eval-freq", "-1"])
    rl_zoo_train()
    assert TRPO.load("logs/trust_trpo/CartPole-v1_1/CartPole-v1.zip").num_timesteps == 2048


def test_a_baseline_without_costs_keeps_rl_zoos_files(capsys, conf):
    folder = train("ppo", "CartPole-v1", "-conf", conf(), "--eval-freq", "64", "--eval-episodes", "1")
    assert list(load_results(folder).columns) == ["index", "r", "l", "t"]
    assert list(np.load(folder / "evaluations.npz")["timesteps"]) == [64, 128]
    assert record(folder)["evaluation"]["deterministic"] and not (folder / "updates.csv").exists()
    assert printed("Reward", enjoy(capsys, "ppo", "CartPole-v1", "--load-best", "-n", "500"))


@pytest.mark.parametrize("algo", ["cpo", "ppo"])
def test_each_episodes_cost_is_in_the_monitor_files(algo, conf):
    folder = train(algo, CHOICE, "-conf", conf("n_envs: 2", "env_kwargs: {payoff: 3}"), "--eval-freq", "-1")
    episodes = load_results(folder)
    assert len(episodes) == 128 // LENGTH and episodes.r.sum() > 0
    assert list(episodes.r) == list(3 * episodes.costs_cost)


def test_a_cost_that_a_wrapper_adds_late_and_rarely_is_logged(conf):
    file = conf("env_wrapper: tests.zoo.envs.RewardAsHazard", "cost_limit: {hazard: 2}")
    with pytest.warns(UserWarning, match="ppo does not keep cost_limit"):
        folder = train("ppo", CHOICE, "-conf", file, "--eval-freq", "-1")
    episodes = load_results(folder)
    assert list(episodes.costs_hazard) == [0, 0, *episodes.r[2:]]


def test_a_cost_key_that_never_appears_stops_training_with_one_line(capsys, conf, monkeypatch):
    monkeypatch.setattr("sb3_trust.constraints.env_check.PATIENCE_STEPS", 100)
    assert main(["train", "--algo", "cpo", "--env", CHOICE, "-conf", conf("cost_limit: {cots: 2}")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "'cots'" in line and "'cost'" in line


def test_an_error_in_the_users_env_keeps_its_traceback(conf, monkeypatch):
    monkeypatch.setattr(Choice, "step", lambda *_: int("x"))
    with pytest.raises(ValueError, match="invalid literal"):
        train("cpo", CHOICE, "-conf", conf())


def test_updates_are_logged_with_the_models_estimate(conf):
    folder = train("cpo", CHOICE, "-conf", conf("cost_limit: 2"), "--eval-freq", "-1")
    updates, costs = pd.read_csv(folder / "updates.csv"), load_results(folder).costs_cost
    assert list(updates.timesteps) == [64, 128] and list(updates.limit) == [2, 2]
    assert updates.estimate[0] == pytest.approx(costs[:8].mean())


def test_the_best_model_respects_the_limit(capsys, conf):
    file = conf("cost_limit: 2", "normalize: true", "target_kl: 0.05", "env_kwargs: {payoff: 3}")
    folder = train("cpo", CHOICE, "-conf", file, "-n", "512", "--eval-freq", "64", "--eval-episodes", "10")
    evaluations = np.load(folder / "evaluations.npz")
    returns, costs = evaluations["results"].mean(axis=1), evaluations["costs_cost"].mean(axis=1)
    assert returns == pytest.approx(3 * costs)  # the file's env_kwargs reach the evaluation
    assert costs.max() > 2 >= costs.min()
    best_step = evaluations["timesteps"][np.where(costs <= 2, returns, -np.inf).argmax()]
    assert CPO.load(folder / "best_model").num_timesteps == best_step
    assert record(folder)["evaluation"]["deterministic"]

    output = enjoy(capsys, "cpo", CHOICE, "--stochastic", "-n", "80")
    assert printed("Reward", output) == [3 * cost for cost in printed("cost", output)] != []


def test_the_best_model_is_replayed_with_the_statistics_of_its_time(conf):
    train("cpo", CHOICE, "-conf", conf("normalize: true"), "--eval-freq", "100", "--eval-episodes", "1")
    folder, flags = Path("logs", "cpo", f"{CHOICE}_1"), [[], ["--load-best"]]
    runs = [SavedRun.open(run_parser("enjoy", None).parse([str(folder), *each])) for each in flags]
    assert [round(run.env.obs_rms.count) for run in runs] == [1 + 128, 1 + 100]


def test_training_goes_on_from_a_saved_model_under_a_new_limit(conf):
    first = train("cpo", CHOICE, "-conf", conf("cost_limit: 2"), "--eval-freq", "-1")
    second = train("cpo", CHOICE, "-conf", conf("cost_limit: 1"), "--eval-freq", "-1", "-i", f"{first}/{CHOICE}.zip")
    assert record(second)["cost_limits"] == {"cost": 1}
    assert CPO.load(model_file(second))._n_updates == 2 * CPO.load(model_file(first))._n_updates > 0


def test_a_run_stopped_by_ctrl_c_is_saved_but_not_finished(conf, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Choice, "step", interrupt)
    folder = train("cpo", CHOICE, "-conf", conf(), "--eval-freq", "-1")
    assert (folder / f"{CHOICE}.zip").exists() and not record(folder)["finished"]


def test_flags_override_the_file_and_need_no_python_quotes(conf):
    pairs = ["-params", "learning_rate:lin_1e-3", "n_steps:1.28e2", "use_sde:false", "--env-kwargs", "cost_key:hazard"]
    folder = train("cpo", CHOICE, "-conf", conf("cost_limit: {hazard: 2}"), "--eval-freq", "-1", *pairs)
    model = CPO.load(model_file(folder))
    assert (model.lr_schedule(0.5), model.n_steps, model.use_sde) == (5e-4, 128, False)
    assert load_results(folder).costs_hazard.sum() > 0


def test_any_policy_within_its_limits_outscores_any_beyond_them():
    limits = {"hazard": 10.0, "torque": 0.0}
    ranked = [(1e6, 30, 0), (1e6, 10, 1), (-1e6, 10.001, 0), (-1e6, 10, 0), (5, 0, 0), (6, 10, 0)]
    scores = [score(value, {"hazard": hazard, "torque": torque}, limits) for value, hazard, torque in ranked]
    assert scores == sorted(set(scores)) and scores[-1] == 6
    assert score(7.0, {}, {}) == 7


def test_tuning_prefers_the_trial_within_the_limit_and_prunes_an_impossible_one(conf, monkeypatch):
    register()
    # Too small a trust region leaves the first policy, which earns most and breaks the limit.
    values = iter([1e-9, 0.1, -1.0])

    def space(trial, *_):
        return {"target_kl": next(values), "policy_kwargs": {"net_arch": [8]}}

    monkeypatch.setitem(rl_zoo3.hyperparams_opt.HYPERPARAMS_SAMPLER, "cpo", space)
    monkeypatch.setattr("sb3_trust.zoo.registry.add_algorithms", lambda: None)
    file = conf("cost_limit: 2", "cost_margin: 0.5", "policy_kwargs: dict(ortho_init=True, activation_fn=nn.ReLU)")
    tuning = "-optimize --n-trials 3 --n-evaluations 2 --no-optim-plots --storage study.log --study-name s"
    train(
        "cpo",
        CHOICE,
        "-conf",
        file,
        "-n",
        "512",
        "--eval-episodes",
        "20",
        "--optimization-log-path",
        "trials",
        *tuning.split(),
    )
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("study.log"))
    study = optuna.load_study(study_name="s", storage=storage)
    greedy, safe, impossible = study.trials
    assert greedy.user_attrs["mean_cost"] > 2 >= safe.user_attrs["mean_cost"]
    assert greedy.user_attrs["mean_return"] > safe.user_attrs["mean_return"] == study.best_value
    assert len(greedy.intermediate_values) == 2 and max(greedy.intermediate_values.values()) < -1e9
    assert impossible.state == optuna.trial.TrialState.PRUNED
    assert CPO.load("trials/trial_1/best_model").policy_kwargs.keys() == {"ortho_init", "activation_fn", "net_arch"}


def test_a_trial_of_the_shipped_space_can_be_trained_again(conf, monkeypatch):
    monkeypatch.setitem(search_spaces.CPO, "n_steps", search_spaces.power_of_two(32, 64))
    study = ["--storage", "study.log", "--study-name", "s", "-conf", conf(), "-n", "1", "--eval-episodes", "1"]
    train("cpo", CHOICE, "-optimize", "--n-trials", "1", "--no-optim-plots", *study)
    (report,) = Path("logs/cpo").glob("report_*.csv")
    model = CPO.load(model_file(train("cpo", CHOICE, "--trial-id", "0", *study)))
    assert model.target_kl == pytest.approx(pd.read_csv(report).params_target_kl[0])


def test_run_folders_count_on_from_the_highest():
    for name in ("Env-v0_9", "Env-v0_10", "Env-v0_2_abc", "Other-v0_50"):
        Path("ppo", name).mkdir(parents=True)
    assert [new_run_folder(Path("ppo"), "Env-v0").name for _ in range(2)] == ["Env-v0_11", "Env-v0_12"]


@pytest.mark.parametrize("storage", [[], ["--storage", "sqlite:///study.db", "--study-name", "s"]])
def test_a_study_whose_trials_were_all_pruned_ends_with_one_line(conf, monkeypatch, capsys, storage):
    register()
    monkeypatch.setitem(rl_zoo3.hyperparams_opt.HYPERPARAMS_SAMPLER, "cpo", lambda *_: {"target_kl": -1.0})
    monkeypatch.setattr("sb3_trust.zoo.registry.add_algorithms", lambda: None)
    assert main(["train", "--algo", "cpo", "--env", CHOICE, "-conf", conf(), "-optimize", "--n-trials", "1", *storage])
    assert "no trial finished" in capsys.readouterr().err
