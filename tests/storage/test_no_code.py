"""No file runs its code unless the caller allows it, and ordinary files need no such flag."""

import base64
import functools
import io
import json
import pickle
import zipfile
from collections import OrderedDict, deque
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_trust import SAC, TRPO, ACERTrust, DiscreteSAC, PPOLagrangian
from sb3_trust.storage import load_vec_normalize
from sb3_trust.storage.classes import NeedsCode
from sb3_trust.storage.unpickler import unpickle
from tests.contract.toys import ACTIONS, OBSERVATIONS, ToyEnv, differences, state_of

pytestmark = pytest.mark.short


class Touches:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def with_member(model, name, change):
    """The model's zip, with `change(bytes)` in the place of one member."""
    model.save(saved := io.BytesIO())
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(changed := io.BytesIO(), "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return changed


def with_attribute(model, name, value):
    """The model's zip with an attribute pickled as SB3 pickles it, functions included."""
    entry = {":serialized:": base64.b64encode(cloudpickle.dumps(value)).decode()}
    return with_member(model, "data", lambda data: json.dumps(json.loads(data) | {name: entry}))


@pytest.fixture(scope="module")
def model():
    return TRPO("MlpPolicy", ToyEnv(), n_steps=16, batch_size=16)


def test_an_attribute_that_would_create_a_file_is_refused_until_that_is_allowed(model, tmp_path):
    file = with_attribute(model, "note", Touches(mark := tmp_path / "mark"))
    with pytest.raises(ValueError, match=r"note holds .*custom_objects=.*allow_pickle=True"):
        TRPO.load(file)
    assert TRPO.load(file, custom_objects={"note": 3}).note == 3
    model.set_parameters(file)
    assert not mark.exists()
    TRPO.load(file, allow_pickle=True)
    assert mark.exists()


@pytest.mark.parametrize("as_zip", [True, False])
def test_weights_that_would_create_a_file_are_refused(model, as_zip, tmp_path):
    th.save(Touches(tmp_path / "mark"), weights := io.BytesIO(), _use_new_zipfile_serialization=as_zip)
    file = with_member(model, "policy.pth", lambda _: weights.getvalue())
    for read in (TRPO.load, model.set_parameters):
        with pytest.raises(ValueError, match=r"policy\.pth.*allow_pickle"):
            read(file)
    assert not list(tmp_path.iterdir())


def test_a_buffer_or_statistics_that_would_create_a_file_are_refused(tmp_path):
    file, env = io.BytesIO(pickle.dumps(Touches(tmp_path / "mark"))), make_vec_env(ToyEnv)
    readers = [algorithm("MlpPolicy", env, buffer_size=50).load_replay_buffer for algorithm in (DiscreteSAC, ACERTrust)]
    for read in (*readers, functools.partial(load_vec_normalize, venv=env)):
        with pytest.raises(ValueError, match="allow_pickle=True"):
            read(file)
    assert not list(tmp_path.iterdir())


def test_an_env_id_in_a_file_is_refused_because_it_can_name_a_module(model):
    file = with_member(model, "data", lambda data: json.dumps(json.loads(data) | {"env": "no_such_module:Env-v0"}))
    entry = {":serialized:": base64.b64encode(pickle.dumps("no_such_module:Env-v0")).decode()}
    pickled = with_member(model, "data", lambda data: json.dumps(json.loads(data) | {"env": entry}))
    for each in (file, pickled):
        with pytest.raises(ValueError, match="env holds the id"):
            TRPO.load(each)


def test_a_file_cannot_have_a_class_called_in_the_place_of_a_method(model):
    with pytest.raises(ValueError, match="replaces the method _set_plain_state"):
        TRPO.load(with_attribute(model, "_set_plain_state", nn.Identity))
    space = spaces.Discrete(2)
    space.contains = nn.Identity
    with pytest.raises(NeedsCode, match=r"Discrete\.contains"):
        unpickle(pickle.dumps(space))


@pytest.mark.parametrize(
    "value",
    [
        getattr,
        eval,
        lambda: 0,
        functools.partial(nn.ReLU),
        Path.touch,
        th.load,
        nn.Linear(1, 1),
        {"policy_class": nn.ReLU},
    ],
    ids=["getattr", "eval", "lambda", "partial", "method", "torch.load", "layer", "wrong kind"],
)
def test_nothing_that_builds_a_function_or_reaches_an_attribute_is_admitted(value):
    with pytest.raises(NeedsCode):
        unpickle(cloudpickle.dumps(value))


def test_a_pickle_cannot_change_a_class_that_it_names():
    with pytest.raises(pickle.UnpicklingError):
        unpickle(b"ctorch.nn.modules.activation\nReLU\n(N(Vmarked\nI1\ndtb.")
    assert not hasattr(nn.ReLU, "marked")


LEAVES = st.none() | st.integers() | st.text(max_size=3) | st.floats() | st.datetimes()
LEAVES |= arrays.arrays(
    arrays.scalar_dtypes().filter(lambda dtype: dtype.isnative), arrays.array_shapes(min_dims=0, max_side=2)
).flatmap(lambda array: st.sampled_from([array, array.T, array.ravel()[::2], array.ravel()[0]]))


@given(
    st.recursive(
        LEAVES,
        lambda inner: (
            st.lists(inner, max_size=2).flatmap(lambda items: st.sampled_from([items, tuple(items), deque(items, 5)]))
            | st.dictionaries(st.integers(), inner, max_size=2).flatmap(lambda d: st.sampled_from([d, OrderedDict(d)]))
        ),
    ),
    st.sampled_from([4, 5]),
)
def test_data_comes_back_as_pythons_own_unpickler_gives_it(value, protocol):
    pickled = pickle.dumps(value, protocol)
    assert repr(unpickle(pickled)) == repr(pickle.loads(pickled))


def test_spaces_come_back_with_their_random_state():
    space = spaces.Dict({**OBSERVATIONS, **{f"action {name}": each for name, each in ACTIONS.items()}}, seed=0)
    loaded = unpickle(pickle.dumps(space))
    assert loaded == space and np.array_equal(*(spaces.flatten(space, each.sample()) for each in (loaded, space)))


def extractor_class():
    class Squashing(BaseFeaturesExtractor):
        def __init__(self, space, activation):
            super().__init__(space, 4)
            self.layers = nn.Sequential(nn.Linear(3, 4), activation())

        def forward(self, obs):
            return self.layers(obs)

    return Squashing


@pytest.mark.filterwarnings("ignore::sb3_trust.CostLimitWarning")
def test_a_lambda_and_a_users_extractor_save_load_and_resume_with_no_flag():
    own = {"features_extractor_class": extractor_class(), "features_extractor_kwargs": {"activation": nn.ELU}}
    schedules = {"learning_rate": lambda left: 1e-3 * left**2, "clip_range": lambda left: 0.3 if left > 0.5 else 0.1}
    model = PPOLagrangian("MlpPolicy", ToyEnv(), n_steps=16, batch_size=16, policy_kwargs=own, **schedules).learn(16)
    model.save(file := io.BytesIO())
    loaded = PPOLagrangian.load(file, ToyEnv())
    assert type(loaded.policy.features_extractor) is own["features_extractor_class"]
    assert not differences(state_of(model), state_of(loaded))
    for left in (0, 0.1234, 0.5, 1):
        assert loaded.lr_schedule(left) == pytest.approx(1e-3 * left**2, rel=1e-4)
        assert loaded.clip_range(left) == schedules["clip_range"](left)
    assert differences(state_of(model), state_of(loaded.learn(64, reset_num_timesteps=False)))

    _namesake = extractor_class()
    with pytest.raises(ValueError, match="several classes of that name"):
        PPOLagrangian.load(file)


def test_a_released_file_with_a_users_function_opens_when_that_is_allowed(model):
    file = with_attribute(model, "learning_rate", lambda left: left / 8)
    with pytest.raises(ValueError, match=r"learning_rate holds the function .*<lambda>"):
        TRPO.load(file)
    assert TRPO.load(file, allow_pickle=True).lr_schedule(0.5) == 1 / 16


def test_sb3s_own_schedules_need_no_flag_although_its_oldest_release_makes_closures():
    # Saved by 0.2 on SB3 2.2.1, with learning_rate=get_linear_fn(1e-3, 1e-4, 0.5) and clip_range_vf=0.3.
    loaded = PPOLagrangian.load(Path(__file__).with_name("format_2_closures.zip"))
    assert [loaded.lr_schedule(left) for left in (1, 0.75, 0.2)] == pytest.approx([1e-3, 5.5e-4, 1e-4])
    assert loaded.clip_range_vf(0.4) == 0.3


def test_action_noise_a_hindsight_buffer_and_statistics_need_no_flag(tmp_path):
    env = make_vec_env(lambda: BitFlippingEnv(3, continuous=True), 2)
    hindsight = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    noise = OrnsteinUhlenbeckActionNoise(np.zeros(3), np.ones(3))
    normalizer = VecNormalize(env, norm_obs=False)
    model = SAC("MultiInputPolicy", normalizer, buffer_size=100, action_noise=noise, **hindsight).learn(50)
    model.save(tmp_path / "run")
    model.save_replay_buffer(tmp_path / "run")
    normalizer.save(tmp_path / "statistics.pkl")
    loaded = SAC.load(tmp_path / "run", load_vec_normalize(tmp_path / "statistics.pkl", env))
    loaded.load_replay_buffer(tmp_path / "run")
    assert repr(loaded.action_noise) == repr(model.action_noise)
    assert repr(loaded.replay_buffer.infos.tolist()) == repr(model.replay_buffer.infos.tolist())
    assert loaded.get_vec_normalize_env().ret_rms.var == normalizer.ret_rms.var != 1
