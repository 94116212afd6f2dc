"""Small runs of TRL's trainers."""

import subprocess
import sys

from datasets import Dataset
from sums import problems
from tiny import EOS, make_model, make_tokenizer
from trl import RLOOConfig, RLOOTrainer
from trl.chat_template_utils import qwen3_chat_template
from with_trl import make_trainer, rewards

MISMATCH = "sampling/sampling_logp_difference/max"


def tiny_model(kind="llama", **overrides):
    return make_model(kind, eos_token_id=EOS, pad_token_id=EOS, **overrides)


def tiny_trainer(folder, model=None, **changes):
    settings = {"prompts": 2, "max_steps": 3, "max_completion_length": 16, "learning_rate": 1e-3}
    settings |= {"processing_class": make_tokenizer(), "output_dir": str(folder)}
    return make_trainer(model or tiny_model(), **settings | changes)


def tiny_rloo_trainer(folder, model=None, peft_config=None, **changes):
    settings = {"use_cpu": True, "bf16": False, "logging_steps": 1, "report_to": "none"}
    settings |= {"num_generations": 4, "max_completion_length": 8, "beta": 0.0}
    settings |= {"learning_rate": 1e-2, "max_steps": 2, "save_strategy": "no"}
    return RLOOTrainer(
        model or tiny_model(),
        rewards,
        RLOOConfig(str(folder), **settings | changes),
        Dataset.from_list(problems(2)),
        processing_class=make_tokenizer(),
        peft_config=peft_config,
    )


def add(a: int) -> int:
    """Adds one.

    Args:
        a: The number.
    """
    return a + 1


def trainer_with_a_tool(folder, monkeypatch, **changes):
    """A random model calls no tool, so the first eight turns are read as calls."""
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    turns = iter([{"tool_calls": [call]}] * 8)
    monkeypatch.setattr(
        "trl.trainer.grpo_trainer.parse_response",
        lambda _, ids, *a, **k: {"role": "assistant", "content": "x" * ids[0]} | next(turns, {}),
    )
    tokenizer = make_tokenizer()
    tokenizer.chat_template = qwen3_chat_template
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    settings = {"per_device_train_batch_size": 8, "max_completion_length": 200, "max_steps": 1}
    return make_trainer(
        make_model(vocab_size=len(tokenizer), max_position_embeddings=2048),
        processing_class=tokenizer,
        tools=[add],
        output_dir=str(folder),
        generation_kwargs={"max_tokens": 6},
        **settings | changes,
    )


def small_trainer(folder, **changes):
    """SmolLM2, on the same prompt in every step."""
    settings = {"prompts": 1, "per_device_train_batch_size": 4, "num_generations": 4}
    settings |= {"max_steps": 2, "max_completion_length": 12}
    return make_trainer(output_dir=str(folder), **settings | changes)


def train(trainer):
    """Each logged metric, by step. The completions of each step are under "groups"."""
    steps, generation = [], trainer.vllm_generation
    generate = generation.generate

    def recording(**request):
        result = generate(**request)
        steps.append(generation.groups)
        return result

    generation.generate = recording
    trainer.train()
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    return {name: [log[name] for log in logs] for name in logs[0]} | {"groups": steps}


def completions(groups):
    return {(*group.prompt_ids, *rollout.token_ids) for group in groups for rollout in group}


def in_two_processes(function, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", "--no-python", sys.executable, "-c"]
    code = f"import sys; sys.path[:0] = {sys.path}; import {function.__module__} as module; "
    code += f"module.{function.__name__}(*{arguments})"
    subprocess.run([*command, code], check=True, timeout=200)
