"""OpenRLHF's rollouts on the engine: `python -m rollout_engine.adapters.openrlhf`."""
