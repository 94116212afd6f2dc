"""Spends rollouts where the trainer can learn from them."""
