"""Pure tensor mathematics: no SB3 and no state. Private to the package."""
