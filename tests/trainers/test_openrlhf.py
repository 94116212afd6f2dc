"""OpenRLHF's command line, sample generator and weight broadcast, on our actors.

Its training actors need a GPU, so each run stops where they would start, and replays their calls.
"""

import os
import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from isolation import require_isolation
from tiny import EOS, make_model, make_tokenizer, oracle_logits, picked

require_isolation()

import ray  # noqa: E402
import with_openrlhf  # noqa: E402
from sums import MODEL, problems  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from rollout_engine.adapters.openrlhf import stand_in  # noqa: E402

# OpenRLHF imports these in every process, and only its training actors use them.
NEED_A_GPU = {
    "deepspeed": ["runtime", "runtime.zero", "runtime.zero.partition_parameters"],
    "flash_attn": ["bert_padding", "utils", "utils.distributed"],
}
MOCK = """
import sys, unittest.mock
zero = unittest.mock.MagicMock()
for name in {}:
    sys.modules[f"{{__name__}}.{{name}}"] = unittest.mock.MagicMock()
"""


@pytest.fixture(scope="session", autouse=True)
def importable_without_a_gpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mocks")
    for package, modules in NEED_A_GPU.items():
        (folder / package).mkdir()
        (folder / package / "__init__.py").write_text(MOCK.format(modules))
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = str(folder)
    stand_in.install()


class TrainersWouldStart(Exception):
    pass


class Run:
    def __init__(self, model, tokenizer, strategy, engines):
        from openrlhf.trainer.ppo_utils.samples_generator import SamplesGenerator

        self.model, self.strategy, self.vllm_engines = model, strategy, engines
        chat = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
        batches = [(["sums"], [chat(p["prompt"])], [p["answer"]], [None]) for p in problems(4)]
        self._generator = partial(SamplesGenerator, strategy, batches, None, tokenizer, engines)
        self.actor = SimpleNamespace(model=SimpleNamespace(module=model))
        self.use_cuda_ipc = False

    def generate(self):
        samples, *_ = self._generator().generate_samples(max_len=200, max_new_tokens=10)
        assert len(samples) == 16 and all(sample.rewards is not None for sample in samples)
        return samples

    def mismatch(self, samples):
        gaps = []
        for sample in samples:
            ids, new = sample.sequences[0].tolist(), int(sample.action_mask.sum())
            logits = oracle_logits(self.model, ids[:-new], ids[-new:])
            logits[0, self.model.config.eos_token_id] = -torch.inf  # OpenRLHF asks for min_tokens=1
            expected = torch.tensor(picked(logits.log_softmax(-1), ids[-new:]))
            gaps.append((sample.rollout_log_probs[0, -new:] - expected).abs().max())
        return max(gaps)

    def train_and_broadcast(self):
        from openrlhf.trainer.ray import ppo_actor

        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter *= 1.01
        with (
            patch.multiple(torch.cuda, current_device=lambda: "cpu", current_stream=lambda: None),
            patch.object(torch.distributed, "get_rank", lambda: 0),
            patch.object(ppo_actor, "torch_dist_barrier_and_cuda_sync"),
        ):
            ppo_actor.ActorPPOTrainer._init_vllm_sync_group(self, "gloo")
            if self.strategy.args.vllm.enable_sleep:
                self.call("wake_up", tags=["weights"])
            ppo_actor.ActorPPOTrainer.broadcast_to_vllm(self)

    def call(self, method, **keywords):
        return ray.get([getattr(e, method).remote(**keywords) for e in self.vllm_engines])

    def total(self, name):
        return sum(stats[name] for stats in self.call("stats"))


@contextmanager
def launched(model, tokenizer, flags):
    def stop(*_, **__):
        raise TrainersWouldStart(sys._getframe(1).f_locals)

    # The GPUs are only what Ray counts.
    local = partial(ray.init, address="local", include_dashboard=False, num_cpus=8, num_gpus=2)
    try:
        with (
            patch.object(ray, "init", local),
            patch("openrlhf.trainer.ray.launcher.RayActorGroup", stop),
            pytest.raises(TrainersWouldStart) as stopped,
        ):
            with_openrlhf.main([*flags.split(), "--rollout_engine.dtype=float32"])
        [state] = stopped.value.args
        yield Run(model, tokenizer, state["strategy"], state["vllm_engines"])
    finally:
        ray.shutdown()


def distinct(samples):
    return {tuple(sample.sequences[0].tolist()) for sample in samples}


def test_smollm2_on_the_trainers_gpu_with_sleep_drafts_and_reuse():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    flags = "--rollout_engine.speculation always --rollout_engine.lenience 1.65"
    with launched(model, AutoTokenizer.from_pretrained(MODEL), flags) as run:
        first = run.generate()
        assert run.mismatch(first) < 1e-4
        assert run.total("groups") == 4 and run.total("accepted_tokens") > 0
        run.train_and_broadcast()
        assert run.mismatch(first) > 1e-2 and run.mismatch(run.generate()) < 1e-4
        assert run.total("version") == 1 and run.total("reused_tokens") > 0


@pytest.mark.parametrize(
    ("flags", "engines"),
    [
        ("--vllm.num_engines 2 --rollout_engine.refresh 0", 2),
        ("--vllm.tensor_parallel_size 2", 1),
    ],
)
def test_on_gpus_of_its_own(tmp_path, monkeypatch, flags, engines):
    monkeypatch.setattr(with_openrlhf, "ON_ONE_GPU", "")
    model, tokenizer = make_model(eos_token_id=EOS, pad_token_id=EOS), make_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    flags += f" --actor.model_name_or_path {tmp_path} --rollout_engine.threads 1"
    with launched(model, tokenizer, flags) as run:
        first = run.generate()
        assert len(distinct(first + run.generate())) == 32
        run.train_and_broadcast()
        after = run.generate()
        assert run.total("version") == engines and run.mismatch(after) < 1e-4
        assert bool(distinct(after) & distinct(first)) == ("refresh" in flags)
