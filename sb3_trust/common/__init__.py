"""What the algorithm families share. Only `evaluation` and `callbacks` are public."""
