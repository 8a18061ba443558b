"""Write a trained policy to one ONNX file, which runs without Python, torch or this package."""

import json
import os
from collections.abc import Container
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy

from sb3_trust._alerts import warn
from sb3_trust._version import __version__
from sb3_trust.core.hyperparameters import FLAG, NONE
from sb3_trust.core.masks import choice_sizes
from sb3_trust.deploy.certificate import Certificate, as_json_data, describe_left_out, summary_of
from sb3_trust.deploy.file_policy import import_extra
from sb3_trust.deploy.model_policy import ModelPolicy
from sb3_trust.deploy.sources import as_policy
from sb3_trust.envs.wrapping import describe_space
from sb3_trust.storage.files import atomic_write, with_suffix
from sb3_trust.units.inputs import WHOLE, by_key

if TYPE_CHECKING:
    from sb3_trust.deploy.export_graph import DeployedPolicy


def export_onnx(
    model: Any,
    path: str | os.PathLike,
    deterministic: bool = True,
    certificate: Certificate | str | Path | None = None,
    *,
    action_masks: bool | None = None,
) -> Path:
    """Write one file that maps a batch of the plant's observations to the actions that the plant takes.

    The file includes ``History``, ``Shield`` and ``Residual``, the model's ``VecNormalize`` statistics, the transposing
    of images and the clipping of actions. Its input is ``obs``, or one input for each key of a Dict observation. Its
    first output is ``action``. It is compared with ``predict`` before it is written, and an earlier file at ``path``
    stays whole on any error.

    :param model: a model, its ``policy``, or one of Distral's task policies
    :param path: where to write; ``.onnx`` is added if it has no suffix
    :param deterministic: with ``False``, the file samples ``action`` anew at each call, and also gives the
        distribution's ``mean`` and ``std``, or its ``probabilities``. Keep one session open for all calls, because
        onnxruntime starts every new session of a process on the same random numbers.
    :param certificate: a passed report from ``certify`` for this model, or the path of a saved one. The file is then
        the kind of policy that was certified, and keeps the report in its metadata.
    :param action_masks: whether the file has a last input, ``action_masks``; by default, if the model uses masks
    :return: the path of the file
    :raises ValueError: if the file could not act as the model does, or the certificate failed or is another policy's
    """
    # These import sb3-contrib and the exporter, which are slow to load.
    from sb3_trust.deploy import export_check, export_graph, tracing

    onnx, _ = import_extra("onnx"), import_extra("onnxruntime")
    FLAG.check("deterministic", deterministic)
    (FLAG | NONE).check("action_masks", action_masks)
    summary = None if certificate is None else summary_of(certificate)
    policy = _exportable(model, deterministic and (summary is None or summary["deterministic"] is not False))
    takes_masks = policy.takes_masks if action_masks is None else action_masks
    if summary is not None:
        _require_certified(policy, takes_masks, summary)
    module = export_graph.DeployedPolicy(policy, takes_masks)
    # `eval()` would reach the critics too. `predict` sets the same mode.
    module.training = module.network.training = False
    names = _input_names(module)
    probes = dict(zip(names.values(), export_check.probes_for(module), strict=True))
    export_check.require_acts_as_predict(module, policy, list(probes.values()))
    outputs = [_unused(name, probes) for name in module.output_names]
    try:
        exported = tracing.trace(module, {name: batch[:2].clone() for name, batch in probes.items()}, outputs)
    except (RuntimeError, NotImplementedError, TypeError) as error:
        raise ValueError(f"{export_check.CANNOT_FOLLOW} torch said: {str(error).strip().splitlines()[0]}") from error
    export_check.require_runs_as_module(exported, module, probes)
    exported.producer_name, exported.producer_version = "sb3_trust", __version__
    facts = _describe(policy, module, names, summary)
    onnx.helper.set_model_props(exported, {name: json.dumps(as_json_data(value)) for name, value in facts.items()})
    with atomic_write(path, ".onnx") as file:
        file.write(exported.SerializeToString())
    _warn_of_gaps(policy, is_certified=summary is not None)
    return with_suffix(path, ".onnx")


def _exportable(model: Any, deterministic: bool) -> ModelPolicy:
    policy = as_policy(model, deterministic) if hasattr(model, "predict") else None
    if not isinstance(policy, ModelPolicy) or policy.network is None:
        raise TypeError(f"export_onnx takes a model or an SB3 policy, not {model!r}")
    if policy.inputs.is_reshaped:
        raise ValueError(
            "A wrapper such as VecFrameStack changed the observations after VecNormalize had scaled them, which a file "
            "cannot repeat. Train with History instead, or put VecNormalize around that wrapper."
        )
    if not all(weight.isfinite().all() for weight in policy.network.parameters()):
        raise ValueError("The policy's weights hold a NaN or an infinity")
    policy.network.set_training_mode(False)
    return policy


def _require_certified(policy: ModelPolicy, takes_masks: bool, summary: dict[str, Any]) -> None:
    """Refuse to write anything but the policy that passed."""
    if summary["passed"] is not True:
        raise ValueError(f"The certificate failed, so nothing was written:\n{summary.get('text', '')}")
    if summary["fingerprint"] != policy.fingerprint(policy.inputs):
        raise ValueError(
            "The certificate is for another policy: other weights, statistics or wrappers. Certify this model as it is "
            "now. If it gets its VecNormalize statistics from the env, load it with that env."
        )
    if summary["deterministic"] != policy.deterministic:
        raise ValueError("The certificate is for the deterministic policy, but deterministic=False asks for another")
    if takes_masks != policy.takes_masks:
        raise ValueError(f"The policy was certified with{'out' * takes_masks} masks, so leave action_masks as it is")
    if policy.holds_noise:
        raise ValueError(
            "gSDE holds its noise for several steps, but a file draws new noise at every call, so the certificate "
            "would not be the file's. Export without it, and certify the file itself."
        )


def _warn_of_gaps(policy: ModelPolicy, is_certified: bool) -> None:
    if policy.limits and not is_certified:
        kind = "deterministic" if policy.deterministic else "stochastic"
        warn(
            f"The file is uncertified: nothing shows that the {kind} policy keeps the cost limits. "
            "Pass the report of certify() as certificate=."
        )
    if policy.holds_noise:
        warn(
            "gSDE holds its noise for several steps, but the file draws new noise at every call. "
            "Its episodes can differ from the model's, so certify the file itself.",
        )
    if isinstance(policy.source, BasePolicy):
        warn("A policy without its model has no VecNormalize statistics. If it was trained with any, export the model.")
    if policy.inputs.left_out:
        warn(describe_left_out(policy.inputs.left_out))


def _input_names(module: "DeployedPolicy") -> dict[tuple[str, str], str]:
    """The name in the file of each key of the observation, and of each of the other inputs."""
    names = {("observations", key): "obs" if key == WHOLE else key for key in by_key(module.wrapping.observation_space)}
    return names | {("others", name): _unused(name, set(names.values())) for name in module.others}


def _unused(name: str, taken: Container[str]) -> str:
    """An ONNX graph has one namespace, which the keys of a Dict observation share with our names."""
    return _unused(f"{name}_", taken) if name in taken else name


def _describe(
    policy: ModelPolicy, module: "DeployedPolicy", names: dict[tuple[str, str], str], summary: dict[str, Any] | None
) -> dict[str, Any]:
    """The file's metadata. ``FilePolicy`` reads it."""
    plant, space = module.wrapping, module.network.policy.action_space
    interface = {
        "observation_space": describe_space(plant.observation_space),
        "action_space": describe_space(plant.action_space),
        "state_size": module.state_size,
    } | {kind: {k: name for (of, k), name in names.items() if of == kind} for kind in ("observations", "others")}
    facts = {
        "sb3_trust": interface,
        "deterministic": policy.deterministic,
        "cost_limits": policy.limits if summary is None else summary["limits"],
        "certificate": summary,
        "wrappers": [stage.name for stage in plant.stages],
        "wrappers_left_out": sorted({*policy.inputs.left_out, *(summary or {}).get("wrappers_left_out", ())}),
    }
    # What a caller needs in order to turn a sample of their own into an action.
    if isinstance(space, spaces.Box):
        return facts | {"low": space.low, "high": space.high, "squashed": bool(module.network.policy.squash_output)}
    return facts if isinstance(space, spaces.MultiBinary) else facts | {"choices": choice_sizes(space)}
