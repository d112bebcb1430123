"""The benchmarks. `python -m benchmarks` runs them all, and writes the tables of docs/benchmarks.md."""
