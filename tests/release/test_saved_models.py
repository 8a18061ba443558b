"""Models saved by a release load, act and train in every later one.

`python -m tests.release.test_saved_models` adds the models that the present format version lacks. Never replace one.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from sb3_trust.storage.models import FORMAT_VERSION
from tests.contract.case import STEPS, all_cases
from tests.contract.toys import differences, is_finite, state_of
from tests.offline.case import CASE as OFFLINE_CASE

SAVED = Path(__file__).with_name("saved")
OBSERVATIONS = 3 * np.sin(np.arange(120, dtype=np.float32) ** 2).reshape(40, 3)


def actions_of(model):
    return model.predict(OBSERVATIONS, deterministic=True)[0]


CASES = {case.name: case for case in [*all_cases(), OFFLINE_CASE]}


def test_each_algorithm_has_a_sample_in_the_present_format():
    assert {path.stem for path in SAVED.glob(f"format_{FORMAT_VERSION}/*.zip")} >= CASES.keys()


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("format_*/*.zip")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_released_model_loads_predicts_its_recorded_actions_and_trains_on(path):
    case = CASES[path.stem]
    model = case.load(path, case.env(), device="cpu")
    assert model.auto_scale == (path.parent.name != "format_1")
    assert actions_of(model) == pytest.approx(np.array(json.loads(path.with_suffix(".json").read_text())), abs=1e-5)
    before = state_of(model)
    after = state_of(model.learn(STEPS, reset_num_timesteps=False))
    assert model.num_timesteps >= 2 * STEPS
    assert differences(before, after) and is_finite(after)


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("format_*_buffers/*.pkl")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_released_replay_buffer_loads_whole_and_is_trained_on(path):
    case, recorded = CASES[path.stem], json.loads(path.with_suffix(".json").read_text())
    model = case.load(SAVED / path.parent.name.removesuffix("_buffers") / f"{path.stem}.zip", case.env(), device="cpu")
    model.load_replay_buffer(path)
    assert contents_of(model.replay_buffer) == pytest.approx(recorded)
    before = state_of(model)
    after = state_of(model.learn(STEPS, reset_num_timesteps=False))
    assert differences(before, after) and is_finite(after) and model.replay_buffer.size() > recorded["size"]


def contents_of(buffer):
    return {"size": int(buffer.size()), "reward_sum": float(buffer.rewards[: buffer.size()].sum())}


def save_missing():
    for case in CASES.values():
        path = SAVED / f"format_{FORMAT_VERSION}" / f"{case.name}.zip"
        if not path.exists():
            # Constant actions would also come from weights that had failed to load.
            models = (case.model(policy_kwargs={"net_arch": [8]}, device="cpu", seed=s).learn(STEPS) for s in range(20))
            model = next(model for model in models if len(np.unique(actions_of(model), axis=0)) > 1)
            model.save(path)
            path.with_suffix(".json").write_text(json.dumps(actions_of(model).tolist()) + "\n")
        path = SAVED / f"format_{FORMAT_VERSION}_buffers" / f"{case.name}.pkl"
        if case.replays and not path.exists():
            model = case.model(buffer_size=120, device="cpu").learn(STEPS)
            model.save_replay_buffer(path)
            path.with_suffix(".json").write_text(json.dumps(contents_of(model.replay_buffer)) + "\n")


if __name__ == "__main__":
    save_missing()
