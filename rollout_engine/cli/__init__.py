"""The `rollout-engine` command."""
