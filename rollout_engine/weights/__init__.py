"""Reads weights from checkpoints and trainers: names, LoRA, FP8 and precision."""
