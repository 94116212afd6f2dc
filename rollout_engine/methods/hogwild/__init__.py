"""Hogwild!: workers that write one answer through a shared attention cache."""
