"""The HTTP server that `rollout-engine serve` runs."""
