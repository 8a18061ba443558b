"""Functions and classes among the hyperparameters."""

import gc
import json
import runpy
from pathlib import Path

import pytest
from gymnasium.wrappers import TimeLimit
from rl_zoo3.utils import get_wrapper_class

from sb3_trust.zoo.reports.results import read_groups
from sb3_trust.zoo.run.saved_run import SavedRun, run_parser
from sb3_trust.zoo.run.user_code import code_digests
from tests.zoo.commands import enjoy, printed, train
from tests.zoo.envs import CHOICE, LENGTH

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG = """
import functools
import numpy as np
from stable_baselines3.common.policies import ActorCriticPolicy

WEIGHTS = np.array([1.0, 1.0])
UNUSED = 1

def helper(action):
    return WEIGHTS[action] * (action in {0, 1, "any"})

def costs(scale):
    return lambda obs, action, next_obs, info, offset=0: scale * helper(int(action)) + offset

def rate(start, progress):
    return start * (1 + progress)

class Policy(ActorCriticPolicy):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, net_arch=[5], **kwargs)

hyperparams = {"default": dict(
    policy=Policy, n_timesteps=64, n_steps=64, batch_size=64, cost_limit=1, learning_rate=functools.partial(rate, 1e-3),
    env_wrapper=[{"sb3_trust.envs.CostFunction": {"fn": costs(2)}}],
)}
"""


def digests(text):
    Path("config.py").write_text(text)
    return code_digests(runpy.run_path("config.py")["hyperparams"]["default"])


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("costs(2)", "costs(3)", {"env_wrapper"}),
        ("offset=0", "offset=1", {"env_wrapper"}),
        ("+ offset", "- offset", {"env_wrapper"}),
        ("WEIGHTS[action] *", "WEIGHTS[action] +", {"env_wrapper"}),
        ("[1.0, 1.0]", "[1.0, 2.0]", {"env_wrapper"}),
        ("rate, 1e-3", "rate, 2e-3", {"learning_rate"}),
        ("[5]", "[6]", {"policy"}),
        ("UNUSED = 1", "# A comment\n\nUNUSED = 2", set()),
    ],
)
def test_a_digest_changes_exactly_when_the_code_under_its_key_does(old, new, changed):
    before, after = digests(CONFIG), digests(CONFIG.replace(old, new))
    assert before.keys() == {"policy", "learning_rate", "env_wrapper"}
    assert {key for key in before if before[key] != after[key]} == changed


def test_a_function_that_a_library_makes_counts_by_what_it_captured():
    wrappers = [get_wrapper_class({"env_wrapper": [{TimeLimit: {"max_episode_steps": steps}}]}) for steps in (1, 2)]
    first, second = (code_digests({"fn": wrapper, "class": TimeLimit}) for wrapper in wrappers)
    assert first.keys() == {"fn"} and first != second


def test_a_run_with_a_schedule_a_policy_class_and_a_lambda_trains_and_replays_without_its_file(capsys):
    Path("config.py").write_text(CONFIG)
    folder = train("cpo", CHOICE, "-conf", "config.py", "--eval-freq", "-1")
    Path("config.py").unlink()
    gc.collect()  # the file's class is gone, as it is in a new process
    model = SavedRun.open(run_parser("enjoy", None).parse([str(folder)])).policy
    assert model.policy.net_arch == [5] and model.lr_schedule(0.5) == pytest.approx(1.5e-3)
    assert printed("cost", enjoy(capsys, "cpo", CHOICE, "-n", str(LENGTH))) == [2 * LENGTH]


def test_a_changed_function_makes_another_run(planned):
    flags = ["-conf", "config.py", "--eval-freq", "-1"]
    sweep = ["--algo", "cpo", "--env", CHOICE, *flags, "--seeds", "1"]
    Path("config.py").write_text(CONFIG)
    first = train("cpo", CHOICE, *flags)
    assert planned(*sweep) == 0
    Path("config.py").write_text(CONFIG.replace("costs(2)", "costs(0)"))
    assert planned(*sweep) == 1
    second = train("cpo", CHOICE, *flags, "--seed", "2")
    groups = read_groups(Path("logs"))
    assert [group.runs[0].final("costs_cost") for group in groups] == [2 * LENGTH, 0]
    assert all(group.label.startswith("cpo (env_wrapper=code ") for group in groups)

    # As release 0.1 wrote it.
    record = json.loads((first / "run.json").read_text())
    del record["code"], record["verdict"]
    (first / "run.json").write_text(json.dumps(record))
    assert planned(*sweep) == 1
    assert len(read_groups(second.parent)) == 2
