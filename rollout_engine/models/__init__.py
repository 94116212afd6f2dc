"""Architectures, written once over the Kernels protocol, and the loading of their weights."""
