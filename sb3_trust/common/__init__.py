"""The two public modules that mirror SB3's: `evaluation` and `callbacks`."""
