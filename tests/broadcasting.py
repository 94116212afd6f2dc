"""A trainer's side of a weight group, over gloo. As a script it takes calls on its input."""

import json
import os
import socket
import subprocess
import sys
from datetime import timedelta

import torch
from safetensors.torch import load_file
from torch import distributed

TIMEOUT = timedelta(seconds=60)


def as_bytes(tensor):
    return tensor.detach().flatten().view(torch.uint8)


def one_by_one(tensors, size):
    return tensors


def concatenated(tensors, size):
    """As vLLM packs up to 0.34."""
    buffers = [torch.empty(0, dtype=torch.uint8)]
    for tensor in tensors:
        if len(buffers[-1]) > size:
            buffers.append(as_bytes(tensor))
        else:
            buffers[-1] = torch.cat([buffers[-1], as_bytes(tensor)])
    return buffers


def chunked(tensors, size):
    """As vLLM packs from 0.35 on. -1 marks the padding."""
    padded = [
        torch.nn.functional.pad(as_bytes(t).short(), (0, -t.nbytes % 16), value=-1) for t in tensors
    ]
    chunks = torch.cat(padded).split(size // 16 * 16)
    return [chunk[: (chunk >= 0).nonzero().max() + 1].byte() for chunk in chunks]


class Broadcaster:
    def __init__(self):
        self.groups = {}

    def listen(self):
        self.listener = socket.create_server(("127.0.0.1", 0))
        return self.listener.getsockname()[1]

    def connect(self, name):
        """A named group is made by torch's helper, as slime and AReaL make theirs."""
        port, fd = self.listener.getsockname()[1], self.listener.detach()
        store = distributed.TCPStore(
            "127.0.0.1", port, 2, True, TIMEOUT, master_listen_fd=fd, use_libuv=False
        )
        if name is None:
            self.groups[name] = distributed.ProcessGroupGloo(store, 0, 2, TIMEOUT)
            return
        if name in self.groups:
            distributed.destroy_process_group(self.groups.pop(name))
        c10d = distributed.distributed_c10d
        group, _ = c10d._new_process_group_helper(
            2, 0, [], "gloo", distributed.PrefixStore(name, store), name, timeout=TIMEOUT
        )
        c10d._world.pg_group_ranks[group] = {0: 0, 1: 1}
        self.groups[name] = group

    def send(self, name, file, names, packing="one_by_one", size=None):
        tensors = load_file(file)
        self.broadcast(name, globals()[packing]([tensors[each] for each in names], size))

    def broadcast(self, name, buffers):
        for buffer in buffers:
            self.groups[name].broadcast(buffer, 0).wait()


class TrainerProcess:
    def __init__(self):
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        )

    def start(self, *call):
        print(json.dumps(call), file=self.process.stdin, flush=True)

    def result(self):
        while not (line := self.process.stdout.readline()).startswith("result "):
            assert line, "the trainer has died"
        return json.loads(line.removeprefix("result "))

    def call(self, *call):
        self.start(*call)
        return self.result()

    def kill(self):
        with self.process:
            self.process.kill()


if __name__ == "__main__":
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    broadcaster = Broadcaster()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print("\nresult", json.dumps(getattr(broadcaster, method)(*arguments)), flush=True)
