"""The version of NVIDIA's driver. It needs neither Triton nor cuda-bindings."""

import re
from contextlib import suppress
from pathlib import Path


def driver_version(root: Path = Path("/")) -> str:
    """WSL and some sandboxes do not show it."""
    with suppress(OSError):
        if found := re.search(r"\d+\.[\d.]+", (root / "proc/driver/nvidia/version").read_text()):
            return found[0]
    return "unknown"
