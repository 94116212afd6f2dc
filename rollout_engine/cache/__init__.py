"""Bookkeeping of the KV cache: which pages are held, and what they hold. No tensors."""
