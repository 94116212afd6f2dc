"""The one definition of FP8, whose codes are E4M3. Faster quantisers give the same bits."""

from torch import Tensor

from rollout_engine.kernels.quantised import FP8, Quantised, Tiling, peaks_of, spread

LARGEST = 448.0


def quantise(x: Tensor, tiling: Tiling) -> Quantised:
    """A NaN or an infinity makes its block's scale NaN, and so every product with that block."""
    x = x.float()
    scales = peaks_of(x, tiling) * (1 / LARGEST)  # torch on a GPU would not divide
    scales += scales - scales  # turns infinity into NaN
    codes = (x / spread(scales, tiling, x.shape)).clamp(-LARGEST, LARGEST).to(FP8)
    return Quantised(codes, scales, tiling)
