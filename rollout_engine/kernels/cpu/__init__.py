"""The tuned CPU back end: a thin layer over the kernels in csrc/cpu."""

from rollout_engine.kernels.cpu.kernels import CpuKernels, describe

__all__ = ["CpuKernels", "describe"]
