"""The model under test as the harness needs it: files, tokenizer, shape and a reference score."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers

from bench.roofline import ModelShape
from bench.workers.protocol import Job

FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]


class Checkpoint:
    def __init__(self, model: str) -> None:
        transformers.utils.logging.disable_progress_bar()
        if Path(model).is_dir():
            self.folder = Path(model).resolve()
            self.name = self.folder.name  # results carry no local paths
        else:
            snapshot = huggingface_hub.snapshot_download(
                model, allow_patterns=FILES, ignore_patterns=["*/*"]
            )
            self.folder, self.name = Path(snapshot), model
        self._config: Any = transformers.AutoConfig.from_pretrained(self.folder)
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.folder)

    @cached_property
    def shape(self) -> ModelShape:
        config = self._config
        heads = config.num_attention_heads
        recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
        shape = ModelShape(
            layers=config.num_hidden_layers - recurrent,
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
            vocab=config.vocab_size,
            weight_bytes=(config.dtype or torch.float32).itemsize,
        )
        if not recurrent:
            return shape
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        widths = 2 * keys + 3 * values + 2 * config.linear_num_value_heads + 3 * shape.intermediate
        gates = shape.layers * heads * shape.head_dim
        return replace(
            shape,
            other_weights=shape.hidden * (recurrent * widths + gates),
            state_values=recurrent * config.linear_key_head_dim * values,
        )

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._reference.parameters())

    @contextmanager
    def on_disk(self, cache: Path) -> Iterator[Path]:
        """A folder with the weights, for engines that load nothing else."""
        yield self.folder

    @cached_property
    def stop_ids(self) -> list[int]:
        ids = self._reference.generation_config.eos_token_id
        return [ids] if isinstance(ids, int) else list(ids or [self._tokenizer.eos_token_id])

    @cached_property
    def ordinary_ids(self) -> list[int]:
        special = set(self._tokenizer.added_tokens_decoder)
        return [i for i in range(self._tokenizer.vocab_size) if i not in special]

    def chat(self, question: str) -> list[int]:
        if self._tokenizer.chat_template is None:
            return list(self._tokenizer(question)["input_ids"])
        messages = [{"role": "user", "content": question}]
        encoded = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True
        )
        return list(encoded["input_ids"])

    @torch.inference_mode()
    def logprob_errors(
        self, job: Job, token_ids: list[list[int]], logprobs: list[list[float]]
    ) -> torch.Tensor:
        """The distance of each of an engine's log-probabilities from a plain fp32 forward pass."""
        errors = []
        for index, (tokens, reported) in enumerate(zip(token_ids, logprobs, strict=True)):
            ids = torch.tensor([job.prompts[index // job.n] + tokens[:-1]])
            logits = self._reference(ids, logits_to_keep=len(tokens)).logits[0]
            expected = logits.log_softmax(dim=-1)[range(len(tokens)), tokens]
            errors.append((expected - torch.tensor(reported)).abs())
        return torch.cat(errors)

    @cached_property
    def _reference(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
