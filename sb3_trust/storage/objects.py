"""Files that hold one pickled object: a replay buffer, or the statistics of a ``VecNormalize``."""

import pickle
from typing import TypeVar

from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from sb3_trust.storage.classes import NeedsCode
from sb3_trust.storage.files import PathOrStream, atomic_write, read_whole
from sb3_trust.storage.unpickler import unpickle

T = TypeVar("T")


def save_object(value: object, destination: PathOrStream) -> None:
    with atomic_write(destination, ".pkl") as file:
        pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)


def load_object(path: PathOrStream, kind: type[T], noun: str, allow_pickle: bool = False) -> T:
    """:param noun: what errors call a ``kind``, with its article"""
    pickled, source = read_whole(path, ".pkl")
    try:
        value = unpickle(pickled, allow_pickle)
    except NeedsCode as error:
        raise ValueError(
            f"{source} holds {error}, so reading it would run code. If you trust the file, pass allow_pickle=True."
        ) from None
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{source} is damaged, cut off or not {noun} ({error})") from error
    if not isinstance(value, kind):
        raise ValueError(f"{source} holds a {type(value).__name__}, not {noun}")
    return value


def load_vec_normalize(path: PathOrStream, venv: VecEnv, allow_pickle: bool = False) -> VecNormalize:
    """Do what ``VecNormalize.load`` does, without running code from the file.

    :param path: a file that ``VecNormalize.save`` wrote
    :param venv: the env to wrap
    :param allow_pickle: whether the file may run code. Only for files that you trust.
    """
    normalizer = load_object(path, VecNormalize, "a VecNormalize", allow_pickle)
    normalizer.set_venv(venv)
    return normalizer
