"""The receiving end of vLLM's `PyNcclCommunicator`, which calls NCCL without torch's groups."""

import ctypes
import pickletools
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

_UNIQUE_ID_KEY = "broadcast_from/0/0"  # the first object that a StatelessProcessGroup broadcasts
_UNIQUE_ID_BYTES = 128
_UINT8, _FLOAT32, _SUM = 1, 7, 0  # from nccl.h


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * _UNIQUE_ID_BYTES),)


def read_unique_id(store: Any) -> bytes:
    """The trainer has pickled it. It is picked out of the opcodes, and none of them is run."""
    operands = [operand for _, operand, _ in pickletools.genops(store.get(_UNIQUE_ID_KEY))]
    found = [x for x in operands if isinstance(x, bytes) and len(x) == _UNIQUE_ID_BYTES]
    if len(found) != 1:
        raise ValueError("the trainer's first message is not an NCCL id")
    return found[0]


class NcclCommunicator:
    """Its calls go to the current stream of the current device."""

    def __init__(self, unique_id: bytes, rank: int, world_size: int) -> None:
        self._library = ctypes.CDLL("libnccl.so.2")  # torch has already loaded it
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._handle = c_void_p()
        identity = _UniqueId.from_buffer_copy(unique_id)
        self._call("ncclCommInitRank", byref(self._handle), world_size, identity, rank)
        # The trainer warms its communicator up with this sum, and waits until every rank joins in.
        self._run("ncclAllReduce", torch.zeros(1, device="cuda"), 1, _FLOAT32, _SUM)

    def receive(self, tensor: Tensor) -> None:
        self._run("ncclBroadcast", tensor, tensor.nbytes, _UINT8, 0)

    def abort(self) -> None:
        self._call("ncclCommAbort", self._handle)

    def _run(self, collective: str, tensor: Tensor, count: int, *arguments: int) -> None:
        data, stream = c_void_p(tensor.data_ptr()), torch.cuda.current_stream()
        where = self._handle, c_void_p(stream.cuda_stream)
        self._call(collective, data, data, c_size_t(count), *map(c_int, arguments), *where)
        stream.synchronize()

    def _call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function}: {self._library.ncclGetErrorString(status).decode()}")
