"""Side-by-side benchmarks of rollout_engine and its peers: `python -m bench --help`."""
