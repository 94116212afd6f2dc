"""Keeps many connections busy while clients leave, and a trainer pauses, sleeps and updates.

Every request must get exactly one answer or error, and every page must come back. The model is
tiny, so that as many requests as possible pass through the server.
"""

import argparse
import asyncio
import json
import random
import resource
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from bench.http_client import Connection, Server, call_once, read_metrics, served

VOCABULARY, PROMPTS = 256, 500
LEAVING, STREAMING, INVALID = 0.15, 0.3, 0.02  # shares of the requests
PATIENCE_SECONDS = 120
PARTS = 5  # of the run, for each of which the memory is reported


def save_model(folder: Path, seed: int) -> None:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def outcome(body: dict[str, Any], status: int, answer: bytes) -> str:
    """Raises unless the answer is whole, is this request's, and ends each choice exactly once."""
    if body["temperature"] < 0:
        assert (status, json.loads(answer)["error"]["param"]) == (400, "temperature"), answer
        return "refused"
    assert status == 200, answer
    parts = [answer]
    if body["stream"]:
        _, *parts, end = answer.split(b"data: ")
        assert end == b"[DONE]\n\n", answer
    chunks = list(map(json.loads, parts))
    assert {chunk.get("id") for chunk in chunks} == {f"cmpl-{body['request_id']}"}, answer
    ends = [choice for chunk in chunks for choice in chunk["choices"] if choice["finish_reason"]]
    assert sorted(choice["index"] for choice in ends) == list(range(body["n"])), answer
    return "aborted" if any(choice["finish_reason"] == "abort" for choice in ends) else "answered"


async def client(port: int, number: int, deadline: float, counts: Counter[str]) -> None:
    rng, connection = random.Random(number), await Connection.open(port)
    while time.monotonic() < deadline:
        counts["sent"] += 1
        of_prompt = random.Random(rng.randrange(PROMPTS))
        body = {
            "request_id": str(counts["sent"]),
            "prompt": of_prompt.choices(range(VOCABULARY), k=of_prompt.randint(1, 100)),
            "n": rng.choice([1, 1, 1, 4]),
            "max_tokens": rng.randint(1, 100),
            "temperature": -1 if rng.random() < INVALID else 1,
            "stream": rng.random() < STREAMING,
            "logprobs": rng.choice([None, 0, 2]),
        }
        connection.send("/v1/completions", body)
        leaves = rng.random() < LEAVING
        seconds = rng.expovariate(1) if leaves else PATIENCE_SECONDS
        try:
            counts[outcome(body, *await asyncio.wait_for(connection.receive(), seconds))] += 1
        except asyncio.TimeoutError:
            assert leaves, f"no answer to {body}"
            counts["left"] += 1
            connection.close()
            connection = await Connection.open(port)
    connection.close()


async def trainer(port: int, folders: list[Path], deadline: float, counts: Counter[str]) -> None:
    rng = random.Random(0)
    around = {
        "live updates": (),
        "pauses": ("/pause?mode=keep", "/resume"),
        "aborts": ("/pause?mode=abort", "/resume"),
        "sleeps": ("/sleep?level=1", "/wake_up"),
    }
    while time.monotonic() < deadline:
        await asyncio.sleep(rng.uniform(2, 8))
        name = rng.choice(list(around))
        for path in around[name][:1]:
            await call_once(port, path, {})
            await asyncio.sleep(rng.uniform(0, 1))
        await call_once(port, "/update_weights", {"weight_dir": str(rng.choice(folders))})
        for path in around[name][1:]:
            await call_once(port, path, {})
        counts[name] += 1


async def resident_mib(pid: int, deadline: float) -> list[float]:
    process, samples = psutil.Process(pid), []
    while time.monotonic() < deadline:
        samples.append(process.memory_info().rss / 2**20)
        await asyncio.sleep(0.5)
    return samples


async def soak(server: Server, folders: list[Path], connections: int, seconds: float) -> None:
    deadline, requests, events = time.monotonic() + seconds, Counter[str](), Counter[str]()
    memory = asyncio.create_task(resident_mib(server.pid, deadline))
    await asyncio.gather(
        trainer(server.port, folders, deadline, events),
        *(client(server.port, number, deadline, requests) for number in range(connections)),
    )
    await asyncio.sleep(1)  # for the last clients that left
    metrics, samples = await read_metrics(server.port), await memory
    size = len(samples) // PARTS
    parts = [median(samples[part * size : (part + 1) * size]) for part in range(PARTS)]
    print(f"{connections:,} connections for {seconds:g} seconds")
    for counts in (requests, events):
        print(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    print("median MiB in each fifth of the run:", ", ".join(f"{part:.0f}" for part in parts))
    left = ("kv_cache_usage_perc", "num_requests_running", "num_requests_waiting")
    print("at the end:", ", ".join(f"{name} {metrics[f'vllm:{name}']:g}" for name in left))
    if any(metrics[f"vllm:{name}"] for name in left):
        raise SystemExit("pages or sequences have leaked")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.server_soak", description=__doc__)
    parser.add_argument("--connections", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=300, help="default: %(default)s")
    args, server_flags = parser.parse_known_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(seed)) for seed in range(2)]
        for seed, folder in enumerate(folders):
            save_model(folder, seed)
        with served(str(folders[0]), "--threads", "1", *server_flags) as server:
            asyncio.run(soak(server, folders, args.connections, args.seconds))


if __name__ == "__main__":
    main()
