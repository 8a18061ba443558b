"""Whatever runs a model takes the actions of its `predict`."""

from itertools import product

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from sb3_trust import export_onnx
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.demos import record_demonstrations
from tests.contract.case import STEPS, for_cases
from tests.contract.toys import ToyEnv
from tests.deploy.toys import Records, shaken

pytestmark = [pytest.mark.usefixtures("quick_exports"), pytest.mark.filterwarnings("ignore::UserWarning")]

FAR = spaces.Box(100, 110, (3,), np.float32)


class Forbids(ToyEnv):
    def action_masks(self):
        return np.arange(3) != self.age % 3


def first_allowed(obs, action_masks):
    return action_masks.argmax()


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["plain", "normalised and masked"])
@for_cases()
def test_evaluation_recording_and_the_file_act_as_predict_does_live_and_reloaded(case, is_wrapped, tmp_path):
    is_masked = is_wrapped and case.takes("use_masking") and "discrete" in case.actions
    # Between them, the two runs of a case use its first and its last kind of action.
    action = "discrete" if is_masked else case.actions[0 if is_wrapped else -1]

    def make():
        return (Forbids if is_masked else ToyEnv)(FAR if is_wrapped else "box", action)

    env = make_vec_env(make, seed=0)
    if is_wrapped:
        env = VecNormalize(env, clip_obs=1.5)
        env.reset(), [env.step([env.action_space.sample()]) for _ in range(9)]
    options = {"use_masking": True} if is_masked else {}
    if case.imitates and is_masked:
        options["demonstrations"] = record_demonstrations(first_allowed, make(), 4)
        options |= {"expert": first_allowed} if case.takes("expert") else {}
    live = shaken(case.model(env, like=make(), **options).learn(STEPS // 2))
    live.save(tmp_path / "model")

    loaded = case.load(tmp_path / "model")
    # An export takes a second. The wrapped model is the one whose file has to bring more than its weights.
    path = export_onnx(loaded if is_wrapped else live, tmp_path / "policy")
    for run, policy in [
        *product((evaluate_constrained, record_demonstrations), (live, loaded)),
        (evaluate_constrained, path),
    ]:
        plant = Records(make())
        run(policy, plant, 6, deterministic=True)
        obs, masks = np.array(plant.observations), {"action_masks": np.array(plant.masks)} if is_masked else {}
        expected = live.predict(env.normalize_obs(obs) if is_wrapped else obs, deterministic=True, **masks)[0]
        assert np.ptp(expected, axis=0).any()
        np.testing.assert_allclose(plant.actions, expected, atol=1e-4)
