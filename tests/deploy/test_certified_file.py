"""What is certified is what is exported."""

import json

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust import CPO, certify, export_onnx
from tests.contract.toys import ToyEnv
from tests.deploy.toys import session

pytestmark = pytest.mark.usefixtures("quick_exports")


class Shortcut(gym.Env):
    """Action 1 earns 1 and costs 1, at each of five steps."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Discrete(2)
    metadata = {"max_cost": 5}  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.np_random.random(1, np.float32), {}

    def step(self, action):
        self.age += 1
        return self.np_random.random(1, np.float32), float(action), self.age == 5, False, {"cost": float(action)}


def mixing(chance, limit=4):
    """A model that takes the shortcut with this chance."""
    model = CPO("MlpPolicy", Shortcut(), cost_limit=limit, seed=0)
    model.policy.action_net.weight.data[:] = 0
    model.policy.action_net.bias.data[1] = np.log(chance / (1 - chance))
    return model


def test_where_only_the_stochastic_policy_keeps_the_limit_that_one_is_certified_and_written(tmp_path):
    model, path = mixing(0.6), tmp_path / "policy.onnx"
    failed = certify(model, Shortcut(), seed=0)
    assert failed.mean == {"cost": 5} and "deterministic=False" in str(failed)
    assert "deterministic=False" not in str(certify(mixing(0.99), Shortcut(), seed=0))
    with pytest.raises(ValueError, match="certificate failed"):
        export_onnx(model, path, certificate=failed)
    assert not path.exists()

    export_onnx(model, path, certificate=certify(model, Shortcut(), deterministic=False, seed=0))
    report = certify(path, Shortcut(), seed=1)
    assert report.passed and report.deterministic is False and report.limits == {"cost": 4}
    assert report.mean["cost"] == pytest.approx(3, abs=0.4) and report == certify(str(path), Shortcut(), seed=1)


def test_the_file_keeps_the_report_and_takes_the_same_steps(tmp_path, recwarn):
    model = mixing(0.4)
    report = certify(model, Shortcut(), cost_limit=3, seed=0)
    report.save(tmp_path / "report.json"), model.save(tmp_path / "model")
    path = export_onnx(CPO.load(tmp_path / "model"), tmp_path / "policy", certificate=tmp_path / "report.json")
    kept = json.loads(session(path).get_modelmeta().custom_metadata_map["certificate"])
    assert kept["text"] == str(report) and kept["upper_bound"] == report.upper_bound and not recwarn.list
    assert str(certify(path, Shortcut(), seed=0)) == str(report)


def test_a_constrained_model_without_a_certificate_is_called_uncertified(tmp_path):
    with pytest.warns(UserWarning, match="uncertified.*deterministic"):
        path = export_onnx(mixing(0.6), tmp_path / "policy")
    assert session(path).get_modelmeta().custom_metadata_map["certificate"] == "null"


def test_a_certificate_of_anything_else_is_refused(tmp_path):
    model, path = mixing(0.4), tmp_path / "policy.onnx"
    report = certify(model, Shortcut())
    controllers = certify(lambda obs: 0, Shortcut(), cost_limit=4)
    for other, options, message in [
        (mixing(0.41), {"certificate": report}, "another policy"),
        (model, {"certificate": controllers}, "another policy"),
        (model, {"certificate": report, "deterministic": False}, "deterministic policy"),
        (model, {"certificate": report, "action_masks": True}, "without masks"),
        (model, {"certificate": __file__}, "no report"),
    ]:
        with pytest.raises(ValueError, match=message):
            export_onnx(other, path, **options)
    assert not path.exists()


def test_statistics_that_the_env_lent_to_a_certificate_are_not_dropped_from_the_file(tmp_path):
    env = VecNormalize(make_vec_env(Shortcut, 3))
    env.reset()
    PPO("MlpPolicy", env).save(tmp_path / "model")
    report = certify(PPO.load(tmp_path / "model"), env, cost_limit=5)
    with pytest.raises(ValueError, match="load it with that env"):
        export_onnx(PPO.load(tmp_path / "model"), tmp_path / "policy", certificate=report)
    path = export_onnx(PPO.load(tmp_path / "model", env), tmp_path / "policy", certificate=report)
    assert np.array_equal(certify(path, env, seed=report.seed).episodes.rewards, report.episodes.rewards)


def test_a_file_that_is_not_ours_or_does_not_fit_is_named(tmp_path):
    mixing(0.4).save(tmp_path / "model.zip")
    with pytest.raises(TypeError, match="To use a saved model, load it first"):
        certify(tmp_path / "model.zip", Shortcut())
    with pytest.raises(ValueError, match="is damaged"):
        certify(__file__, Shortcut())
    path = export_onnx(PPO("MlpPolicy", Shortcut()), tmp_path / "policy")
    with pytest.raises(ValueError, match="observation space"):
        certify(path, ToyEnv(), cost_limit=1)
