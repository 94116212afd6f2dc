"""The first run on a GPU: checks each kernel at a model's shapes, and picks its configurations.

`first_run.check_and_tune` is for an engine, and remembers its result. `tuner.tune` always runs, and
returns every figure.
"""
