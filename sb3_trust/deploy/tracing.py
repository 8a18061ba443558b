"""Turn a torch module into an ONNX model with torch's exporter."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch as th
from stable_baselines3.common.distributions import Distribution
from torch import nn

from sb3_trust.deploy.file_policy import import_extra

_OPSET, _IR_VERSION = 18, 8


def trace(module: nn.Module, example: dict[str, th.Tensor], outputs: Sequence[str]) -> Any:
    """:param example: a batch of at least 2 for each input, by the name that it is to have"""
    onnx, _ = import_extra("onnx"), import_extra("onnxscript")
    tensors = tuple(example.values())
    with _settings_for_export(module):
        results = module(*tensors)
        batched = tuple({0: th.export.Dim.AUTO} for _ in tensors)
        program = th.export.export(module, tensors, dynamic_shapes=(batched,), strict=False)
        exported = th.onnx.export(program, dynamo=True, opset_version=_OPSET, verbose=False)
    assert exported is not None
    # A graph has one namespace, and the keys of a Dict observation can be anything.
    graph = exported.model.graph
    inner = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    for index, value in enumerate([*graph.inputs, *inner]):
        value.name = f"sb3_trust/{index}"
    model: Any = exported.model_proto
    _name_ends(onnx.helper, model.graph, example, dict(zip(outputs, results, strict=True)))
    # The exporter's notes hold the paths and source lines of this machine. Older runtimes can open a file without them.
    for part in (model, model.graph, *model.graph.node, *model.graph.initializer):
        del part.metadata_props[:]
        part.ClearField("doc_string")
    del model.graph.value_info[:]
    model.ir_version = _IR_VERSION
    return model


def _name_ends(helper: Any, graph: Any, inputs: dict[str, th.Tensor], outputs: dict[str, th.Tensor]) -> None:
    """Give the graph inputs and outputs of these names, with a first axis named ``batch``."""
    nodes = [helper.make_node("Identity", [name], [old.name]) for name, old in zip(inputs, graph.input, strict=True)]
    nodes += graph.node
    nodes += [helper.make_node("Identity", [old.name], [name]) for name, old in zip(outputs, graph.output, strict=True)]
    del graph.node[:]
    graph.node.extend(nodes)
    for declared, tensors in ((graph.input, inputs), (graph.output, outputs)):
        del declared[:]
        for name, tensor in tensors.items():
            kind = helper.np_dtype_to_tensor_dtype(tensor.cpu().numpy().dtype)
            declared.append(helper.make_tensor_value_info(name, kind, ["batch", *tensor.shape[1:]]))


@contextmanager
def _settings_for_export(module: nn.Module) -> Iterator[None]:
    """Turn off what the exporter cannot follow, and its chatter. All is as it was afterwards."""
    logger = logging.getLogger("torch.onnx")
    with ExitStack() as stack:
        for manager in (warnings.catch_warnings(), th.no_grad(), th.random.fork_rng(devices=[])):
            stack.enter_context(manager)
        warnings.simplefilter("ignore")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        # A distribution's check of its arguments branches on their values.
        base = th.distributions.Distribution
        stack.callback(base.set_default_validate_args, base._validate_args)
        base.set_default_validate_args(False)
        stack.callback(th.backends.mha.set_fastpath_enabled, th.backends.mha.get_fastpath_enabled())
        th.backends.mha.set_fastpath_enabled(False)
        # SB3's distributions keep their last tensors, and those of a trace have no values.
        for part in (value for inner in module.modules() for value in vars(inner).values()):
            if isinstance(part, Distribution):
                stack.callback(setattr, part, "__dict__", dict(vars(part)))
        yield
