"""A model's zip: SB3's members, and a stamp that says what it holds."""

import base64
import io
import json
import pickle
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch as th
from stable_baselines3.common.save_util import save_to_zip_file

from sb3_trust._version import __version__
from sb3_trust.storage.classes import NeedsCode, replaced_method
from sb3_trust.storage.files import PathOrStream, atomic_write, read_whole
from sb3_trust.storage.unpickler import unpickle

#: Raise this when older releases could no longer read what is saved.
FORMAT_VERSION = 3
_STAMP, _VARIABLES = "sb3_trust.json", "pytorch_variables"
_DAMAGE = zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, json.JSONDecodeError, EOFError, KeyError


@dataclass
class SavedModel:
    """What a zip holds. A migration changes it in place."""

    algorithm: str
    #: The model's own attributes.
    attributes: dict[str, Any]
    #: The state of its collaborators, as JSON takes it.
    state: dict[str, Any]
    #: A state dict for each network and optimizer.
    parameters: dict[str, Any]
    #: The tensors that belong to no network.
    variables: dict[str, Any]
    format_version: int = FORMAT_VERSION

    def write(self, path: PathOrStream) -> None:
        archive = io.BytesIO()
        save_to_zip_file(archive, self.attributes, self.parameters, self.variables)
        stamp = {"algorithm": self.algorithm, "format_version": FORMAT_VERSION, "sb3_trust_version": __version__}
        with zipfile.ZipFile(archive, "a") as members:
            members.writestr(_STAMP, json.dumps(stamp | {"state": self.state}))
        with atomic_write(path, ".zip") as file:
            file.write(archive.getbuffer())


class ModelFile:
    """Reads a model's zip, SB3's own too. No code runs from it unless ``allow_pickle`` is true.

    :raises ValueError: here and in each method, if the file is damaged, in a newer format, or would run code
    """

    def __init__(self, path: PathOrStream, allow_pickle: bool = False) -> None:
        content, self.source = read_whole(path, ".zip")
        self._allow_pickle = allow_pickle
        with self._naming_damage():
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                self._members = {name: archive.read(name) for name in archive.namelist()}
            self._stamp = json.loads(self._members[_STAMP]) if _STAMP in self._members else None
            #: The name of the algorithm that saved the file, or ``None`` if that is another library's.
            self.algorithm: str | None = self._stamp and self._stamp["algorithm"]
            if self._stamp and (version := int(self._stamp["format_version"])) > FORMAT_VERSION:
                raise ValueError(
                    f"{self.source} has the newer format version {version}; this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade sb3_trust."
                )
            # The weights are zips too, and a cut-off model opens as the last whole one of them.
            if "data" not in self._members:
                raise zipfile.BadZipFile("it holds no model")

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (*_DAMAGE, NotImplementedError) as error:
            raise ValueError(f"{self.source} is damaged, cut off or not a model's zip ({error})") from error

    @property
    def system_info(self) -> str:
        return self._members.get("system_info.txt", b"").decode()

    def attributes(self, custom_objects: dict[str, Any] | None = None) -> dict[str, Any]:
        """:param custom_objects: values to use in place of saved ones, which are then not read"""
        # Every model makes this schedule anew from its learning rate.
        replaced, refused = {"lr_schedule": None} | (custom_objects or {}), []
        with self._naming_damage():
            attributes = json.loads(self._members["data"])
            for name, entry in attributes.items():
                if name in replaced:
                    attributes[name] = replaced[name]
                elif isinstance(entry, dict) and ":serialized:" in entry:
                    try:
                        attributes[name] = unpickle(base64.b64decode(entry[":serialized:"]), self._allow_pickle, name)
                    except NeedsCode as error:
                        refused.append(f"{name} holds {error}")
        if attributes.get("env") is not None and "env" not in replaced and not (refused or self._allow_pickle):
            refused.append(f"env holds the id {attributes['env']!r}")  # Gymnasium imports the module that an id names
        if refused:
            raise self._refusal("; ".join(refused), "Give such values yourself with custom_objects={name: value}. ")
        return attributes

    def tensors(self, device: th.device) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state dicts, and the tensors that belong to no network."""
        read = {name[:-4]: self._read_tensors(name, device) for name in self._members if name.endswith(".pth")}
        variables = read.pop(_VARIABLES, {})
        return read, variables

    def _read_tensors(self, name: str, device: th.device) -> Any:
        content = self._members[name]
        try:
            # Older torch ignores `weights_only` in its legacy format, and in TorchScript.
            with zipfile.ZipFile(io.BytesIO(content)) as inner:
                if not content.startswith(b"PK\x03\x04") or any("constants" in n.lower() for n in inner.namelist()):
                    raise pickle.UnpicklingError
            return th.load(io.BytesIO(content), device, weights_only=True)
        except (pickle.UnpicklingError, zipfile.BadZipFile):
            if not self._allow_pickle:
                raise self._refusal(f"{name} is damaged or holds more than tensors") from None
        return th.load(io.BytesIO(content), device, weights_only=False)

    def _refusal(self, what: str, remedy: str = "") -> ValueError:
        return ValueError(
            f"Reading {self.source} would run code: {what}. {remedy}If you trust the file, pass allow_pickle=True."
        )

    def refuse_replaced_methods(self, names: Iterable[str], *kinds: Any) -> None:
        """Refuse attributes that would hide a method of one of these classes."""
        for kind in () if self._allow_pickle else kinds:
            if method := replaced_method(kind, names):
                raise self._refusal(f"it replaces the method {method}")

    def read(self, algorithm: str, device: th.device, custom_objects: dict[str, Any] | None = None) -> SavedModel:
        """The whole model, as it was saved, if ``algorithm`` saved it."""
        if not self._stamp:
            raise ValueError(
                f"{self.source} was not saved by sb3_trust: it holds another library's algorithm. "
                "Load it with its own class; `model.policy.load_state_dict` can then take over its weights."
            )
        if self.algorithm != algorithm:
            raise ValueError(
                f"{self.source} holds another algorithm, {self.algorithm}, not {algorithm}: use {self.algorithm}.load()"
            )
        attributes, state = self.attributes(custom_objects), self._stamp.get("state", {})
        return SavedModel(algorithm, attributes, state, *self.tensors(device), int(self._stamp["format_version"]))
