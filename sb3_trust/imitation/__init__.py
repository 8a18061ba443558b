"""Learning from demonstrations."""

__all__: list[str] = []
