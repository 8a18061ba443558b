"""Hyperparameter files, as people type them."""

from argparse import Namespace
from pathlib import Path

import gymnasium as gym
import pytest
import rl_zoo3
import yaml
from hypothesis import given
from hypothesis import strategies as st
from optuna import create_study
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER
from torch import nn

import sb3_trust.zoo
from sb3_trust.zoo.registry import ALGORITHMS
from sb3_trust.zoo.run.config_files import read_entry
from sb3_trust.zoo.run.hyperparameters import checked, needs_demonstrations
from sb3_trust.zoo.run.tuning import open_storage
from sb3_trust.zoo.run.yaml_files import read_scalar
from tests.zoo.commands import error_line

sb3_trust.zoo.register()

SHIPPED = Path(sb3_trust.zoo.__file__).parent / "hyperparams"
TYPED = """\
# Réglages
CartPole-v1:
  policy: MlpPolicy
  n_timesteps: 1e5  # enough
  n_steps: 2.5e2
  learning_rate: 3e-4
  cost_limit: {hazard: 2.5E1, torque: 1e-1}
  normalize: true
"""
MEANT = {
    "policy": "MlpPolicy",
    "n_timesteps": 100_000,
    "n_steps": 250,
    "learning_rate": 0.0003,
    "cost_limit": {"hazard": 25, "torque": 0.1},
    "normalize": True,
}


def resolve(path, algo="cpo", env="CartPole-v1", **options):
    return ExperimentManager(Namespace(), algo, env, "logs", config=str(path), **options).resolve_entry()[1]


def doubling(pattern, levels=25):
    """A short file in which each anchor repeats the one before."""
    lines = [f"a{level + 1}: &a{level + 1} {pattern.format(f'*a{level}')}" for level in range(levels)]
    return "\n".join(["a0: &a0 {x: 1}", *lines]).encode()


def required(algo):
    """What the user must add to a shipped entry."""
    if algo == "dagger":
        return {"expert": "module.name"}
    return {"demonstrations": "demos"} if needs_demonstrations(algo) else {}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_typed_file_gives_what_was_meant(encoding, line_end):
    Path("typed.yml").write_bytes(TYPED.replace("\n", line_end).encode(encoding))
    entry = resolve("typed.yml")
    assert entry == MEANT
    assert type(entry["n_steps"]) is type(entry["n_timesteps"]) is int


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("n_steps: !!float 1e3", 1000),
        ("n_steps: 0100", 100),
        ("n_steps: 1_024", 1024),
        ("n_steps: '64'", 64),
        ("learning_rate: '3e-4'", 3e-4),
        ("learning_rate: lin_3e-4", "lin_3e-4"),
        ("normalize: 'False'", False),
        ("normalize: 'dict(norm_reward=False)'", "dict(norm_reward=False)"),
        ("cost_limit: None", None),
        ("cost_limit: .inf", float("inf")),
        ("cost_limit: 'dict(hazard=2)'", {"hazard": 2}),
        ("policy_kwargs: {activation_fn: nn.ReLU}", {"activation_fn": nn.ReLU}),
        ("env_kwargs: {max_episode_steps: 1e3}", {"max_episode_steps": 1000}),
    ],
)
def test_values_get_the_type_that_their_key_wants(conf, line, meant):
    value = resolve(conf(line, base=("policy: MlpPolicy", "n_timesteps: 1")))[line.partition(":")[0]]
    assert repr(value) == repr(meant)


@given(st.floats(allow_nan=False, allow_infinity=False), st.sampled_from(["{!r}", "{:e}", "{:.0E}", "{:+g}"]))
def test_any_spelling_of_a_number_reads_as_python_reads_it(number, spelling):
    text = spelling.format(number)
    assert read_scalar(text) == float(text)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("lerning_rate: 0.1", ["'lerning_rate'", "'learning_rate'"]),
        ("cost_limt: 3", ["'cost_limt'", "'cost_limit'"]),
        ("normalise: true", ["'normalise'", "'normalize'"]),
        ("policy_kwargs: dict(net_ach=[8])", ["'net_ach'", "'net_arch'"]),
        ("normalize: {norm_rewards: false}", ["'norm_rewards'", "'norm_reward'"]),
        ("env_kwargs: {sutton_barto_rewrd: true}", ["'sutton_barto_rewrd'", "'sutton_barto_reward'"]),
        ("env_wrapper: sb3_trust.envs.CostFuncton", ["'CostFuncton'", "'CostFunction'"]),
        ("gamma: 0,99", ["gamma", "'0,99'", "a number"]),
        ("gamma:", ["gamma is empty"]),
        ("gamma: 1.5", ["gamma", "1.5"]),
        ("n_envs: 2.5", ["n_envs", "whole number"]),
        ("n_envs: 0", ["n_envs", "at least 1"]),
        ("learning_rate: cos_0.1", ["learning_rate", "lin_<number>"]),
        ("cost_limit: .nan", ["cost_limit", "nan"]),
        ("cost_limit: {hazard: low}", ["'hazard'", "'low'"]),
        ("policy_kwargs: dict(net_arch=[8]", ["policy_kwargs", "never closed"]),
        ("n_steps: 32", ["line 6", "'n_steps' is given twice"]),
        ("\tgamma: 0.9", ["line 6", "\\t"]),
        ("seed: 1", ["--seed"]),
    ],
)
def test_a_mistake_in_an_entry_gets_one_line_and_leaves_no_run(capsys, conf, line, words):
    message = error_line(capsys, "train", "--algo", "cpo", "--conf-file", conf(line))
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"default: {policy: MlpPolicy}\nCartPol-v1: {n_steps: 8}", ["'CartPol-v1'", "'CartPole-v1'"]),
        (b"default: {policy: MlpPolicy}\ncartpole: {n_steps: 8}", ["'cartpole'", "'CartPole-v1'"]),
        (b"defualt: {policy: MlpPolicy}", ["'defualt'", "'default'"]),
        (b"Acrobot-v1: {policy: MlpPolicy}", ["no entry for 'CartPole-v1'"]),
        (b"default: {policy: MlpPolcy, n_timesteps: 1}", ["'MlpPolcy'", "'MlpPolicy'"]),
        (b"default: {policy: MlpPolicy}", ["n_timesteps is missing"]),
        (b"default:\npolicy: MlpPolicy", ["'policy'", "indent"]),
        ("default:\n  gamma:\xa00.9\n  n_steps: 8".encode(), ["no-break space"]),
        (b"# nothing", ["found none"]),
        (b"default: {n_steps: 1}\ndefault: {n_steps: 2}", ["line 2", "'default' is given twice"]),
        (b"base: &base {gamma: 0, gamma: 1}\ndefault: {<<: *base}", ["line 1", "'gamma' is given twice"]),
        (b"default: {gamma: !!float high}", ["'high'"]),
        (b"default: &cycle {env_kwargs: *cycle}", ["alias contains itself"]),
        pytest.param(b"default: " + b"[" * 600 + b"]" * 600, ["more than 32 deep"], id="deep"),
        pytest.param(doubling("[{0}, {0}]"), ["more than 100,000 values"], id="aliases"),
        pytest.param(doubling("{{<<: [{0}, {0}, {0}]}}", 14), ["more than 100,000 values"], id="merges"),
        ("# Réglages\ndefault: {}".encode("cp1252"), ["UTF-8"]),
    ],
)
def test_a_mistake_in_a_file_gets_one_line_that_names_the_file(capsys, content, words):
    Path("mine.yml").write_bytes(content)
    message = error_line(capsys, "train", "--algo", "cpo", "--conf-file", "mine.yml")
    assert all(word in message for word in ["mine.yml", *words]), message


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("trian", ["'trian'", "'train'"]),
        ("train --algo CPO", ["'CPO'", "'cpo'"]),
        ("train --env sb3_trust/PointCirle-v0", ["PointCirle", "'sb3_trust/PointCircle-v0'"]),
        ("train --algo cpo -params gama:0.9", ["'gama'", "'gamma'"]),
        ("train -params gamma=0.9", ["key:value"]),
        ("train --eval-frq 1", ["'--eval-frq'", "'--eval-freq'"]),
        ("train -conf absent.yml", ["absent.yml", "No such file"]),
        ("train -i absent.zip", ["absent.zip"]),
        ("train --gym-packages absent", ["'absent'"]),
        ("train --algo cpo --cost-limit 5", ["--hyperparams cost_limit:VALUE"]),
        ("certify --algo cpo --env CartPole-v1", ["a run's folder"]),
        ("train --algo sac", ["action space"]),
        ("train --env Warehouse-v0", ["'Warehouse-v0'", "--gym-packages"]),
        ("train --device gpu", ["--device", "'gpu'"]),
        ("train --seed 4294967296", ["--seed"]),
        ("train --eval-episodes 0", ["--eval-episodes"]),
        ("train --trial-id 1", ["--storage and --study-name"]),
        ("train --storage absent.log --study-name s --trial-id 1", ["absent.log", "does not exist"]),
        ("train -optimize --storage study.db --study-name s", ["sqlite:///study.db"]),
        ("enjoy --algo cpo --device gpu", ["--device", "'gpu'"]),
        ("sweep --algo ppo --env CartPole-v1 --device gpu", ["--device", "'gpu'"]),
        ("enjoy --algo ppo_lagrange", ["'ppo_lagrange'", "'ppo_lagrangian'"]),
        ("enjoy --algo cpo", ["logs", "not found"]),
        ("sweep --algo ppo trust_trop --env CartPole-v1", ["'trust_trop'", "'trust_trpo'"]),
        ("sweep --algo ppo --env CartPole-v1 Pendulum", ["'Pendulum'", "'Pendulum-v1'"]),
        ("sweep --algo ppo --env CartPole-v1 -params n_step:8", ["'n_step'", "'n_steps'"]),
        ("sweep --algo ppo --env CartPole-v1 --seeds -1", ["-1"]),
        ("sweep --algo ppo --env CartPole-v1 -optimize", ["-optimize"]),
        ("plot absent", ["absent"]),
        ("plot .", ["no finished run"]),
    ],
)
def test_a_mistake_in_the_command_gets_one_line(capsys, command, words):
    message = error_line(capsys, *command.split())
    assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--study-name circle --trial-id 9", ["--trial-id is 9", "1 trials"]),
        ("--study-name cirle --trial-id 0", ["'cirle'", "'circle'"]),
        ("--study-name circle --trial-id 0", ["no trial of cpo"]),
    ],
)
def test_an_unknown_study_or_trial_gets_one_line(capsys, flags, words):
    create_study(storage=open_storage("study.log"), study_name="circle").ask()
    capsys.readouterr()
    message = error_line(capsys, "train", "--algo", "cpo", "--storage", "study.log", *flags.split())
    assert all(word in message for word in words), message


def test_what_stands_outside_the_entry_in_use_does_not_refuse_the_file():
    Path("mine.yml").write_text(
        "rate: &rate 3e-4\nCartPole-v1: {learning_rate: *rate}\n"
        "Acrobot-v1: {n_steps: 1, n_steps: 2}\nAcrobot-v1: {n_steps: 3}"
    )
    assert read_entry("mine.yml", "CartPole-v1") == ("CartPole-v1", {"learning_rate": 0.0003})


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("cost_limit: 25", 7),
        ("cost_limit: {cost: 25, fall: 0.5}", {"cost": 7, "fall": 0.5}),
        ("cost_limit: dict(cost=25, fall=0.5)", {"cost": 7, "fall": 0.5}),
        ("cost_limit: {hazard: 25}", {"hazard": 7}),
    ],
)
def test_a_limit_on_the_command_line_changes_one_limit_and_keeps_the_others(conf, line, meant):
    assert resolve(conf(line), hyperparams={"cost_limit": 7})["cost_limit"] == meant


def test_a_limit_on_the_command_line_drops_none_in_silence(capsys, conf):
    file = conf("cost_limit: {hazard: 25, fall: 0.5}")
    assert "which limit" in error_line(capsys, "train", "--algo", "cpo", "-conf", file, "-params", "cost_limit:7")
    with pytest.warns(UserWarning, match=r"\['fall'\] are no longer limited"):
        assert resolve(file, hyperparams={"cost_limit": {"hazard": 7}})["cost_limit"] == {"hazard": 7}


def test_an_entry_for_another_version_of_the_env_is_pointed_out(capsys):
    Path("mine.yml").write_text("default: {n_steps: 1}\nCartPole-v0: {n_steps: 2}")
    assert read_entry("mine.yml", "CartPole-v1") == ("default", {"n_steps": 1})
    assert "'CartPole-v0'" in capsys.readouterr().err


@pytest.mark.parametrize("algo", ["ppo", "trpo", "dqn", "sac", "ars"])
def test_rl_zoos_own_files_keep_their_meaning(algo):
    path = Path(rl_zoo3.__file__).parent / "hyperparams" / f"{algo}.yml"
    entries = yaml.safe_load(path.read_text())
    for env in ("CartPole-v1", "Pendulum-v1", "HalfCheetah-v4", "InvertedDoublePendulum-v5"):
        assert resolve(path, algo, env) == entries.get(env, entries["default"])


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_every_shipped_entry_is_valid(algo):
    path = SHIPPED / f"{algo}.yml"
    names = yaml.safe_load(path.read_bytes()).keys()
    assert "default" in names and names <= {"default", "atari", *gym.registry}
    assert "normalize" not in read_entry(str(path), "default")[1]  # so that the zip works by itself
    for name in names:
        assert checked(algo, required(algo) | read_entry(str(path), name)[1])["n_timesteps"] > 0


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_a_stored_trial_converts_to_the_valid_values_that_it_ran_with(algo):
    trial = create_study().ask()
    sampled = HYPERPARAMS_SAMPLER[algo](trial, 1, 1, {})
    assert HYPERPARAMS_CONVERTER[algo](trial.params) == sampled
    assert checked(algo, required(algo) | {"policy": "MlpPolicy", "n_timesteps": 1} | sampled).keys() >= sampled.keys()


def test_a_python_file_or_module_gives_the_entry(monkeypatch):
    Path("zoo_settings.py").write_text("hyperparams = {'default': dict(policy='MlpPolicy', n_timesteps=1e3)}")
    monkeypatch.syspath_prepend(".")
    assert resolve("zoo_settings.py") == resolve("zoo_settings") == {"policy": "MlpPolicy", "n_timesteps": 1000}
