"""llama.cpp through its batch API: a prompt is decoded once, and its group shares the result."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

from bench.workers.protocol import Job, Output
from bench.workers.sampling import sample

BATCH_TOKENS = 512


class Row(NamedTuple):
    token: int
    position: int
    sequence: int
    wants_logits: bool


class Engine:
    def __init__(self, model: str, threads: int) -> None:
        llama.llama_backend_init()
        self.versions = {
            "llama-cpp-python": llama.__version__,
            "build": llama.llama_print_system_info().decode().strip(),
        }
        params = llama.llama_model_default_params()
        params.n_gpu_layers = 0
        params.load_mode = llama.LLAMA_LOAD_MODE_NONE  # a mapped file would miss the huge pages
        self._model = llama.llama_model_load_from_file(model.encode(), params)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {model}")
        self._vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model))
        self._batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self._threads = threads
        self._context: Any = None

    def prepare(self, job: Job) -> None:
        """A context's sequences and cells are fixed when it is made, so each job gets its own."""
        if self._context:
            llama.llama_free(self._context)
        sequences = len(job.prompts) * job.n
        params = llama.llama_context_default_params()
        params.n_seq_max = sequences
        params.n_batch = params.n_ubatch = BATCH_TOKENS
        params.n_threads = params.n_threads_batch = self._threads
        # Only a unified cache shares a prompt's cells, and only flash attention then skips the
        # cells of other sequences. This pair was the fastest and the smallest of the four.
        params.kv_unified = True
        params.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
        # Room for the worst case, since a full cache is an error. llama.cpp touches all of it.
        params.n_ctx = sum(map(len, job.prompts)) + sequences * job.max_new_tokens
        self._context = llama.llama_init_from_model(self._model, params)
        if not self._context:
            raise RuntimeError(f"llama.cpp could not make a context of {params.n_ctx} tokens")

    def generate(self, job: Job) -> Output:
        memory = llama.llama_get_memory(self._context)
        rng = np.random.default_rng(job.seed)
        live = list(range(len(job.prompts) * job.n))
        output = Output([[] for _ in live], [[] for _ in live], [])

        logits = np.repeat([self._prefill(job, g) for g in range(len(job.prompts))], job.n, axis=0)
        while True:
            rows = []
            for sequence, row in zip(live, logits, strict=True):
                token, logprob = sample(row, rng.random())
                tokens = output.token_ids[sequence]
                tokens.append(token)
                output.logprobs[sequence].append(logprob)
                if token in job.stop_ids or len(tokens) == job.max_new_tokens:
                    output.finish_times.append(time.perf_counter())
                    llama.llama_memory_seq_rm(memory, sequence, -1, -1)
                else:
                    position = len(job.prompts[sequence // job.n]) + len(tokens) - 1
                    rows.append(Row(token, position, sequence, True))
            if not rows:
                return output
            live = [row.sequence for row in rows]
            self._decode(rows)
            logits = self._logits(len(rows))

    def _prefill(self, job: Job, group: int) -> NDArray[np.float32]:
        """Gives the prompt to every sequence of the group, and returns its last logits."""
        prompt, first = job.prompts[group], group * job.n
        rows = [Row(token, i, first, i == len(prompt) - 1) for i, token in enumerate(prompt)]
        for start in range(0, len(rows), BATCH_TOKENS):
            self._decode(rows[start : start + BATCH_TOKENS])
        memory = llama.llama_get_memory(self._context)
        for sibling in range(first + 1, first + job.n):
            llama.llama_memory_seq_cp(memory, first, sibling, -1, -1)
        return np.array(self._logits(1)[0])

    def _decode(self, rows: Sequence[Row]) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.pos[i], batch.logits[i] = (
                row.token,
                row.position,
                row.wants_logits,
            )
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, row.sequence
        if status := llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _logits(self, rows: int) -> NDArray[np.float32]:
        """A [rows, vocabulary] view of llama.cpp's buffer, valid until the next decode."""
        pointer = llama.llama_get_logits(self._context)
        return np.ctypeslib.as_array(pointer, shape=(rows, self._vocab_size))
