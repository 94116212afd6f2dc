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
from picture_models import save_picture_model
from pictures import END, IMAGE, START, chat, picture
from tiny import EOS, TOLERANCE, make_model, make_tokenizer, oracle_logits, picked

require_isolation()

import ray  # noqa: E402
import with_openrlhf  # noqa: E402
from peft import LoraConfig, get_peft_model  # noqa: E402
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
    def __init__(self, model, tokenizer, strategy, engines, policy_class):
        from openrlhf.trainer.ppo_utils.samples_generator import SamplesGenerator

        self.model, self.strategy, self.vllm_engines = model, strategy, engines
        text = partial(tokenizer.apply_chat_template, tokenize=False, add_generation_prompt=True)
        batches = [(["sums"], [text(p["prompt"])], [p["answer"]], [None]) for p in problems(4)]
        self.batches = batches
        self._generator = partial(SamplesGenerator, strategy, batches, None, tokenizer, engines)
        self.actor = SimpleNamespace(model=SimpleNamespace(module=model), is_vlm=False)
        self.use_cuda_ipc, self.policy_class = False, policy_class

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
                parameter *= factor if parameter.requires_grad else 1
        policy = object.__new__(self.policy_class.__ray_actor_class__)
        policy.trainer, policy.strategy = self, self.strategy
        self.broadcast_to_vllm = partial(ppo_actor.ActorPPOTrainer.broadcast_to_vllm, self)
        with (
            patch.multiple(torch.cuda, current_device=lambda: "cpu", current_stream=lambda: None),
            patch.object(torch.distributed, "get_rank", lambda: 0),
            patch.object(ppo_actor, "torch_dist_barrier_and_cuda_sync"),
        ):
            if not hasattr(self, "_model_update_group"):
                ppo_actor.ActorPPOTrainer._init_vllm_sync_group(self, "gloo")
            if self.strategy.args.vllm.enable_sleep:
                self.call("wake_up", tags=["weights"])
            group = self._model_update_group
            with patch.object(group, "broadcast", wraps=group.broadcast) as broadcast:
                policy.broadcast_to_vllm()
        return broadcast.call_count

    def call(self, method, **keywords):
        return ray.get([getattr(e, method).remote(**keywords) for e in self.vllm_engines])

    def total(self, name):
        return sum(stats[name] for stats in self.call("stats"))


@contextmanager
def launched(model, tokenizer, flags):
    import openrlhf.utils

    def stop(nodes, gpus, policy_class, **_):
        raise TrainersWouldStart(sys._getframe(1).f_locals, policy_class)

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
        state, policy_class = stopped.value.args
        yield Run(model, tokenizer, state["strategy"], state["vllm_engines"], policy_class)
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


def test_under_lora_only_the_adapter_is_sent(tiny):
    with tiny(f"{FP32} --ds.lora.rank 4 --ds.lora.alpha 12") as run:
        lora = LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", init_lora_weights=False)
        before = run.generate()
        run.model = run.actor.model.module = get_peft_model(run.model, lora)
        assert run.train_and_broadcast() == sum("lora_" in name for name in run.model.state_dict())
        assert run.mismatch(before) > 1e-2 and run.mismatch(run.generate()) < 1e-4
        assert not run.actor.is_vlm
        # Ray can start the training actor, which needs a GPU only for its model.
        actor = run.policy_class.remote(1, 0, "127.0.0.1", 1234)
        assert ray.get(actor.get_master_addr_port.remote()) == ("127.0.0.1", 1234)


AGENT = """
import torch
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor
from PIL import Image

class Looks(AgentInstanceBase):
    def __init__(self):
        self.turns = 0

    async def step(self, state):
        self.turns += 1
        return {
            "rewards": torch.zeros(()),
            "environment_feedback": "<|vision_start|><|image_pad|><|vision_end|>",
            "environment_images": [Image.new("P", (16, 16), self.turns)],
            "done": self.turns == 2,
        }

class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(Looks)

    async def execute(self, llm_engine, **request):
        class FiveTokensATurn:
            async def generate(ids, params, multi_modal_data):
                params.max_tokens = 5
                return await llm_engine.generate(ids, params, multi_modal_data)

        return await super().execute(llm_engine=FiveTokensATurn, **request)
"""


@contextmanager
def on_pictures(folder, kind, flags, **settings):
    """With OpenRLHF's own `Actor` as the model. The first two prompts have the same tokens."""
    from openrlhf.models import Actor
    from openrlhf.utils.utils import get_tokenizer

    name = str(save_picture_model(folder, kind))
    actor = Actor(name, attn_implementation="sdpa", param_dtype="bf16", **settings).float().eval()
    processor = get_tokenizer(name, None)
    flags += f" {FP32} --actor.model_name_or_path {name} --data.max_len 256"
    with (
        patch.object(with_openrlhf, "ON_ONE_GPU", ""),
        launched(actor.model, processor, f"--data.max_images_per_prompt 3 {flags}") as run,
    ):
        run.actor.is_vlm, run.mismatch = True, partial(mismatch_with_pictures, actor)
        for seed in range(4):
            picture(seed).convert("P" if seed else "RGBA").save(folder / f"{seed}.png")
        for (_, prompt, _, images), seeds in zip(run.batches, ([0], [1], [2, 3], []), strict=True):
            parts = chat(*[{"type": "image"}] * len(seeds), "Count.")
            prompt[0] = processor.apply_chat_template(parts, add_generation_prompt=True)
            images[0] = [str(folder / f"{seed}.png") for seed in seeds]
        yield run


@torch.no_grad()
def mismatch_with_pictures(actor, samples):
    from openrlhf.utils.vlm_utils import merge_mm_train_inputs

    gaps = []
    for sample in samples:
        pixels = merge_mm_train_inputs(sample.mm_train_inputs, "cpu")
        logprobs = actor(sample.sequences, sample.action_mask, sample.attention_mask, **pixels)
        gaps.append(((logprobs - sample.rollout_log_probs) * sample.action_mask).abs().max())
    return max(gaps)


@pytest.mark.parametrize(
    ("kind", "flags", "settings", "encoded"),
    [
        ("qwen3_5", "--actor.freeze_visual_encoder", {"freeze_visual_encoder": True}, 4),
        ("qwen3_vl", "--vllm.num_engines 2 --rollout_engine.refresh 0.5", {}, 3 * 4),
        ("qwen2_5_vl", "--ds.lora.rank 4", {"lora_rank": 4, "target_modules": "all-linear"}, 3 * 4),
    ],
)
def test_pictures(tmp_path, kind, flags, settings, encoded):
    with on_pictures(tmp_path, kind, flags, **settings) as run:
        for name, parameter in run.model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
        for _ in range(3):
            run.train_and_broadcast(factor=1.02)
            samples = run.generate()
            assert run.mismatch(samples) < TOLERANCE and len(distinct(samples)) == 16
        run.train_and_broadcast(factor=1.02)
        assert run.mismatch(samples) > 1e-2
        assert run.total("encoded_media") == encoded and run.total("groups") == 3 * 4


def test_an_agents_environment_returns_pictures(tmp_path):
    (agent := tmp_path / "agent.py").write_text(AGENT)
    with on_pictures(tmp_path, "qwen3_vl", f"--train.agent_func_path {agent}") as run:
        run.train_and_broadcast(factor=1)
        samples = run.generate()
        assert run.mismatch(samples) < 1e-4 and run.total("rollouts") == 2 * 16

        def generate(count, **params):
            ids, data = [START, IMAGE, END] * count, {"image": [picture()] * count}
            params = stand_in.SamplingParams(**params)
            return ray.get(run.vllm_engines[0].generate.remote(ids, params, data)).outputs[0]

        assert IMAGE not in generate(1, logit_bias={IMAGE: 100}).token_ids
        with pytest.raises(
            ArgumentError, match=r"4 images, but --data\.max_images_per_prompt is 3"
        ):
            generate(4)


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
