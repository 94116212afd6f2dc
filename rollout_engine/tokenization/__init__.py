"""Turns prompts into token ids, and sampled ids into text."""
