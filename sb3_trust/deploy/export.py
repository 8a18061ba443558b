"""Write a trained policy to one ONNX file, which runs without Python, torch or this package."""

import copy
import io
import json
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_trust._alerts import warn
from sb3_trust._version import __version__
from sb3_trust.core.hyperparameters import FLAG, NONE
from sb3_trust.core.masks import choice_sizes
from sb3_trust.deploy.export_graph import DeployedPolicy
from sb3_trust.storage.files import atomic_write
from sb3_trust.units.inputs import WHOLE, by_key, inputs_of

__all__ = ["export_onnx"]

_OPSET = 17
_MASKS = "action_masks"
#: The size of the batch on which the file is compared with ``predict``.
_N_PROBES = 8


def export_onnx(
    model: Any, path: str | os.PathLike, deterministic: bool = True, *, action_masks: bool | None = None
) -> Path:
    """Write one file that maps a batch of raw observations to the actions that ``predict`` gives.

    The file includes the model's ``VecNormalize`` statistics, the transposing of images and the clipping of actions.
    Its input is ``obs``, or one input for each key of a Dict observation. Its first output is ``action``.
    It is compared with ``predict`` before it is written, and an earlier file at ``path`` stays whole on any error.

    :param model: a model, its ``policy``, or one of Distral's task policies
    :param path: where to write; ``.onnx`` is added if it has no suffix
    :param deterministic: with ``False``, the file samples ``action`` anew at each call. It also gives the
        distribution's ``mean`` and ``std``, or its ``probabilities``, so that you can do the sampling yourself.
    :param action_masks: whether the file has a last input, ``action_masks``; by default, if the model uses masks
    :return: the path of the file
    :raises ValueError: if the file could not act as the model does
    """
    try:
        import onnx
    except ImportError as error:
        raise ImportError("export_onnx needs the onnx package: pip install 'sb3_trust[onnx]'") from error
    FLAG.check("deterministic", deterministic)
    (FLAG | NONE).check("action_masks", action_masks)
    path = Path(path) if Path(path).suffix else Path(f"{os.fspath(path)}.onnx")
    actor = model if hasattr(model, "_predict_logits") else getattr(model, "policy", model)
    policy = getattr(actor, "policy", actor)
    if not isinstance(policy, BasePolicy):
        raise TypeError(f"export_onnx takes a model or an SB3 policy, not {model!r}")
    inputs = inputs_of(model)
    if inputs.is_reshaped:
        raise ValueError(
            "A wrapper such as VecFrameStack changed the observations after VecNormalize had scaled them, which a file "
            "without memory cannot repeat. Export model.policy, and normalise and stack where you run it."
        )
    if not all(weight.isfinite().all() for weight in policy.parameters()):
        raise ValueError("The policy's weights hold a NaN or an infinity")
    if not deterministic and getattr(model, "use_sde", False):
        warn(
            "gSDE holds its noise for several steps, but the file draws new noise at every call. "
            "Its episodes can differ from the model's, so certify the file itself.",
        )
    takes_masks = inputs.is_masked if action_masks is None else action_masks
    policy.set_training_mode(False)
    module = DeployedPolicy(actor, inputs, True, takes_masks).eval()
    probes = _probes(module)
    exported = _trace(module, probes)
    _compare_with_predict(exported, model, module, probes)
    if not deterministic:
        exported = _trace(DeployedPolicy(actor, inputs, False, takes_masks).eval(), probes)
    exported.producer_name, exported.producer_version = "sb3_trust", __version__
    onnx.helper.set_model_props(exported, _describe_actions(policy))
    with atomic_write(path) as file:
        file.write(exported.SerializeToString())
    return path


def _probes(module: DeployedPolicy) -> dict[str, np.ndarray]:
    """A batch for each input of the file, by its name. It draws on no random state that training uses."""
    rng, probes = np.random.default_rng(0), {}
    for key, space in by_key(copy.deepcopy(module.policy.observation_space)).items():
        if np.issubdtype(space.dtype, np.floating):
            noise = rng.standard_normal((_N_PROBES, *space.shape))
            if key in module.inputs.statistics:
                mean, std = module.inputs.statistics[key]
                batch = mean + std * noise
            else:
                batch = np.where(space.low >= 0, np.abs(noise), noise)  # a features extractor may take logarithms
        else:
            space.seed(0)
            batch = np.array([space.sample() for _ in range(_N_PROBES)])
        batch = batch.astype(module.inputs.dtypes.get(key, space.dtype))
        probes["obs" if key == WHOLE else key] = (
            np.moveaxis(batch, 1, -1) if key in module.inputs.channels_last else batch
        )
    if module.takes_masks:
        sizes = choice_sizes(module.policy.action_space)
        scores = [rng.random((_N_PROBES, size)) for size in sizes]
        masks = np.hstack([part >= np.median(part, axis=1, keepdims=True) for part in scores])
        probes[_unused(_MASKS, probes)] = masks
    return probes


def _unused(name: str, taken: dict[str, Any]) -> str:
    """An ONNX graph has one namespace, which the keys of a Dict observation share with our names."""
    return _unused(f"{name}_", taken) if name in taken else name


def _trace(module: DeployedPolicy, probes: dict[str, np.ndarray]) -> Any:
    import onnx

    names, outputs = list(probes), [_unused(name, probes) for name in module.output_names]
    example = tuple(
        th.tensor(np.ascontiguousarray(batch[:2]), device=module.policy.device) for batch in probes.values()
    )
    file = io.BytesIO()
    # The exporter that is based on `torch.export` cannot pass the argument checks in SB3's distributions, so this is
    # the one that traces. It warns of every such check; the comparison with `predict` finds the ones that matter.
    with warnings.catch_warnings(), th.no_grad(), th.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore", th.jit.TracerWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        results = module(*example)
        th.onnx.export(
            module,
            example,
            file,  # type: ignore[arg-type]
            input_names=names,
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in names + outputs},
            opset_version=_OPSET,
            dynamo=False,
        )
    exported = onnx.load_from_string(file.getvalue())
    # The exporter drops an input that the network ignores, and loses some of the outputs' sizes.
    for declared, tensors in (
        (exported.graph.input, zip(names, example, strict=True)),
        (exported.graph.output, zip(outputs, results, strict=True)),
    ):
        del declared[:]
        for name, tensor in tensors:
            kind = onnx.helper.np_dtype_to_tensor_dtype(tensor.cpu().numpy().dtype)
            declared.append(onnx.helper.make_tensor_value_info(name, kind, ["batch", *tensor.shape[1:]]))
    return exported


def _compare_with_predict(exported: Any, model: Any, module: DeployedPolicy, probes: dict[str, np.ndarray]) -> None:
    """Tracing records one path through the code, and nothing that happens outside torch."""
    from onnx.reference import ReferenceEvaluator

    batches = list(probes.values())
    options = {_MASKS: batches.pop()} if module.takes_masks else {}
    parts = {
        key: np.moveaxis(batch, -1, 1) if key in module.inputs.channels_last else batch
        for key, batch in zip(module.keys, batches, strict=True)
    }
    space = module.policy.action_space
    obs = parts if isinstance(module.policy.observation_space, spaces.Dict) else parts[WHOLE]
    expected = model.predict(module.inputs.normalize(obs), deterministic=True, **options)[0]
    with np.errstate(all="ignore"):
        actions = np.asarray(ReferenceEvaluator(exported).run(None, probes))[0]
    tolerance = 1e-3 * (space.high - space.low) if isinstance(space, spaces.Box) else 0
    # Rounding may break one near tie between discrete actions the other way.
    allowed = 0 if isinstance(space, spaces.Box) else 1
    differs = actions.shape != expected.shape or (
        (~(np.abs(actions - expected) <= tolerance)).reshape(_N_PROBES, -1).any(axis=1).sum() > allowed
    )
    if differs:
        raise ValueError(
            "The exported policy would not act as predict() does, so nothing was written. An export follows only the "
            "policy's torch code: not an overridden predict(), a step through NumPy, or a branch on a tensor's value."
        )


def _describe_actions(policy: BasePolicy) -> dict[str, str]:
    """What a caller needs in order to turn a sample of their own into an action."""
    space = policy.action_space
    if isinstance(space, spaces.Box):
        facts = {"low": space.low.tolist(), "high": space.high.tolist(), "squashed": bool(policy.squash_output)}
    else:
        facts = {} if isinstance(space, spaces.MultiBinary) else {"choices": choice_sizes(space)}
    return {name: json.dumps(value) for name, value in facts.items()}
