"""Partial rollouts (APRIL): groups that are carried from one `collect` to the next."""
