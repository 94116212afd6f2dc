"""Under emulation: a built extension picks the expected instruction set, and multiplies on it."""

import sys

import numpy as np

sys.path.insert(0, sys.argv[1])
import _native

best = _native.instruction_sets()[0]
assert best == sys.argv[2], best
device, kind = _native.Device(best, 2), _native.ElementType.float32
weight, x = (np.random.default_rng(0).random((rows, 50), np.float32) for rows in (70, 9))
matrix, program = (
    _native.Matrix(device, 70, _native.SumTree([0, 50], []), kind, _native.Epilogue.NONE, False),
    _native.Program(device),
)
matrix.bind(np.zeros(matrix.storage_bytes, np.uint8))
matrix.write_rows(0, weight.view(np.uint8), kind)
program.linear(x, matrix, y := np.zeros((9, 70), np.float32))
program.run(9)
np.testing.assert_allclose(y, x @ weight.T, rtol=1e-5)
print(f"runs on {best}")
