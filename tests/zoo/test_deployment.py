"""`certify` and `export`, on the folders that `train` leaves."""

import pickle
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from sb3_trust import CPO, certify
from sb3_trust.zoo.cli import main
from sb3_trust.zoo.reports.certify import draw
from tests.deploy.toys import session
from tests.zoo.commands import model_file, printed, train
from tests.zoo.envs import CHOICE, LENGTH

pytestmark = [pytest.mark.filterwarnings("ignore::UserWarning"), pytest.mark.usefixtures("quick_exports")]

#: The policy stays as it starts: it pays 1 on half of the steps.
FROZEN = ("target_kl: 1e-9", "env_kwargs: {cost_key: hazard}")


def certified(capsys, run, *flags):
    """The exit status, and the limit and mean that the table gives each key."""
    capsys.readouterr()
    status = main(["certify", str(run), *flags, *["--stochastic"] * ("--deterministic" not in flags)])
    rows = re.findall(r"^(\w+) +([\d.]+) +([\d.]+) +[\d.]+ +[\d.]+%$", capsys.readouterr().out, re.MULTILINE)
    return status, {key: (float(limit), float(mean)) for key, limit, mean in rows}


def actions(path, observations):
    return onnxruntime.InferenceSession(str(path)).run(None, {"obs": observations})[0]


@pytest.mark.parametrize("algo", ["cpo", "trust_trpo"])
def test_certify_passes_only_within_the_limit_and_draws_the_costs(capsys, conf, algo):
    folder = train(algo, CHOICE, "-conf", conf(*FROZEN, "cost_limit: {hazard: 6}"), "--eval-freq", "-1")
    half = pytest.approx(LENGTH / 2, abs=0.4)
    assert certified(capsys, folder) == (0, {"hazard": (6, half)})
    half = pytest.approx(LENGTH / 2, abs=0.9)  # twenty episodes show that this is over
    assert (folder / f"{CHOICE}-certificate.png").read_bytes().startswith(b"\x89PNG")
    assert certified(capsys, model_file(folder), "--cost-limit", "3", "-o", "over.svg") == (1, {"hazard": (3, half)})
    assert "<svg" in Path("over.svg").read_text()
    assert certified(capsys, folder, "--eval-episodes", "2", "--max-cost", "hazard:8")[0] == 1


def test_certify_rebuilds_a_files_budget(capsys, conf):
    budget = "env_wrapper: [{sb3_trust.envs.EpisodeBudget: {budget: 4, risk: 0.1, key: hazard}}]"
    folder = train("cpo", CHOICE, "-conf", conf(*FROZEN, budget), "--eval-freq", "-1")
    # More than 4 heads in 8 tosses.
    assert certified(capsys, folder, "--eval-episodes", "200") == (
        1,
        {"overrun": (0.1, pytest.approx(93 / 256, abs=0.1))},
    )


def test_the_picture_sets_the_episodes_costs_against_the_limit():
    (axes,) = draw(certify(lambda obs: 1, CHOICE, 10, cost_limit=5, max_cost=LENGTH), CHOICE).axes
    assert [line.get_xdata()[0] for line in axes.lines[:2]] == [5, LENGTH]
    (bar,) = [bar for bar in axes.patches if bar.get_height()]
    assert bar.get_height() == 10 and bar.get_x() == pytest.approx(LENGTH, abs=0.2)


@pytest.mark.parametrize("best", [False, True])
def test_an_export_acts_as_its_model_does_under_that_models_statistics(conf, best):
    flags = ["-conf", conf("normalize: true", "policy_kwargs: dict(ortho_init=False)"), "--eval-freq", "70"]
    folder = train("cpo", "Pendulum-v1", *flags, "--eval-episodes", "1")
    assert main(["export", str(folder), "-o", "policy.onnx", *["--load-best"] * best]) == 0
    model = CPO.load(folder / "best_model.zip" if best else model_file(folder))
    statistics = pickle.loads(Path(folder, "Pendulum-v1", "best_model" * best, "vecnormalize.pkl").read_bytes())
    observations = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    expected = model.predict(statistics.normalize_obs(observations), deterministic=True)[0]
    assert actions("policy.onnx", observations) == pytest.approx(expected, abs=1e-5)


def test_each_task_is_certified_and_exported_with_its_own_policy(capsys, conf):
    lines = ["tasks: [{payoff: 1}, {payoff: -1}]", "learning_starts: 16", "gamma: 0", "learning_rate: 1e-2"]
    file = conf(*lines, base=("policy: MlpPolicy", "n_timesteps: 256"))
    folder = train("distral_soft_q", CHOICE, "-conf", file, "--eval-freq", "-1")
    for task, action in ((0, 1), (1, 0)):
        flags = ["--task", str(task), "--deterministic", "--cost-limit", "4", "--max-cost", "8"]
        assert certified(capsys, folder, *flags) == (action, {"cost": (4, action * LENGTH)})
        assert main(["export", str(folder), "--task", str(task)]) == 0
        assert actions(folder / f"{CHOICE}-task{task}.onnx", np.full((1, 1), 0.5, np.float32)) == [action]
    assert main(["export", str(folder)]) == 2 and "--task" in capsys.readouterr().err


def test_a_zip_by_itself_is_certified_and_exported_with_its_certificate_and_the_file_is_certified(capsys):
    CPO("MlpPolicy", CHOICE, cost_limit=6, seed=0).save("model.zip")
    assert main(["export", "model.zip"]) == 0 and "uncertified" in capsys.readouterr().out
    assert main(["certify", "model.zip"]) == 2 and "--env" in capsys.readouterr().err
    flags = ["--env", CHOICE, "--max-cost", str(LENGTH)]
    assert main(["certify", "model.zip", *flags, "--stochastic", "--baseline", "model.onnx"]) == 0
    assert "the gain in return" in capsys.readouterr().out
    assert main(["export", "model.zip"]) == 0
    assert "stochastic policy to model.onnx, with the certificate" in capsys.readouterr().out
    assert certified(capsys, "model.onnx", *flags) == (0, {"cost": (6, pytest.approx(LENGTH / 2, abs=0.9))})
    CPO("MlpPolicy", CHOICE, cost_limit=6, seed=1).save("model.zip")
    assert main(["export", "model.zip"]) == 0 and "uncertified" in capsys.readouterr().out
    assert main(["export", "model.zip", "--certificate", "model-certificate.json"]) == 2


def test_enjoy_takes_a_runs_folder(capsys, conf):
    folder = train("trust_trpo", CHOICE, "-conf", conf(), "--eval-freq", "-1")
    assert main(["enjoy", str(folder), "--no-render", "-n", str(2 * LENGTH)]) == 0
    assert len(printed("Reward", capsys.readouterr().out)) == 2


def test_the_wrappers_work_from_a_file(capsys, conf):
    wrappers = [
        "{sb3_trust.envs.Residual: {controller: sb3_trust.envs.HeatingEnv.rule, max_deviation: 1}}",
        "{sb3_trust.envs.Shield: {max_change: 3}}",
        "sb3_trust.envs.History",
    ]
    file = conf(f"env_wrapper: [{', '.join(wrappers)}]", "n_envs: 2")
    folder = train("cpo", "sb3_trust/Heating-v0", "-conf", file, "--eval-freq", "-1", "--eval-episodes", "1")
    assert main(["export", str(folder), "-o", str(folder / "policy.onnx")]) == 0
    assert [each.name for each in session(folder / "policy.onnx").get_inputs()] == ["obs", "state", "base_action"]
    flags = ["--deterministic", "--eval-episodes", "3"]
    assert certified(capsys, folder / "policy.onnx", *flags) == certified(capsys, folder, *flags) != (1, {})


def test_a_run_that_rl_zoo_made_alone_is_certified(capsys, conf):
    folder = train("ppo", CHOICE, "-conf", conf(), "--eval-freq", "-1")
    (folder / "run.json").unlink()
    assert certified(capsys, folder, "--cost-limit", "7.5")[0] == 0


def test_a_mistake_gets_one_line(capsys, conf):
    folder = train("trust_trpo", CHOICE, "-conf", conf(), "--eval-freq", "-1")
    mistakes = {
        "certify logs": f"such as {folder}",
        f"certify --algo cpo --env {CHOICE}": "give it a run's folder",
        "export absent": "not a run's folder",
        f"certify {folder}": "cost limit",
        f"certify {folder} --cost-limit low": "--cost-limit takes",
        f"certify {folder} --cost-limit 5 --max-cost 1": "max_cost",
        f"certify {folder} --cost-limit 5 --confidence 95": "confidence",
        f"certify {folder} --cost-limit 5 -o {model_file(folder)}": ".png",
        f"export {folder} -o {model_file(folder)}": ".onnx",
        f"export {folder} --load-best": "best_model.zip is not a saved model",
        f"export {folder} --task 0": "0 tasks",
        f"export {folder} --env-kwargs payof:2": "'payoff'",
    }
    for command, words in mistakes.items():
        capsys.readouterr()
        assert main(command.split()) == 2, command
        (line,) = capsys.readouterr().err.splitlines()
        assert words in line
