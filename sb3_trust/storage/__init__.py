"""Atomic files, the one unpickler, the table of moves, and every migration."""

from sb3_trust.storage.objects import load_vec_normalize

__all__ = ["load_vec_normalize"]
