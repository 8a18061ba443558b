"""A policy that was trained under VecNormalize never meets raw observations."""

import io
from pathlib import Path

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_trust import TRPO, PPOLagrangian
from sb3_trust.units.inputs import inputs_of
from tests.contract.case import for_cases
from tests.contract.toys import ToyEnv


def known_to(model):
    normalizer = model.get_vec_normalize_env()
    return [*normalizer.obs_rms.mean, *normalizer.obs_rms.var, normalizer.obs_rms.count, normalizer.ret_rms.var]


@for_cases(lambda case: case.name in ("TRPO", "DiscreteSAC", "DistralSoftQ", "GAIL"))
def test_the_statistics_go_with_the_model_to_a_bare_env_or_a_new_wrapper(case):
    model = case.model(VecNormalize(make_vec_env(case.env), clip_obs=3)).learn(32)
    known, file = known_to(model), io.BytesIO()
    model.save(file)
    case.load(file).save(again := io.BytesIO())
    later = case.load(again)
    later.set_env(case.env())
    model.set_env(case.env())
    loaded = case.load(file, case.env())
    for each in (model, later, loaded, case.load(file, VecNormalize(make_vec_env(case.env)))):
        assert known_to(each) == known and each.get_vec_normalize_env().clip_obs == 3
    assert loaded.learn(32, reset_num_timesteps=False).get_vec_normalize_env().obs_rms.count > known[-2]


def test_statistics_that_the_env_brings_are_left_alone():
    TRPO("MlpPolicy", VecNormalize(make_vec_env(ToyEnv)), n_steps=16, batch_size=16).learn(16).save(
        file := io.BytesIO()
    )
    env = VecNormalize(make_vec_env(ToyEnv))
    env.obs_rms.update(np.full((9, 3), 7.0))
    assert TRPO.load(file, env).get_vec_normalize_env().obs_rms.mean == pytest.approx(7, abs=1e-3)


def test_statistics_from_under_a_frame_stack_are_asked_for():
    TRPO("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env(ToyEnv)), 2)).save(file := io.BytesIO())
    with pytest.raises(ValueError, match="under a VecNormalize inside another wrapper"):
        TRPO.load(file, VecFrameStack(make_vec_env(ToyEnv), 2))


def test_a_file_of_format_2_keeps_the_statistics_that_it_has():
    path = Path(__file__).parents[1] / "storage" / "format_2_closures.zip"
    recorded, model = inputs_of(PPOLagrangian.load(path)), PPOLagrangian.load(path)
    model.set_env(ToyEnv(model.observation_space, model.action_space))
    raw = np.array([model.observation_space.sample() for _ in range(5)])
    assert model.get_vec_normalize_env().normalize_obs(raw) == pytest.approx(recorded.normalize(raw))
    assert not np.allclose(recorded.normalize(raw), raw)
