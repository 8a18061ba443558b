"""Fused Adam, switched on without showing in what is saved."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th

HAS_FUSED_CPU_ADAM = th.__version__ >= "2.4"


def is_stock_adam(optimizer: th.optim.Optimizer) -> bool:
    """Whether the optimizer computes Kingma and Ba's update, with one set of settings and no variant."""
    variants = ("weight_decay", "amsgrad", "maximize", "capturable", "differentiable")
    return (
        type(optimizer) is th.optim.Adam
        and len(optimizer.param_groups) == 1
        and not any(optimizer.param_groups[0].get(name) for name in variants)
    )


@contextmanager
def fused(optimizer: th.optim.Optimizer, enabled: bool = True) -> Iterator[None]:
    """Within the block, a stock Adam on the CPU takes each step in one kernel. Other optimizers are left alone.

    Wrap a whole update, not one step. The flag is put back afterwards, so that a saved model loads on any device.
    """
    group = optimizer.param_groups[0]
    before = group.get("fused")
    # On CUDA the default already batches the parameters.
    if enabled and is_stock_adam(optimizer) and group["params"][0].is_cpu and HAS_FUSED_CPU_ADAM:
        group["fused"] = True
    try:
        yield
    finally:
        if "fused" in group:
            group["fused"] = before
