"""Rollouts of several turns, between which the caller's tools respond."""
