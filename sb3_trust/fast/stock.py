"""Decide whether a module is stock, which means that the fast path knows what it computes.

A subclass, a hook or a patched method can compute anything, so any doubt leads to the plain route.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

import torch as th
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, MlpExtractor
from torch import nn
from torch.nn.modules import module as torch_module

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(torch_module, f"_global{name}", {}) for name in _HOOKS]
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, MlpExtractor)
_WEIGHTLESS = (nn.Tanh, nn.ReLU, nn.Flatten, FlattenExtractor, CombinedExtractor)
_POLICY_METHODS = {
    "forward",
    "extract_features",
    "get_distribution",
    "evaluate_actions",
    "predict_values",
    "_get_action_dist_from_latent",
}
_METHODS = _POLICY_METHODS | {"forward_actor", "forward_critic"}
_DISTRIBUTIONS = (
    sb3.DiagGaussianDistribution,
    sb3.StateDependentNoiseDistribution,
    sb3.CategoricalDistribution,
    sb3.MultiCategoricalDistribution,
    sb3.BernoulliDistribution,
)


class Layer(NamedTuple):
    linear: nn.Linear
    #: ``nn.Tanh``, ``nn.ReLU`` or ``None``
    activation: type[nn.Module] | None = None


def unchanged(owner: type, *names: str) -> Callable[[object], bool]:
    """A test of whether an object has these methods as ``owner`` has them now, neither overridden nor patched."""
    originals = {name: getattr(owner, name) for name in names}
    return lambda thing: all(getattr(getattr(thing, name), "__func__", None) is f for name, f in originals.items())


_has_stock_methods = unchanged(ActorCriticPolicy, *_POLICY_METHODS)


def is_stock(module: nn.Module, *known: type) -> bool:
    """Whether a module, or a whole ``ActorCriticPolicy``, consists of float32 MLPs on the CPU that nobody has altered.

    The answer holds until a user's code runs again.

    :param known: further types whose ``forward`` the caller knows
    """
    if any(_GLOBAL_HOOKS) or any(getattr(module, name) for name in _HOOKS) or not _METHODS.isdisjoint(vars(module)):
        return False
    if not all(weight is not None and _is_plain(weight) for weight in module._parameters.values()):
        return False
    kind = type(module)
    if issubclass(kind, ActorCriticPolicy):
        extractors = module.pi_features_extractor, module.vf_features_extractor
        usual = type(module.action_dist) in _DISTRIBUTIONS and type(module.mlp_extractor) is MlpExtractor
        if not (_has_stock_methods(module) and usual and all(map(only_flattens, extractors))):
            return False
    elif kind not in (nn.Linear, *_CONTAINERS, *_WEIGHTLESS, *known):
        return False
    return all(child is None or is_stock(child, *known) for child in module._modules.values())


def _is_plain(weight: th.Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype is th.float32 and not _is_hooked(weight)


def _is_hooked(weight: th.Tensor) -> bool:
    return bool(weight._backward_hooks or getattr(weight, "_post_accumulate_grad_hooks", None))


def stock_layers(modules: Iterable[nn.Module]) -> list[Layer] | None:
    """The layers of a stock chain of ``Linear``, ``Tanh`` and ``ReLU`` modules, or ``None`` for any other chain."""
    layers: list[Layer] = []
    for module in modules:
        if not is_stock(module):
            return None
        if isinstance(module, nn.Linear):
            layers.append(Layer(module))
        elif isinstance(module, nn.Tanh | nn.ReLU) and layers and layers[-1].activation is None:
            layers[-1] = Layer(layers[-1].linear, type(module))
        else:
            return None
    return layers


def actor_layers(policy: ActorCriticPolicy) -> list[Layer] | None:
    """The layers from a stock policy's features to its distribution's means or logits, or ``None``."""
    if not is_stock(policy) or type(policy.mlp_extractor.policy_net) is not nn.Sequential:
        return None
    return stock_layers([*policy.mlp_extractor.policy_net, policy.action_net])


def only_flattens(extractor: object) -> bool:
    """Whether a features extractor is one of SB3's that has no weights."""
    if type(extractor) is CombinedExtractor:
        return all(type(part) is nn.Flatten for part in extractor.extractors.values())
    return type(extractor) is FlattenExtractor


class Watch:
    """Tells, in a few microseconds, whether a module's parts, hooks or storage have changed since it was made.

    Changes of the weights' values in place do not count, because NumPy views follow those.
    """

    def __init__(self, module: nn.Module) -> None:
        # Holding the parts keeps their ids from being reused.
        self._parts, self._weights = list(module.modules()), list(module.parameters())
        self._members: list[Any] = [each for part in self._parts for each in (part._modules, part._parameters)]
        self._tables = [*_GLOBAL_HOOKS, *(getattr(part, name) for part in self._parts for name in _HOOKS)]
        self._tables += map(vars, self._parts)
        self._first = self._look()

    def changed(self) -> bool:
        return self._look() != self._first

    def _look(self) -> list[Any]:
        return [
            *map(id, chain.from_iterable([members.values() for members in self._members])),
            *map(len, self._tables),
            *map(th.Tensor.data_ptr, self._weights),
            *map(th.Tensor.stride, self._weights),
            *map(_is_hooked, self._weights),
        ]
