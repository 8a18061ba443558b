"""History, Shield and Residual."""

import itertools
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_trust import BC, CPO, SAC, TRPO, certify, export_onnx
from sb3_trust.common.evaluation import evaluate_constrained
from sb3_trust.demos import load_demonstrations, record_demonstrations
from sb3_trust.demos.expert import ExpertSteps
from sb3_trust.envs import EpisodeBudget, History, Residual, Shield
from tests.contract.toys import ACTIONS, OBSERVATIONS, ToyEnv
from tests.core.test_last_step import in_processes
from tests.deploy.toys import Records, session, shaken

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Counter(gym.Env):
    """Counts from 10 in an array that it reuses, and keeps the actions that it was given."""

    observation_space, action_space = spaces.Box(0, 99, (1,)), spaces.Box(-8, 8, (1,))

    def __init__(self):
        self.obs, self.actions = np.zeros(1, np.float32), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 10
        return self.obs, {}

    def step(self, action):
        self.actions.append(float(action[0]))
        self.obs += 1
        return self.obs, float(action[0]), False, bool(self.obs[0] == 14), {"cost": 0.0}


class Integrator:
    """Adds up its observations since the reset."""

    def __init__(self, read=lambda obs: obs[:1], shape=(1,)):
        self.read, self.shape, self.total = read, shape, 0.0

    def reset(self):
        self.total = 0.0

    def __call__(self, obs):
        self.total += 0.1 * float(np.ravel(self.read(obs))[0])
        return np.full(self.shape, self.total)


def play(env, *actions):
    return [env.reset()[0].tolist(), *(env.step(np.float32([action]))[0].tolist() for action in actions)]


def test_history_shows_the_last_observations_and_actions_and_forgets_them_at_a_reset():
    env = History(Counter(), lags=2)
    expected = [[10, 10, 0, 10, 0, 0], [11, 10, 1, 10, 0, 1], [12, 11, 2, 10, 1, 1], [13, 12, 3, 11, 2, 1]]
    assert play(env, 1, 2, 3) == play(env, 1, 2, 3) == expected


def test_a_shield_clips_to_its_bounds_and_its_rate_and_the_bounds_win():
    env = Shield(Counter(), lambda obs: (-6, 5) if obs[0] < 12 else (-np.inf, -4), max_change=2)
    assert play(env, 7, -8, 0, -5) == [[10, -6, 5], [11, 3, 5], [12, -4, -4], [13, -6, -4], [14, -7, -4]]
    assert env.unwrapped.actions == [5, 3, -4, -5]
    env.reset()
    infos = [env.step([action])[4] for action in (-6, -5, 0, -4)]
    assert [info["shielded"] for info in infos] == [0, 0, 1, 0] and infos[-1]["shield_rate"] == 0.25


def test_the_share_of_changed_actions_is_logged():
    model = TRPO("MlpPolicy", Shield(Counter(), lambda obs: (-8, 8) if obs[0] > 10 else (7.9, 7.9)), n_steps=8)
    model.set_logger(logger := Logger(None, []))
    logger.dump = lambda step: None
    model.learn(8)
    assert logger.name_to_value["rollout/shield_rate"] == 0.25


@pytest.mark.parametrize("bounds", [(np.nan, 1), (2, 1), (9, 10)], ids=["NaN", "crossed", "outside"])
def test_bounds_that_leave_no_action_stop_the_plant_unless_its_episode_is_over(bounds):
    env = Shield(Counter(), lambda obs: bounds if obs[0] == 11 else (0, 1))
    with pytest.raises(ValueError, match="leave no action"):
        play(env, 0, 0)
    assert env.unwrapped.actions == [0]
    assert len(play(Shield(Counter(), lambda obs: bounds if obs[0] == 14 else (0, 1)), 0, 0, 0, 0)) == 5


def test_a_residual_acts_beside_its_own_copy_of_the_controller_which_is_reset():
    controller = Integrator()
    first, second = (Residual(Counter(), controller, max_deviation=4) for _ in range(2))
    for env in (first, second, first):
        env.reset()
    for action in (0, -0.5, 9, 1):
        first.step([action]), second.step([0])
    assert first.unwrapped.actions == pytest.approx([1, 0.1, 7.3, 8]) and controller.total == 0
    assert second.unwrapped.actions == pytest.approx([1, 2.1, 3.3, 4.6])


def test_a_controller_with_no_reset_starts_each_episode_as_it_was_given_or_is_named(recwarn):
    class CannotReset(Integrator):
        reset = None

    env = Residual(Counter(), CannotReset(), max_deviation=4)
    assert play(env, 0, 0) == play(env, 0, 0) == play(env, 0, 0)
    hidden, seen = Integrator(), []
    env = Residual(Counter(), lambda obs: seen.append(obs) or 1, max_deviation=4)
    assert play(env, 0, 0) == play(env, 0, 0) and not recwarn.list
    env = Residual(Counter(), lambda obs: hidden(obs), max_deviation=4)
    with pytest.warns(UserWarning, match="remembers its 'hidden'"):
        play(env, 0, 0), play(env, 0, 0)


def test_a_controller_that_is_the_envs_own_method_keeps_its_env():
    class OffersRule(Counter):
        def rule(self, obs):
            return self.obs - 10

    plant = OffersRule()
    play(Residual(plant, plant.rule, 1), 0, 0, 0)
    assert plant.actions == [0, 1, 2]


def wrapped(plant, order, read=lambda obs: obs[0]):
    """The plant under the wrappers whose initials are given, the innermost first."""
    shape = plant.action_space.shape

    def bounds(obs):
        return float(np.ravel(read(obs))[0]) / 3 - 0.6, 0.45

    wrap = {
        "H": lambda env: History(env, 2),
        "S": lambda env: Shield(env, bounds, 0.2),
        "R": lambda env: Residual(env, Integrator(read, shape), 0.5),
    }
    for initial in order:
        plant = gym.wrappers.TimeLimit(wrap[initial](plant), 99)
    return plant


def test_the_plant_takes_the_same_actions_in_any_order():
    taken = []
    for order in itertools.permutations("HSR"):
        env = wrapped(plant := Records(ToyEnv(action="box_2d")), order)
        env.reset(seed=0), env.action_space.seed(0)
        assert all(env.step(env.action_space.sample())[0] in env.observation_space for _ in range(7))
        taken.append(plant.actions)
    assert all(np.array_equal(each, taken[0]) for each in taken)


@pytest.mark.parametrize(("observation", "action"), list(zip(OBSERVATIONS, itertools.cycle(ACTIONS))))
def test_each_kind_of_space_is_served_or_refused_with_the_alternative(observation, action):
    check_env(wrapped(ToyEnv(observation, "box"), "SR", lambda obs: 0), skip_render_check=True)
    if "image" in observation:
        with pytest.raises(ValueError, match="VecFrameStack"):
            History(ToyEnv(observation, action))
    else:
        check_env(History(ToyEnv(observation, action)), skip_render_check=True)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda: Shield(ToyEnv(), max_change=1), "action masks"),
        (lambda: Residual(ToyEnv(), Integrator(), 1), "action masks"),
        (lambda: History(Counter(), 0), "lags must be"),
        (lambda: Shield(Counter()), "needs a rule"),
        (lambda: Shield(Counter(), max_change=-1), "max_change must be"),
        (lambda: Residual(Counter(), Integrator(), [1, 2]), "max_deviation must be"),
        (lambda: Residual(Counter(), "nowhere.pid", 1), "cannot be imported"),
        (lambda: Residual(Counter(), lambda obs: np.nan, 1).reset(), "not one action"),
        (lambda: Shield(Counter(), lambda obs: 3).reset(), r"must return \(low, high\)"),
        (lambda: play(Shield(Counter(), max_change=1), np.nan), "not one action"),
        (lambda: History(History(Counter())), "already has a History"),
        (lambda: History(EpisodeBudget(Shield(Counter(), max_change=1), 1)), "EpisodeBudget.*beneath both"),
    ],
)
def test_a_mistake_is_named(wrap, message):
    with pytest.raises(ValueError, match=message):
        wrap()


class Guarded(ToyEnv):
    """Fails on any action that breaks a rule, by however little. Its bounds move with its observation."""

    def __init__(self, width, rate):
        super().__init__(action=spaces.Box(-30, 70, (2,)))
        self.width, self.rate = width, rate

    def bounds(self, obs):
        middle = 20.1 + 17.3 * obs[:2].astype(float)
        return middle - self.width, middle + self.width

    def reset(self, **options):
        self.before = None
        return super().reset(**options)

    def step(self, action):
        low, high = self.bounds(self.obs)
        assert (low <= action).all() and (action <= high).all()
        if self.before is not None:
            # Only a bound may force a larger change, and then no larger than it must.
            is_forced = np.isclose(action, np.clip(self.before, low, high), rtol=1e-6)
            assert ((np.abs(action - self.before) <= self.rate) | is_forced).all()
        self.before = action
        return super().step(action)


def shielded(width, rate):
    plant = Guarded(width, rate)
    return Shield(plant, plant.bounds, rate)


WIDTHS, RATES = st.floats(1e-3, 60), st.floats(0, 30)


@given(WIDTHS, RATES, st.integers(0, 999))
def test_no_action_breaks_a_rule(width, rate, seed):
    env, rng = shielded(width, rate), np.random.default_rng(seed)
    env.reset(seed=seed)
    for _ in range(30):
        env.step(rng.normal(20, 100, 2))
    assert env.unwrapped.total_steps == 30


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, {"n_steps": 32}), (CPO, {"n_steps": 32}), (SAC, {"learning_starts": 20, "buffer_size": 99})],
)
@settings(max_examples=2, phases=[Phase.generate])
@given(WIDTHS, RATES)
def test_no_step_of_training_evaluation_or_the_file_breaks_a_rule(
    quick_exports, tmp_path, algorithm, options, width, rate
):
    env = shielded(width, rate)
    algorithm("MlpPolicy", env, seed=0, **options).learn(64).save(tmp_path / "model")
    model = shaken(algorithm.load(tmp_path / "model"))
    before = env.unwrapped.total_steps
    for policy in (model, export_onnx(model, tmp_path / "policy", deterministic=False)):
        evaluate_constrained(policy, env, 5, deterministic=False)
    assert before >= 64 and env.unwrapped.total_steps == before + 70


@pytest.mark.parametrize(
    ("order", "observation", "action"),
    [
        *[(order, "box", "box") for order in ("H", "S", "R", "SRH", "RSH")],
        ("HRS", "dict", "box_2d"),
        ("SRH", "box_2d_float64", "box"),
        ("H", "multi_discrete", "discrete"),
        ("RS", "image", "box"),
    ],
)
def test_a_reloaded_models_file_acts_on_the_bare_plant_as_the_model_does_on_the_wrapped_one(
    quick_exports, tmp_path, order, observation, action
):
    def read(obs):
        return np.tanh(np.ravel(obs["position"] if observation == "dict" else obs)[0].astype(float))

    def make(plant=None):
        return wrapped(plant or ToyEnv(observation, action), order, read)

    env = make_vec_env(make, 4, seed=0)
    if len(order) == 3 and observation != "dict":
        env = VecNormalize(env)
        env.reset(), [env.step([env.action_space.sample() for _ in range(4)]) for _ in range(9)]
    policy = "MultiInputPolicy" if observation in ("dict", "image") else "MlpPolicy"
    shaken(TRPO(policy, env, seed=0)).save(tmp_path / "model")
    model, plant = TRPO.load(tmp_path / "model"), Records(ToyEnv(observation, action))
    report = certify(model, make(plant), 3, cost_limit=99, max_cost=99)
    file = session(export_onnx(model, tmp_path / "policy", certificate=report))

    inputs = {each.name: each.shape for each in file.get_inputs()}
    controller, shape = Integrator(read, plant.action_space.shape), (1, *plant.action_space.shape)
    for step, (obs, expected) in enumerate(zip(plant.observations, plant.actions, strict=True)):
        if step % 7 == 0:
            controller.reset()
            state = np.zeros((1, inputs.get("state", [0, 0])[1]), np.float32)
        feed = {key: np.asarray(part)[None] for key, part in (obs if observation == "dict" else {"obs": obs}).items()}
        given = {"state": state, "low": read(obs) / 3 - 0.6, "high": 0.45, "base_action": controller(obs)}
        feed |= {name: np.full(shape, given[name], np.float32) for name in given if name in inputs and name != "state"}
        action_taken, *rest = file.run(None, feed | ({"state": state} if "state" in inputs else {}))
        state = rest[0] if rest else state
        np.testing.assert_allclose(action_taken[0], expected, atol=1e-4)
    again = certify(tmp_path / "policy.onnx", make(), 3, seed=report.seed)
    np.testing.assert_allclose(again.episodes.rewards, report.episodes.rewards, atol=1e-3)


def test_a_baseline_acts_on_the_plant_itself_unless_it_was_trained_with_the_wrappers():
    def make():
        return History(Shield(Residual(Counter(), lambda obs: 1, 1), lambda obs: (0, 1.5)))

    def baseline(obs):
        assert obs.shape == (1,)
        return obs - 15

    bare, model = (TRPO("MlpPolicy", env) for env in (Counter(), make()))
    bare.policy.action_net.weight.data[:], bare.policy.action_net.bias.data[:] = 0, 7
    with closing(in_processes(make, 2)) as env:
        reports = [certify(model, env, 4, cost_limit=1, baseline=each) for each in (baseline, bare, model)]
        assert [report.baseline.rewards[0] for report in reports[:2]] == [-14, 28] and reports[2].gain == 0
        assert evaluate_constrained(lambda obs: 1, env, 1).rewards == [6]


def test_a_model_is_not_run_or_certified_without_its_own_wrappers(quick_exports, tmp_path):
    model = CPO("MlpPolicy", Shield(Counter(), lambda obs: (0, 1), max_change=1), cost_limit=1)
    with pytest.raises(ValueError, match="Wrap the env as in training"):
        certify(model, Counter())
    with pytest.raises(ValueError, match=r"trained under Shield.*max_change=\[1.\]"):
        certify(model, Shield(Counter(), lambda obs: (0, 1), max_change=0.1))
    with pytest.raises(ValueError, match=r"needs an env with Shield\(bounds"):
        certify(export_onnx(model, tmp_path / "policy"), Counter())
    with pytest.raises(ValueError, match="leave no action"):
        certify(tmp_path / "policy.onnx", Shield(Counter(), lambda obs: (1, 0), max_change=1))
    with pytest.raises(ValueError, match="Put that wrapper beneath"):
        export_onnx(CPO("MlpPolicy", EpisodeBudget(Shield(Counter(), max_change=1), 1)), tmp_path / "policy")


def test_demonstrations_of_the_bare_plant_are_shown_as_the_wrapped_one_would_have_shown_them():
    def make():
        return History(Shield(Residual(Counter(), Integrator(), 4), max_change=3))

    env = make()
    seen = play(env, 0.5, 0.25, -0.25, 0)
    bare = load_demonstrations([{"obs": np.c_[10:15], "acts": np.c_[env.unwrapped.actions]}] * 2)
    with closing(in_processes(make, 1)) as others:
        steps = ExpertSteps(bare, others)
    np.testing.assert_allclose(steps.observations(np.arange(4, 8)), seen[:4], atol=1e-6)
    np.testing.assert_allclose(steps.next_observations(np.arange(4)), seen[1:], atol=1e-6)
    np.testing.assert_allclose(steps.actions.ravel(), [0.5, 0.25, -0.25, 0] * 2, atol=1e-6)
    with pytest.warns(UserWarning, match="In 6 of 8 steps"):
        ExpertSteps(bare, DummyVecEnv([lambda: Residual(Counter(), Integrator(), 0.5)]))


def test_a_clone_on_the_wrapped_plant_learns_a_controller_with_a_memory_from_the_bare_one():
    class Lagging:
        before = None

        def reset(self):
            self.before = None

        def __call__(self, obs):
            action, self.before = (obs if self.before is None else self.before)[:1], obs
            return action

    def plant():
        return ToyEnv(action=spaces.Box(-1, 1, (1,)))

    clone = BC("MlpPolicy", History(plant(), 1), record_demonstrations(Lagging(), plant(), 40, seed=0), seed=0)
    evaluate_constrained(clone.learn(20_000), History(env := Records(plant()), 1), 1)
    np.testing.assert_allclose(np.ravel(env.actions[1:]), np.array(env.observations)[:-1, 0], atol=0.15)


@pytest.mark.parametrize("name", ["Inventory", "Heating"])
def test_a_shipped_plant_renders_as_sb3_asks_it_to(name, recwarn):
    env = CPO("MlpPolicy", f"sb3_trust/{name}-v0").get_env()
    env.reset()
    assert len(np.unique(env.render())) > 2 and not recwarn.list
