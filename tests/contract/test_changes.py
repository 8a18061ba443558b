"""Whatever a user does to the modules or the optimizer has the same effect on both paths, and a model can be copied."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch as th
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from tests.contract.case import STEPS, for_cases, for_grid
from tests.contract.toys import EachStep, acting_heads, acting_network, differences, is_finite, state_of


def optimizers_of(model):
    """Each of the policy's optimizers, with the module that holds it."""
    owners = [
        module for module in model.policy.modules() if isinstance(vars(module).get("optimizer"), th.optim.Optimizer)
    ]
    assert owners
    return [(owner, owner.optimizer) for owner in owners]


def trained(model):
    return [
        weight
        for _, optimizer in optimizers_of(model)
        for group in optimizer.param_groups
        for weight in group["params"]
    ]


def replace_optimizers(model, make=None):
    """Follow the policy's new parameters, as a user must after replacing them."""
    for owner, optimizer in optimizers_of(model):
        weights = [weight for weight in owner.parameters() if weight.requires_grad]
        owner.optimizer = make(weights) if make else type(optimizer)(weights, lr=optimizer.param_groups[0]["lr"])


def freeze_first_layers(model):
    for weight in trained(model):
        if weight.ndim > 1 and 3 in weight.shape[-2:] and all(weight is not head for head in acting_heads(model)):
            weight.requires_grad_(False)


def mask_every_second_gradient(model):
    for weight in trained(model)[::2]:
        weight.register_hook(th.zeros_like)


def move_storage(model):
    weights = list(model.policy.parameters())
    vector_to_parameters(parameters_to_vector(weights).detach().clone(), weights)


def transpose_memory(model):
    for weight in trained(model):
        if weight.ndim > 1:
            weight.data = weight.data.mT.contiguous().mT


def assign_new_parameters(model):
    state = {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}
    model.policy.load_state_dict(state, assign=True)
    replace_optimizers(model)


def decay_weights(model):
    replace_optimizers(model, lambda weights: th.optim.AdamW(weights, weight_decay=20))


def erase_gradients_before_each_step(model):
    for _, optimizer in optimizers_of(model):
        optimizer.state.clear()
        optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad())


def double_the_outputs(model):
    acting_network(model).register_forward_hook(lambda module, inputs, output: 2 * output)


CHANGES = [
    freeze_first_layers,
    mask_every_second_gradient,
    move_storage,
    transpose_memory,
    assign_new_parameters,
    decay_weights,
    erase_gradients_before_each_step,
    double_the_outputs,
]


@pytest.fixture
def same_draws(monkeypatch):
    """Both paths act through torch, and so draw the same random numbers. The next test is about acting."""
    monkeypatch.setattr("sb3_trust.core.acting.actor_layers", lambda policy: None)


@for_grid("change", CHANGES, lambda case: case.takes("fast_path"))
def test_a_change_in_a_callback_has_the_same_effect_on_both_paths(case, change, same_draws):
    def movements(fast_path):
        model, before = case.model(fast_path=fast_path, device="cpu"), {}

        def change_once(step):
            if not before and model.num_timesteps > 2 * STEPS // 3:
                change(model)
                before.update(copy.deepcopy(model.policy.state_dict()))

        model.learn(4 * STEPS // 3, callback=EachStep(change_once))
        return {name: tensor - before[name] for name, tensor in model.policy.state_dict().items()}

    fast, plain = movements(True), movements(False)
    # ACER's last bias cancels in its duelling critic. Its gradient is rounding noise, which Adam magnifies.
    plain.pop("advantage_net.4.bias", None)
    for name, moved in plain.items():
        assert fast[name].any() == moved.any(), name
        assert (fast[name] - moved).norm() <= 0.1 * moved.norm() + 1e-5, name


def by_new_storage(model, bias):
    head = acting_heads(model)[1]
    head.data = bias.expand_as(head).clone()


def in_place(model, bias):
    acting_heads(model)[1].data.copy_(bias)


def by_assignment(model, bias):
    head = acting_heads(model)[1]
    state = {name: bias.expand_as(p).clone() for name, p in model.policy.named_parameters() if p is head}
    model.policy.load_state_dict(state, strict=False, assign=True)


def by_hook(model, bias):
    acting_network(model).register_forward_hook(lambda module, inputs, output: output + bias[-output.shape[-1] :])


@for_grid("push", [by_new_storage, in_place, by_assignment, by_hook], lambda case: case.steps_env)
def test_the_next_step_acts_on_a_change_in_a_callback(case, push):
    """A huge bias on the last output makes the last action, or the upper bound of its last axis, certain."""
    model, last = case.model(learning_rate=0.0, device="cpu"), []

    def change_once(step):
        last.append(np.ravel(step.locals.get("clipped_actions", step.locals["actions"]))[-1])
        if step.n_calls == 66:
            bias = th.zeros(acting_heads(model)[1].shape[-1])
            bias[-1] = 1e3
            push(model, bias)
        return step.n_calls < 78

    model.learn(2 * STEPS, callback=EachStep(change_once))
    space = model.action_space
    highest = space.n - 1 if hasattr(space, "n") else space.high.flat[-1]
    assert last[66:] == pytest.approx([highest] * 12) and last[54:66] != pytest.approx([highest] * 12)


@for_cases()
def test_weights_whose_gradient_is_masked_before_training_stay_as_they_are(case):
    model = case.model()
    weights = trained(model)
    for weight in weights:
        weight.register_hook(th.zeros_like)
    before = parameters_to_vector(weights).detach().clone()
    model.learn(STEPS)
    assert parameters_to_vector(weights).equal(before)


@pytest.mark.short
@for_cases()
def test_a_deep_copy_trains_on_as_the_original_does_and_leaves_it_alone(case):
    model = case.model(device="cpu", verbose=1).learn(STEPS)
    before, twin = state_of(model), copy.deepcopy(model)

    def train_on(each):
        each.set_env(case.env())
        each.set_random_seed(5)
        return state_of(each.learn(STEPS, reset_num_timesteps=False))

    after = train_on(twin)
    assert differences(before, after) and not differences(before, state_of(model))
    assert not differences(after, train_on(model))


@for_cases(lambda case: case.name in ("CPO", "ACERTrust", "DiscreteSAC", "GAIL"))
def test_a_deep_copy_has_its_own_wrapped_envs(case):
    model = case.model(VecNormalize(VecFrameStack(make_vec_env(case.env), 2))).learn(STEPS)
    seen = model.get_vec_normalize_env().obs_rms.count
    twin = copy.deepcopy(model).learn(STEPS, reset_num_timesteps=False)
    assert model.get_vec_normalize_env().obs_rms.count == seen < twin.get_vec_normalize_env().obs_rms.count


@for_cases()
def test_a_loaded_model_can_be_pickled(case):
    case.model().learn(STEPS).save(stream := io.BytesIO())
    twin = pickle.loads(pickle.dumps(loaded := case.load(stream)))
    assert not differences(state_of(loaded), state_of(twin)) and is_finite(state_of(twin))
