"""transformers' `generate`, spared the three costs that a careful user would spare it.

A prompt is prefilled once and its cache repeated; finished rows leave the batch every few tokens;
and log-probabilities are taken step by step, since `output_scores` keeps every step's logits.
"""

import time
from typing import Any

import torch
import transformers

from bench.workers.protocol import Job, Output

TOKENS_PER_CALL = 16


class Recorder:
    """Sees each step's logits as a logits processor, then its tokens as a stopping criterion."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._stop_ids = set(job.stop_ids)
        self.sequences = list(range(len(job.prompts) * job.n))  # which rollout each row holds
        self.output = Output([[] for _ in self.sequences], [[] for _ in self.sequences], [])
        self._logprobs = torch.empty(0)

    def see_logits(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._logprobs = scores.log_softmax(dim=-1)
        return scores

    def see_tokens(self, input_ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
        tokens = input_ids[:, -1].tolist()
        logprobs = self._logprobs.gather(1, input_ids[:, -1:])[:, 0].tolist()
        for sequence, token, logprob in zip(self.sequences, tokens, logprobs, strict=True):
            if not self.finished(sequence):
                self.output.token_ids[sequence].append(token)
                self.output.logprobs[sequence].append(logprob)
                if self.finished(sequence):
                    self.output.finish_times.append(time.perf_counter())
        return torch.tensor([self.finished(s) for s in self.sequences], device=input_ids.device)

    def finished(self, sequence: int) -> bool:
        tokens = self.output.token_ids[sequence]
        stopped = bool(tokens) and tokens[-1] in self._stop_ids
        return stopped or len(tokens) == self.job.max_new_tokens


class Engine:
    def __init__(self, model: str, threads: int) -> None:
        self.versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
        torch.set_num_threads(threads)
        self._model = self._load(model)
        # Drop the checkpoint's sampling defaults and end ids: the recorder decides when to stop.
        self._model.generation_config = transformers.GenerationConfig.from_dict(
            {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "pad_token_id": 0}
        )

    def _load(self, model: str) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def prepare(self, job: Job) -> None:
        torch.manual_seed(job.seed)

    @torch.inference_mode()
    def generate(self, job: Job) -> Output:
        ids, mask, cache = self._prefill(job)
        recorder = Recorder(job)
        while recorder.sequences:
            ids = self._model.generate(
                ids,
                attention_mask=mask,
                past_key_values=cache,
                max_new_tokens=TOKENS_PER_CALL,
                logits_processor=[recorder.see_logits],
                stopping_criteria=[recorder.see_tokens],
            )
            mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1)
            keep = [i for i, s in enumerate(recorder.sequences) if not recorder.finished(s)]
            if len(keep) < len(ids):
                recorder.sequences = [recorder.sequences[i] for i in keep]
                ids, mask = ids[keep], mask[keep]
                cache.reorder_cache(ids.new_tensor(keep))
        return recorder.output

    def _prefill(self, job: Job) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """Left-padded ids and mask, a row a rollout, and a cache of all but the last column."""
        width = max(map(len, job.prompts))
        ids = torch.tensor([[0] * (width - len(p)) + p for p in job.prompts])
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in job.prompts])
        ids, mask = ids.to(self._model.device), mask.to(self._model.device)
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
        cache = self._model.base_model(
            ids[:, :-1], attention_mask=mask[:, :-1], position_ids=positions[:, :-1], use_cache=True
        ).past_key_values
        # Recurrent layers have no batch_repeat_interleave.
        cache.reorder_cache(torch.arange(len(ids), device=ids.device).repeat_interleave(job.n))
        return ids.repeat_interleave(job.n, dim=0), mask.repeat_interleave(job.n, dim=0), cache
