import copy
import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from sb3_contrib import MaskablePPO, RecurrentPPO
from scipy import stats
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_trust import TRPO, DistralSoftQ, SoftQ, export_onnx
from sb3_trust.common.evaluation import evaluate_constrained
from tests.contract.case import all_cases, for_cases
from tests.contract.toys import ACTIONS, OBSERVATIONS, ToyEnv, policy_for
from tests.core.test_last_step import in_processes
from tests.deploy.toys import Masked, Records, session, shaken

pytestmark = [pytest.mark.usefixtures("quick_exports"), pytest.mark.filterwarnings("ignore:.*uncertified")]

FAR = spaces.Box(100, 110, (3,), np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.onnx"


def run(path, obs, **others):
    return session(path).run(None, (obs if isinstance(obs, dict) else {"obs": obs}) | others)


def metadata(path):
    return {name: json.loads(text) for name, text in session(path).get_modelmeta().custom_metadata_map.items()}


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


def for_each_policy_class(wanted=lambda case: True):
    """`tests/contract/test_acting.py` exports every algorithm. Those that share a policy share the rest."""
    firsts = {case.algorithm.policy_aliases.get("MlpPolicy"): case.name for case in all_cases()[::-1] if wanted(case)}
    return for_cases(lambda case: case.name in firsts.values())


@for_each_policy_class()
def test_every_policy_agrees_with_predict_in_each_action_space_and_on_images(case, path):
    for action in case.actions[1:-1]:
        env = case.env(action=action)
        expected = assert_agrees(shaken(case.model(env, like=env)), path, batch(env, 200))
        assert np.ptp(expected, axis=0).any()
    env = case.env("dict_with_image")
    assert_agrees(shaken(case.model(env, "MultiInputPolicy", like=env)), path, batch(env))


@for_each_policy_class()
def test_every_policys_stochastic_export_samples_as_predict_does(case, path):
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
    facts = {name: np.array(metadata(path)[name]) for name in ("low", "high", "squashed")}
    action = facts["low"] + (np.tanh(mean) + 1) / 2 * (facts["high"] - facts["low"])
    assert facts["squashed"]
    np.testing.assert_allclose(action, model.predict(obs, deterministic=True)[0], atol=1e-4)


@for_each_policy_class(lambda case: case.takes("use_masking") and "discrete" in case.actions)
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


def test_exporting_leaves_torchs_settings_and_the_model_as_they_were_and_names_no_path(path):
    model = TRPO("MlpPolicy", ToyEnv(action="box"), n_steps=8)
    export_onnx(model, path)
    assert th.distributions.Distribution._validate_args and th.backends.mha.get_fastpath_enabled()
    assert b".py" not in path.read_bytes()
    copy.deepcopy(model).learn(8)


def test_keys_that_are_digits_or_like_the_graphs_own_names_are_inputs(path):
    env = ToyEnv(spaces.Dict(dict.fromkeys(("0", "1", "linear", "a/b c"), OBSERVATIONS["box"])), "box")
    assert_agrees(shaken(TRPO("MultiInputPolicy", env, seed=0)), path, batch(env))


class Attention(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 40)
        self.layer = th.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, entities):
        return self.layer(entities).flatten(1)


def test_a_transformer_exports(path):
    env = ToyEnv(spaces.Box(-1, 1, (5, 8)), "box")
    model = TRPO("MlpPolicy", env, policy_kwargs={"features_extractor_class": Attention}, seed=0)
    assert_agrees(shaken(model), path, batch(env))


def test_maskable_ppo_keeps_its_masks(path):
    export_onnx(shaken(MaskablePPO("MlpPolicy", Masked(), seed=0)), path)
    assert [each.name for each in session(path).get_inputs()] == ["obs", "action_masks"]
    assert not evaluate_constrained(path, Masked(), 3).costs["cost"].any()


@pytest.mark.parametrize("action", ["box", "discrete"])
def test_a_recurrent_policy_exports_with_its_state(action, path):
    options = {"lstm_hidden_size": 8, "n_lstm_layers": 2}
    model = shaken(RecurrentPPO("MlpLstmPolicy", ToyEnv(action=action), policy_kwargs=options, seed=0))
    envs = [Records(ToyEnv(action=action)) for _ in range(2)]
    for env, policy in zip(envs, (model, export_onnx(model, path)), strict=True):
        env.reset(seed=0)
        evaluate_constrained(policy, env, 3)
    np.testing.assert_allclose(envs[1].actions, envs[0].actions, atol=1e-5)
    assert [each.name for each in session(path).get_outputs()] == ["action", "next_state"]


def test_any_other_policy_with_a_state_is_refused(path):
    model = TRPO("MlpPolicy", ToyEnv())
    model.predict = lambda obs, **options: (model.policy.predict(obs, deterministic=True)[0], (np.zeros(1),))
    with pytest.raises(ValueError, match="has a state"):
        export_onnx(model, path)


def test_a_models_policy_exports_with_the_models_statistics(path):
    env = VecNormalize(make_vec_env(lambda: ToyEnv(FAR, "box"), 4, seed=0))
    env.reset()
    model = shaken(TRPO("MlpPolicy", env, seed=0))
    assert_agrees(model.policy, path, batch(ToyEnv(FAR)), env.normalize_obs)
    with pytest.warns(UserWarning, match="no VecNormalize statistics"):
        export_onnx(PPO("MlpPolicy", env).policy, path)


def test_each_run_of_a_stochastic_file_draws_its_own_samples(path):
    export_onnx(TRPO("MlpPolicy", ToyEnv(action="box")), path, deterministic=False)
    envs = [Records(ToyEnv(action="box")) for _ in range(2)]
    for env in envs:
        env.reset(seed=0)
        evaluate_constrained(path, env, 1)
    assert not np.allclose(envs[0].actions, envs[1].actions)


@pytest.mark.parametrize("vectorize", [lambda make: make(), lambda make: in_processes(make, 1)], ids=["here", "apart"])
def test_a_wrapper_that_the_file_leaves_out_is_named(vectorize, path):
    model = TRPO("MlpPolicy", vectorize(lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)))
    model.env.close()
    model.save(path.with_suffix(".zip"))
    with pytest.warns(UserWarning, match=r"leaves out RescaleAction\."):
        export_onnx(TRPO.load(path.with_suffix(".zip")), path)
    assert metadata(path)["wrappers_left_out"] == ["RescaleAction"]


def test_rl_zoos_time_limit_is_not_named_as_left_out(path):
    patches = pytest.importorskip("rl_zoo3.gym_patches")
    export_onnx(TRPO("MlpPolicy", patches.PatchedTimeLimit(ToyEnv(), 10)), path)
    assert metadata(path)["wrappers_left_out"] == []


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
