"""Atomic files, the one unpickler, the table of moves, and every migration."""
