"""A policy that acts by running a file that ``export_onnx`` wrote."""

import hashlib
import importlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_trust.deploy.policy import Moment, Policy
from sb3_trust.envs.wrapping import build_space
from sb3_trust.units.inputs import PolicyInputs, by_key


def import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(f"ONNX files need the {name} package: pip install 'sb3_trust[onnx]'") from error


def open_session(model: Any) -> Any:
    """An ONNX model on one thread of the CPU."""
    runtime = import_extra("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


class FilePolicy(Policy):
    """The file decides whether it acts at random. It carries its ``state`` from step to step."""

    is_deployed = True

    def __init__(self, path: str | os.PathLike) -> None:
        onnx, self.source = import_extra("onnx"), Path(path)
        self._bytes = self.source.read_bytes()
        try:
            self._model = onnx.load_from_string(self._bytes)
            facts = {entry.key: json.loads(entry.value) for entry in self._model.metadata_props}
            interface = facts["sb3_trust"]
        except (import_extra("google.protobuf.message").DecodeError, json.JSONDecodeError, KeyError) as error:
            raise ValueError(f"{path} is damaged, or export_onnx of release 0.3 or later did not write it") from error
        self.deterministic = facts["deterministic"]
        self._limits = {key: float(limit) for key, limit in facts["cost_limits"].items()}
        self.observation_space = build_space(interface["observation_space"])
        self.action_space = build_space(interface["action_space"])
        #: The input that takes each key of the observation, and each of the other inputs by what it is.
        self._obs_names, self._names = interface["observations"], interface["others"]
        self._state_size, self.takes_masks = interface["state_size"], "action_masks" in self._names

    @property
    def limits(self) -> dict[str, float]:
        return self._limits

    def fingerprint(self, inputs: PolicyInputs) -> str:
        return hashlib.sha256(self._bytes).hexdigest()

    def start(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        super().start(observation_space, action_space)
        # The runtime seeds every session alike, so each run would repeat the same samples.
        helper = import_extra("onnx").helper
        for node in self._model.graph.node:
            if node.op_type.startswith("Random"):
                kept = [attribute for attribute in node.attribute if attribute.name != "seed"]
                del node.attribute[:]
                node.attribute.extend([*kept, helper.make_attribute("seed", float(np.random.randint(2**24)))])
        self._session, self._state = open_session(self._model), np.zeros((0, 0), np.float32)
        self._types = {key: part.dtype for key, part in by_key(self.observation_space).items()}

    def _act(self, moment: Moment) -> np.ndarray:
        n_envs, given = len(moment.starts), dict(moment.given or {})
        if self._state_size:
            if len(self._state) != n_envs:
                self._state = np.zeros((n_envs, self._state_size), np.float32)
            given["state"] = self._state = np.where(moment.starts[:, None], np.float32(0), self._state)
        if moment.masks is not None:
            given["action_masks"] = moment.masks
        if missing := [name for name in self._names if name not in given]:
            source = {"base_action": "Residual", "action_masks": "action masks"}.get(missing[0], "Shield(bounds=...)")
            raise ValueError(f"{self.source} takes the input {missing[0]!r}, so it needs an env with {source}")
        feed = {name: given[role] for role, name in self._names.items()}
        feed |= {self._obs_names[key]: np.asarray(part, self._types[key]) for key, part in by_key(moment.obs).items()}
        outputs = self._session.run(None, feed)
        if self._state_size:
            self._state = outputs[-1]
        return outputs[0]
