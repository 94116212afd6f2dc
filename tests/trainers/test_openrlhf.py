"""OpenRLHF's command line, sample generator and weight broadcast, on our actors.

Its training actors need a GPU, so each run stops where they would start, and replays their calls.
"""

import os
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from guarded import Machine
from isolation import require_isolation
from tiny import EOS, make_model, make_tokenizer, oracle_logits, picked

require_isolation()

import ray  # noqa: E402
import with_openrlhf  # noqa: E402
from sums import MODEL, problems  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

from rollout_engine import ArgumentError  # noqa: E402
from rollout_engine.adapters.openrlhf import stand_in  # noqa: E402

# OpenRLHF imports these in every process, and only its training actors use them.
NEED_A_GPU = {
    "deepspeed": ["runtime", "runtime.zero", "runtime.zero.partition_parameters"],
    "flash_attn": ["bert_padding", "utils", "utils.distributed"],
}
FP32 = "--rollout_engine.dtype=float32"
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
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(folder)]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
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

    def generate(self, **sampling):
        samples, *_ = self._generator().generate_samples(max_len=200, max_new_tokens=10, **sampling)
        assert len(samples) == 16 and all(sample.rewards is not None for sample in samples)
        return samples

    def mismatch(self, samples):
        gaps = []
        for sample in samples:
            ids, new = sample.sequences[0].tolist(), int(sample.action_mask.sum())
            logits = oracle_logits(self.model, ids[:-new], ids[-new:])
            expected = torch.tensor(picked(logits.log_softmax(-1), ids[-new:]))
            gaps.append((sample.rollout_log_probs[0, -new:] - expected).abs().max())
        return max(gaps)

    def train_and_broadcast(self, factor=1.01):
        from openrlhf.trainer.ray import ppo_actor

        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter *= factor
        with (
            patch.multiple(torch.cuda, current_device=lambda: "cpu", current_stream=lambda: None),
            patch.object(torch.distributed, "get_rank", lambda: 0),
            patch.object(ppo_actor, "torch_dist_barrier_and_cuda_sync"),
        ):
            if not hasattr(self, "_model_update_group"):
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
    import openrlhf.utils

    def stop(*_, **__):
        raise TrainersWouldStart(sys._getframe(1).f_locals)

    # The GPUs are only what Ray counts.
    local = partial(ray.init, address="local", include_dashboard=False, num_cpus=8, num_gpus=2)
    try:
        with (
            patch.object(ray, "init", local),
            patch("openrlhf.trainer.ray.launcher.RayActorGroup", stop),
            patch("openrlhf.utils.get_strategy", openrlhf.utils.get_strategy),  # we rebind it
            pytest.raises(TrainersWouldStart) as stopped,
        ):
            with_openrlhf.main(flags.split())
        [state] = stopped.value.args
        yield Run(model, tokenizer, state["strategy"], state["vllm_engines"])
    finally:
        ray.shutdown()


def distinct(samples):
    return {tuple(sample.sequences[0].tolist()) for sample in samples}


def test_smollm2_on_the_trainers_gpu_with_sleep_drafts_and_reuse():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    flags = f"{FP32} --rollout_engine.speculation always --rollout_engine.lenience 1.65"
    with launched(model, AutoTokenizer.from_pretrained(MODEL), flags) as run:
        first = run.generate()
        assert run.mismatch(first) < 1e-4
        assert run.total("groups") == 4 and run.total("accepted_tokens") > 0
        run.train_and_broadcast()
        assert run.mismatch(first) > 1e-2 and run.mismatch(run.generate()) < 1e-4
        assert run.total("version") == 1 and run.total("reused_tokens") > 0


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Launches a tiny model on GPUs of its own."""
    monkeypatch.setattr(with_openrlhf, "ON_ONE_GPU", "")
    model, tokenizer = make_model(eos_token_id=EOS, pad_token_id=EOS), make_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    common = f"--actor.model_name_or_path {tmp_path} --rollout_engine.threads 1 --data.max_len 256"
    return lambda flags: launched(model, tokenizer, f"{common} {flags}")


@pytest.mark.parametrize(
    ("flags", "engines"),
    [
        ("--vllm.num_engines 2 --rollout_engine.refresh 0", 2),
        ("--vllm.tensor_parallel_size 2", 1),
    ],
)
def test_on_gpus_of_its_own(tiny, flags, engines):
    with tiny(f"{flags} {FP32}") as run:
        first = run.generate()
        assert len(distinct(first + run.generate())) == 32
        run.train_and_broadcast()
        after = run.generate()
        assert run.total("version") == engines and run.mismatch(after) < 1e-4
        assert bool(distinct(after) & distinct(first)) == ("refresh" in flags)


def test_a_resumed_run_goes_on_with_the_noise_of_its_step(tiny, tmp_path):
    def step(run):
        run.train_and_broadcast(factor=1)  # so that only the noise tells the steps apart
        return distinct(run.generate())

    with tiny("") as run:
        steps = [distinct(run.generate()), step(run), step(run), step(run)]
    assert len(set.union(*steps)) == 64
    (tmp_path / "_actor").mkdir()
    (tmp_path / "_actor/latest").write_text("global_step2")
    with tiny(f"--ckpt.load_enable --ckpt.path {tmp_path}") as run:
        assert [step(run), step(run)] == steps[2:]  # it begins by sending its checkpoint


def test_a_pause_freezes_running_requests(tiny):
    with tiny("--rollout_engine.speculation off --rollout_engine.max_running 1") as run:
        params = stand_in.SamplingParams(max_tokens=200, ignore_eos=True)
        running = [run.vllm_engines[0].generate.remote([token], params) for token in range(16)]
        while not run.total("generated_tokens"):
            pass
        run.call("pause_generation")
        drawn = run.total("generated_tokens")
        run.train_and_broadcast()
        assert run.total("generated_tokens") == drawn < 16 * 200
        run.call("resume_generation")
        assert {len(result.outputs[0].token_ids) for result in ray.get(running)} == {200}


def test_importance_ratios_are_one_under_truncation(tiny):
    with tiny(FP32) as run:
        assert run.mismatch(run.generate(top_p=0.9)) < 1e-4


def test_evaluation_reuses_no_rollouts_and_the_type_is_the_trainers(tiny):
    evaluation = "--eval.dataset unread --eval.temperature 0.9"
    with tiny(f"--rollout_engine.lenience 1.65 --ds.param_dtype fp16 {evaluation}") as run:
        dtype = run.vllm_engines[0].__ray_call__.remote(lambda actor: actor._engine.config.dtype)
        assert ray.get(dtype) == "float16"
        trained = distinct(run.generate())
        run.train_and_broadcast(factor=1)
        assert not distinct(run.generate(temperature=0.9)) & trained
        assert run.total("reused_tokens") == 0
        assert distinct(run.generate()) == trained  # under the same weights, all is kept


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rollout_engine.max_model_len 100", "less than --data.max_len"),
        ("--ckpt.load_enable --ckpt.path {}", "does not name a checkpoint"),
        (
            "--rollout_engine.lenience 2 --eval.dataset unread --eval.temperature 1",
            "would bias the evaluation",
        ),
        (
            "--train.full_determinism_enable --rollout_engine.batch_invariant false",
            "full_determinism_enable with batch_invariant=False",
        ),
    ],
)
def test_refusals(tiny, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr(ray, "is_initialized", lambda: True)  # these need no cluster
    (tmp_path / "_actor").mkdir()
    with pytest.raises(ArgumentError, match=message), tiny(flags.format(tmp_path)):
        pass


LAUNCH = """
import sys
from unittest.mock import patch
from rollout_engine.adapters.openrlhf import stand_in
from rollout_engine.adapters.openrlhf.launcher import launch

def stop(*_, **__):
    report(listening=survey())
    sys.exit()

stand_in.install()
with patch("openrlhf.trainer.ray.launcher.RayActorGroup", stop):
    flags = "--vllm.num_engines 0 --algo.advantage.estimator reinforce --data.max_len 64"
    launch(["--actor.model_name_or_path", {!r}, *flags.split()])
"""


def test_the_ray_that_the_launcher_starts_contacts_no_other_host(tmp_path):
    make_model().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for Ray's sockets
        machine = Machine(Path(folder))
        facts = machine.run(LAUNCH.format(str(tmp_path)))
        assert machine.programs_that_would_probe() == machine.hosts_tried() == set()
    assert facts["listening"] == ["127.0.0.1"]
