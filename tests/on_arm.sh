#!/bin/sh
# Builds the package for 64-bit Arm and tests its kernels under qemu.
# Takes a folder with Debian's arm64 Python, and with the tests' packages in `packages`.
set -eu
root=$1 checkout=$(pwd)
python() {
    cpu=$1
    shift
    PYTHONPATH="$root/packages" qemu-aarch64 -cpu "$cpu" -L "$root" "$root/usr/bin/python3" "$@"
}

# setup.py runs as it would on Arm, but it starts a cross compiler, which runs at full speed.
export CC=${CC:-aarch64-linux-gnu-gcc} CXX=${CXX:-aarch64-linux-gnu-g++}
rm -rf "$root/built"
CPPFLAGS="-idirafter $root/usr/include" \
    python max setup.py -q build --build-base "$root/built" --build-lib "$root/built/lib"
cd "$root/built/lib"

# The Cortex-A72 lacks the dot product, and the Neoverse N1 has it.
sets='from rollout_engine import _native; print(*_native.instruction_sets())'
test "$(python cortex-a72 -c "$sets")" = "portable"
test "$(python neoverse-n1 -c "$sets")" = "portable-dot portable"
# These take minutes under qemu, or run no code that differs on Arm.
left_out='smollm2 or native_experts or (native_kernels and (linear or training))'
left_out="$left_out or update or published or reference or fits_16_bits or two_ranks"
python neoverse-n1 -m pytest -q -o pythonpath= \
    "$checkout"/tests/test_lora_kernels.py "$checkout"/tests/test_mrope_kernel.py \
    "$checkout"/tests/test_kernels.py "$checkout"/tests/test_sum_trees.py \
    "$checkout"/tests/test_noise.py "$checkout"/tests/test_int8.py "$checkout"/tests/test_fp8.py \
    "$checkout"/tests/test_compute_dtype.py "$checkout"/tests/test_training_kernels.py \
    "$checkout"/tests/test_row_kernels.py "$checkout"/tests/test_attention_shapes.py \
    "$checkout"/tests/test_delta_kernel.py -k "not ($left_out)"
