"""The model families, and the registry that finds the family of a config."""
