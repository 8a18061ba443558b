import json
import subprocess
import sys

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_trust import TRPO, DistralSoftQ, SoftQ, export_onnx
from tests.contract.case import STEPS, for_cases
from tests.contract.toys import ACTIONS, OBSERVATIONS, ToyEnv, policy_for
from tests.deploy.test_evaluation import Masked, shaken

onnxruntime = pytest.importorskip("onnxruntime")

FAR = spaces.Box(100, 110, (3,), np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.onnx"


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    onnxruntime.set_seed(0)
    return onnxruntime.InferenceSession(path, options)


def run(path, obs, **others):
    return session(path).run(None, (obs if isinstance(obs, dict) else {"obs": obs}) | others)


def batch(env, size=17):
    space = env.observation_space
    space.seed(0)
    rows = [space.sample() for _ in range(size)]
    return {key: np.array([row[key] for row in rows]) for key in space} if isinstance(rows[0], dict) else np.array(rows)


def assert_agrees(model, path, obs, normalize=lambda obs: obs):
    export_onnx(model, path)
    expected, (actions,) = model.predict(normalize(obs), deterministic=True)[0], run(path, obs)
    assert actions.shape == expected.shape and actions.dtype == expected.dtype
    np.testing.assert_allclose(actions, expected, atol=1e-4)
    return expected


@for_cases()
def test_every_algorithm_agrees_with_predict_in_each_action_space(case, path):
    for action in case.actions:
        env = case.env(action=action)
        expected = assert_agrees(shaken(case.model(env, like=env)), path, batch(env, 200))
        assert np.ptp(expected, axis=0).any()


@pytest.mark.parametrize("observation", ["image", "dict_with_image"])
@for_cases()
def test_every_algorithm_takes_images_and_dicts_as_the_env_gives_them(case, observation, path):
    env = case.env(observation)
    assert_agrees(shaken(case.model(env, policy_for(observation), like=env)), path, batch(env))


@for_cases()
def test_every_algorithm_takes_raw_observations_after_training_under_vec_normalize(case, path):
    env = VecNormalize(make_vec_env(lambda: case.env(FAR), seed=0), clip_obs=1.5)
    env.reset(), [env.step([env.action_space.sample()]) for _ in range(9)]
    model = shaken(case.model(env, like=case.env(FAR)).learn(STEPS // 2))
    assert_agrees(model, path, batch(case.env(FAR)), env.normalize_obs)
    model.save(path.with_suffix(".zip"))
    assert_agrees(case.load(path.with_suffix(".zip")), path, batch(case.env(FAR)), env.normalize_obs)


@for_cases()
def test_every_algorithms_stochastic_export_samples_as_predict_does(case, path):
    model = case.model()
    obs = batch(case.env(), 1).repeat(3000, axis=0)
    sampled = run(export_onnx(model, path, deterministic=False), obs)[0].reshape(3000, -1)
    expected = model.predict(obs)[0].reshape(3000, -1)
    assert sampled.std(axis=0).all() and stats.ks_2samp(sampled, expected, method="asymp").statistic.max() < 0.06


@pytest.mark.parametrize("observation", OBSERVATIONS)
def test_each_kind_of_observation_survives_saving_and_loading_without_an_env(observation, path):
    env = ToyEnv(observation, "box")
    shaken(TRPO(policy_for(observation), env, seed=0)).save(path.with_suffix(".zip"))
    assert_agrees(TRPO.load(path.with_suffix(".zip")), path, batch(env))


@pytest.mark.parametrize(("observation", "keys"), [("dict", ["position"]), ("dict_with_image", ["speed"])])
def test_only_the_keys_that_vec_normalize_scales_are_scaled(observation, keys, path):
    env = VecNormalize(make_vec_env(lambda: ToyEnv(observation, "box"), 4, seed=0), norm_obs_keys=keys)
    env.reset()
    assert_agrees(shaken(TRPO("MultiInputPolicy", env, seed=0)), path, batch(ToyEnv(observation)), env.normalize_obs)


def test_a_mean_far_larger_than_the_spread_loses_no_precision(path):
    raw = ToyEnv(spaces.Box(1e5, 1e5 + 1, (3,), np.float32), "box")
    env = VecNormalize(make_vec_env(lambda: raw))
    env.obs_rms.mean[:], env.obs_rms.var[:] = 1e5 + 0.4567, 0.1
    assert_agrees(shaken(TRPO("MlpPolicy", env, seed=0)), path, batch(raw), env.normalize_obs)


def test_a_normalised_image_is_still_taken_as_bytes(path):
    env = VecNormalize(make_vec_env(lambda: ToyEnv(spaces.Box(0, 255, (1, 4, 4), np.uint8), "box"), 4, seed=0))
    env.reset()
    obs = batch(ToyEnv(spaces.Box(0, 255, (1, 4, 4), np.uint8)))
    assert_agrees(shaken(TRPO("MlpPolicy", env, seed=0)), path, obs, env.normalize_obs)


@pytest.mark.parametrize(
    ("algorithm", "action", "options"),
    [
        (PPO, "box", {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        (SAC, "box", {"buffer_size": 1}),
        (TD3, "box_2d", {"buffer_size": 1}),
        (DQN, "discrete", {"buffer_size": 1}),
    ],
)
def test_sb3s_own_algorithms_export_too(algorithm, action, options, path):
    assert_agrees(shaken(algorithm("MlpPolicy", ToyEnv(action=action), seed=0, **options)), path, batch(ToyEnv()))


@pytest.mark.parametrize("action", ACTIONS)
def test_a_stochastic_export_gives_the_distribution_that_it_samples_from(action, path):
    model = shaken(TRPO("MlpPolicy", ToyEnv(action=action), seed=0))
    obs = batch(ToyEnv(), 1).repeat(4000, axis=0)
    sampled, *parameters = run(export_onnx(model, path, deterministic=False), obs)
    distribution = model.policy.get_distribution(th.tensor(obs)).distribution
    if "box" in action:
        expected = [distribution.mean, distribution.stddev]
    else:
        expected = [th.cat([part.probs for part in np.ravel(distribution)], dim=1)]
    for got, wanted in zip(parameters, expected, strict=True):
        np.testing.assert_allclose(got.reshape(4000, -1), wanted.detach(), atol=1e-5)
    np.testing.assert_allclose(sampled.mean(axis=0), model.predict(obs)[0].mean(axis=0), atol=0.08)


def test_a_squashed_policy_says_how_to_turn_a_sample_into_an_action(path):
    model, obs = shaken(SAC("MlpPolicy", ToyEnv(action="box"), buffer_size=1, seed=0)), batch(ToyEnv())
    _, mean, _ = run(export_onnx(model, path, deterministic=False), obs)
    facts = {
        name: np.array(json.loads(text)) for name, text in session(path).get_modelmeta().custom_metadata_map.items()
    }
    action = facts["low"] + (np.tanh(mean) + 1) / 2 * (facts["high"] - facts["low"])
    assert facts["squashed"]
    np.testing.assert_allclose(action, model.predict(obs, deterministic=True)[0], atol=1e-4)


@for_cases(lambda case: case.takes("use_masking") and "discrete" in case.actions)
def test_masks_are_a_second_input(case, path):
    model, obs = shaken(case.model(Masked(), like=Masked(), use_masking=True)), batch(ToyEnv(), 99)
    masks = np.arange(3) != np.arange(99)[:, None] % 3
    (actions,) = run(export_onnx(model, path), obs, action_masks=masks)
    assert np.array_equal(actions, model.predict(obs, deterministic=True, action_masks=masks)[0])
    actions, probabilities = run(export_onnx(model, path, deterministic=False), obs, action_masks=masks)
    assert masks[np.arange(99), actions].all() and not probabilities[~masks].any()


def test_masks_apply_to_each_part_of_a_multi_discrete_action(path):
    model = TRPO("MlpPolicy", ToyEnv(action="multi_discrete"))
    export_onnx(model, path, action_masks=True)
    assert run(path, batch(ToyEnv(), 1), action_masks=np.array([[0, 1, 0, 0, 1]], bool))[0].tolist() == [[1, 2]]


def test_each_of_distrals_policies_exports_with_the_models_statistics(path):
    env = VecNormalize(make_vec_env(lambda: ToyEnv(FAR), 2, seed=0))
    model = shaken(DistralSoftQ("MlpPolicy", env, seed=0, buffer_size=100, learning_starts=100).learn(20))
    model.policy.alpha.zero_()  # or the distilled policy would decide for every task
    policies = [model.task_policy(0), model.task_policy(1), model.distilled_policy]
    actions = [assert_agrees(policy, path, batch(ToyEnv(FAR), 50), env.normalize_obs) for policy in policies]
    assert len({tuple(each) for each in actions}) == 3


def test_a_loaded_model_remembers_that_it_followed_masks(path):
    SoftQ("MlpPolicy", Masked(), use_masking=True).save(path.with_suffix(".zip"))
    export_onnx(SoftQ.load(path.with_suffix(".zip")), path)
    assert [each.name for each in session(path).get_inputs()] == ["obs", "action_masks"]


class FirstKeyOnly(BaseFeaturesExtractor):
    def __init__(self, space, change=lambda features: features):
        super().__init__(space, 3)
        self.change = change

    def forward(self, obs):
        return self.change(obs["action"])


def with_extractor(**kwargs):
    env = ToyEnv(spaces.Dict(action=OBSERVATIONS["box"], ignored=OBSERVATIONS["box"]), "box")
    options = {"features_extractor_class": FirstKeyOnly, "features_extractor_kwargs": kwargs}
    return shaken(PPO("MultiInputPolicy", env, policy_kwargs=options, seed=0)), env


def test_any_key_is_an_input_even_if_it_is_ignored_or_named_like_an_output(path):
    model, env = with_extractor()
    assert_agrees(model, path, batch(env))


def test_a_policy_that_cannot_be_traced_is_refused_and_the_earlier_file_stays(path):
    path.write_text("earlier")
    through_numpy, _ = with_extractor(change=lambda features: th.tensor(np.sin(features.numpy())))
    with pytest.raises(ValueError, match="would not act as predict"):
        export_onnx(through_numpy, path)
    assert path.read_text() == "earlier"


def test_frames_stacked_after_normalising_are_refused(path):
    model = TRPO("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env(ToyEnv)), 2))
    with pytest.raises(ValueError, match="VecFrameStack"):
        export_onnx(model, path)


def test_exporting_draws_no_random_numbers_and_gives_no_warning(path, recwarn):
    model = TRPO("MlpPolicy", ToyEnv(action="box"))
    recwarn.clear()
    before = th.get_rng_state()
    assert export_onnx(model, path.parent / "new" / "policy", deterministic=False).name == "policy.onnx"
    assert th.equal(th.get_rng_state(), before) and not recwarn.list


def test_a_missing_extra_gives_the_install_command(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"pip install 'sb3_trust\[onnx\]'"):
        export_onnx(None, path)


def test_the_file_runs_in_a_process_without_torch_or_this_package(path):
    model, obs = shaken(TRPO("MlpPolicy", ToyEnv(action="box"), seed=0)), batch(ToyEnv(), 1)
    code = (
        "import sys; sys.modules.update(torch=None, sb3_trust=None, stable_baselines3=None); import json, onnxruntime;"
        "print(onnxruntime.InferenceSession(sys.argv[1]).run(None, {'obs': json.loads(sys.argv[2])})[0].tolist())"
    )
    command = [sys.executable, "-c", code, export_onnx(model, path), json.dumps(obs.tolist())]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    np.testing.assert_allclose(json.loads(printed), model.predict(obs, deterministic=True)[0], atol=1e-5)
