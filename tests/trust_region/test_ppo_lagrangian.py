import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

from sb3_trust import PPOLagrangian
from tests.contract.toys import ToyEnv
from tests.trust_region.test_costs import reporting, small
from tests.trust_region.tools import History, collect, weights

pytestmark = pytest.mark.filterwarnings("ignore::sb3_trust.constraints.CostLimitWarning")


@pytest.mark.parametrize(
    ("action", "kwargs"),
    [("discrete", {"ent_coef": 0.1}), ("box", {"clip_range_vf": 0.01}), ("multi_discrete", {"target_kl": 1e-4})],
)
def test_within_its_limit_it_takes_the_steps_and_logs_the_figures_of_sb3s_ppo(action, kwargs):
    settings = {"n_steps": 32, "batch_size": 16, "n_epochs": 3, "learning_rate": 3e-3, "device": "cpu"}
    settings |= {"target_kl": None, **kwargs}
    env = make_vec_env(lambda: ToyEnv(action=action), 2)
    ours = collect(PPOLagrangian("MlpPolicy", env, cost_limit=np.inf, auto_scale=False, seed=0, **settings))
    theirs = PPO("MlpPolicy", env, **settings)
    theirs.policy.load_state_dict(ours.policy.state_dict())
    theirs.rollout_buffer, logs = ours.rollout_buffer, [History(ours), History(theirs)]
    for model in (ours, theirs):
        np.random.seed(0)
        model.train()
    assert th.allclose(weights(ours.policy), weights(theirs.policy), atol=1e-5)
    for key in theirs.logger.name_to_value:
        assert logs[0][key] == pytest.approx(logs[1][key], rel=1e-3, abs=1e-6), key


class Narrow(PPOLagrangian):
    def _loss(self, batch, masks):
        loss, figures = super()._loss(batch, masks)
        return loss + 100 * self.policy.log_std.sum(), figures


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_weights_follow_a_subclasss_loss(fast_path):
    def fall(algorithm):
        settings = {"n_steps": 64, "batch_size": 16, "target_kl": None, "fast_path": fast_path}
        model = algorithm("MlpPolicy", ToyEnv(action="box"), seed=0, **settings)
        before = model.policy.log_std.detach().clone()
        return (before - model.learn(64).policy.log_std).min() / model.learning_rate

    assert fall(Narrow) > 35 > fall(PPOLagrangian)  # of 40 steps of Adam


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        # An excess that lasts counts as 1, whatever its size.
        ({"pid_kp": 2.0, "pid_ki": 0.5}, [2.5, 3.0, 3.5]),
        ({"pid_kp": 0.0, "pid_kd": 1.0}, [0.05, 0.1, 0.15]),
    ],
)
def test_the_gains_act_on_the_logarithm_of_the_multiplier(gains, expected):
    model = small(PPOLagrangian, reporting(lambda env, step: {"cost": 1.0}), cost_limit=5, cost_margin=0.2, **gains)
    history = History(model)
    model.learn(96)
    assert np.log1p(history["constraint/cost_multiplier"]) == pytest.approx(expected)


@pytest.mark.parametrize("needed", [0.2, 20.0])
@pytest.mark.parametrize("offset", [0, 50], ids=["wide_range", "narrow_range"])
def test_by_default_the_multiplier_finds_its_size_whatever_the_costs_range(needed, offset):
    spent, env = 3.0, reporting(lambda env, step: {"cost": offset + spent}, length=1)
    model, multipliers, spending = small(PPOLagrangian, env, 2, cost_limit=offset + 1, cost_margin=0.0), [], []
    for _ in range(150):
        multipliers.append(collect(model)._multipliers()[0])
        # The policy lowers its cost for as long as the multiplier is above the one needed.
        spent *= np.exp(0.1 * np.tanh(np.log1p(needed) - np.log1p(multipliers[-1])))
        spending.append(spent)
    assert np.mean(spending[-30:]) == pytest.approx(1, abs=0.1)
    assert np.log1p(multipliers[-30:]).mean() == pytest.approx(np.log1p(needed), abs=0.3)
