"""Fused Adam, switched on without showing in what is saved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch as th

_HAS_FUSED_CPU_ADAM = th.__version__ >= "2.4"
_ONE = th.ones((), device="cpu")


def is_stock_adam(optimizer: th.optim.Optimizer) -> bool:
    """Whether the optimizer computes Kingma and Ba's update, with one set of settings and no variant."""
    variants = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable")
    return (
        type(optimizer) is th.optim.Adam
        and len(optimizer.param_groups) == 1
        and not any(optimizer.param_groups[0].get(name) for name in variants)
    )


def can_fuse(optimizer: th.optim.Optimizer) -> bool:
    """Whether torch's fused kernel suits it. On CUDA the default already batches the parameters."""
    return _HAS_FUSED_CPU_ADAM and is_stock_adam(optimizer) and optimizer.param_groups[0]["params"][0].is_cpu


@contextmanager
def fused(optimizer: th.optim.Optimizer, enabled: bool = True) -> Iterator[None]:
    """Within the block, a stock Adam on the CPU takes each step in one kernel. Other optimizers are left alone.

    Wrap a whole update, not one step. The flag is put back afterwards, so that a saved model loads on any device.
    """
    group = optimizer.param_groups[0]
    before = group.get("fused")
    if enabled and can_fuse(optimizer):
        group["fused"] = True
    try:
        yield
    finally:
        if "fused" in group:
            group["fused"] = before


def step_by_kernel(optimizer: th.optim.Optimizer, parameters: Sequence[th.Tensor], gradients: Sequence[Any]) -> bool:
    """Step a stock Adam on the CPU by its kernel alone: for small networks, ``Adam.step`` spends longer getting there.

    Returns ``False``, and moves nothing, if it has hooks to run or has yet to make a parameter's state.
    """
    states = [optimizer.state.get(parameter, {}) for parameter in parameters]
    if not (states and all(states)) or optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    counts, means, squares = ([state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq"))
    settings = optimizer.param_groups[0]
    beta1, beta2 = settings["betas"]
    options = {"lr": float(settings["lr"]), "beta1": beta1, "beta2": beta2, "eps": settings["eps"], "weight_decay": 0}
    weights, slopes = list(parameters), list(gradients)
    with th.no_grad():
        th._foreach_add_(counts, [_ONE] * len(counts))
        th._fused_adam_(weights, slopes, means, squares, [], counts, amsgrad=False, maximize=False, **options)
    return True


def take_step(optimizer: th.optim.Optimizer) -> None:
    """``optimizer.step()``, by the kernel alone where ``fused`` has switched that on."""
    group = optimizer.param_groups[0]
    moved = [parameter for parameter in group["params"] if parameter.grad is not None]
    direct = group.get("fused") and can_fuse(optimizer)
    if not (direct and step_by_kernel(optimizer, moved, [parameter.grad for parameter in moved])):
        optimizer.step()
