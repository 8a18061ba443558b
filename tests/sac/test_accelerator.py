"""The accelerator gives the losses and the gradients that autograd does, and stands aside when it cannot."""

import pytest
import torch as th
from stable_baselines3.sac.policies import SACPolicy as StockPolicy
from torch import nn

from sb3_trust.sac import SAC, SACLagrangian
from tests.contract.toys import ToyEnv
from tests.sac.contract_cases import SMALL

pytestmark = pytest.mark.filterwarnings("ignore::sb3_trust.constraints.CostLimitWarning")

CASES = {
    "plain": (SAC, {}, {}),
    "minimum": (SAC, {}, {"critic_reduction": "min", "policy_kwargs": {"n_critics": 3}}),
    "tanh": (SAC, {}, {"policy_kwargs": {"activation_fn": nn.Tanh, "layer_norm": False, "net_arch": [5, 1, 4]}}),
    "shared extractor": (SAC, {}, {"policy_kwargs": {"share_features_extractor": True}}),
    "dict observations": (SAC, {"observation": "dict"}, {}),
    "discrete observations": (SAC, {"observation": "discrete"}, {}),
    "actions with two axes": (SAC, {"action": "box_2d"}, {}),
    "cloning": (SAC, {}, {"cloning_weight": 2.0}),
    "costs": (SACLagrangian, {}, {}),
    "costs and minimum": (SACLagrangian, {}, {"critic_reduction": "min"}),
}


def trained(algorithm=SAC, spaces=None, arguments=None, policy=None):
    env = ToyEnv(**{"action": "box", "terminates": True} | (spaces or {}))
    policy = policy or ("MultiInputPolicy" if (spaces or {}).get("observation") == "dict" else "MlpPolicy")
    return algorithm(policy, env, seed=0, device="cpu", **SMALL, **(arguments or {})).learn(48)


class Recorder:
    """Stands in for a `Descent`, and takes no step."""

    def __init__(self, network):
        self.weights = list(network.parameters())

    def __call__(self, loss, name):
        self.gradients = th.autograd.grad(loss, self.weights)
        return loss.item()

    def along_gradients(self, loss, name):
        self.gradients = [weight.grad for weight in self.weights]
        return loss


def update(model, batch):
    th.manual_seed(1)
    critics, actor = Recorder(model.critic), Recorder(model.actor)
    with th.no_grad():
        targets = model._critic_targets(batch)
    losses = model._step_critics(batch, targets, critics), *model._step_actor(batch, actor)
    return targets, losses, critics.gradients, actor.gradients


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_autograd(case):
    model = trained(*CASES[case])
    with th.no_grad():
        for weight in model.policy.parameters():
            weight += 0.1 * th.randn_like(weight)
    batch = model.replay_buffer.sample(30)._replace(n_demonstrated=7)
    expected = update(model, batch)
    model._accelerator = model._present_accelerator()
    assert model._accelerator is not None
    th.testing.assert_close(update(model, batch), expected, rtol=1e-3, atol=1e-5)


def test_a_log_std_beyond_its_bound_gets_no_gradient():
    model = trained()
    model.actor.log_std.bias.data[0] = -100
    model._accelerator = model._present_accelerator()
    update(model, model.replay_buffer.sample(30))
    assert (model.actor.log_std.bias.grad == 0).tolist() == [True] + [False] * (model.action_space.shape[0] - 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "fast_path", False),
        lambda model: setattr(model, "_actor_loss", lambda batch, choice: choice.log_prob.mean()),
        lambda model: setattr(model.actor, "get_action_dist_params", model.actor.get_action_dist_params),
        lambda model: setattr(model.critic, "values", model.critic.values),
        lambda model: model.critic_target.stack.register_forward_hook(lambda *_: None),
        lambda model: model.critic.stack.weights[0].register_hook(lambda gradient: gradient),
        lambda model: model.critic.stack.activations.__setitem__(0, nn.ELU()),
        lambda model: model.actor.latent_pi.append(nn.Dropout()),
        lambda model: model.policy.double(),
    ],
)
def test_it_is_dropped_once_anything_is_not_stock(change):
    model = trained()
    model._accelerator = accelerator = model._present_accelerator()
    assert accelerator is not None and model._present_accelerator() is accelerator
    change(model)
    assert model._present_accelerator() is None


@pytest.mark.parametrize(
    "options",
    [
        {"policy": StockPolicy},
        {"arguments": {"use_sde": True}},
        {"arguments": {"policy_kwargs": {"net_arch": []}}},
        {"algorithm": SACLagrangian, "spaces": {"action": "discrete"}},
    ],
)
def test_other_networks_train_without_it(options):
    model = trained(**options)
    assert model._n_updates > 0 and model._present_accelerator() is None
