"""The scripts that make every published figure. Run one with `python -m examples.benchmarks.<name>`."""
