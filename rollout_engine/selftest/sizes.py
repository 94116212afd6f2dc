"""How large the self-test's work is on a GPU, on the CPU back end, and in the interpreter."""

from dataclasses import dataclass

from rollout_engine.selftest.subject import Subject


@dataclass(frozen=True)
class Sizes:
    dense_models: tuple[str, ...]  # the targets are for these
    mixtures: tuple[str, ...]
    rows: tuple[int, ...]  # of a product or a step
    lora_rows: tuple[int, ...]  # of products with adapters
    decode_rows: tuple[int, ...]  # rollouts that decode at once, on prompts of their own
    contexts: tuple[int, ...]  # the lengths that those prompts take in turn
    prefill_tokens: tuple[int, ...]
    groups: tuple[int, ...]  # groups that decode at once
    group_size: int
    group_prompt_tokens: int
    repeats: int  # of a step that is timed or compared
    timing_seconds: float  # of one sample of a kernel's time
    uncached_bytes: int  # what a kernel must read before its first bytes have left the L2 cache
    square_product: int  # the side of the product that measures the arithmetic ceiling

    @property
    def models(self) -> tuple[str, ...]:
        return self.dense_models + self.mixtures


GPU = Sizes(
    dense_models=("qwen3-8b", "qwen2.5-1.5b"),
    mixtures=("qwen3-30b-a3b-short",),
    # The powers of two, and the sizes halfway between them that end inside a tile or a wave.
    rows=tuple(sorted([2**i for i in range(14)] + [3 * 2**i for i in range(3, 11)])),
    lora_rows=(1, 64, 256, 4096),
    decode_rows=(1, 2, 4, 8, 16, 32),
    contexts=(2560, 1024, 4096, 2048, 3072),
    prefill_tokens=(1024, 2048, 4096, 8192),
    groups=(8, 32),
    group_size=8,
    group_prompt_tokens=2048,
    repeats=15,
    timing_seconds=0.004,
    uncached_bytes=300 << 20,
    square_product=8192,
)
CPU = Sizes(
    dense_models=("qwen3-0.6b",),
    mixtures=(),
    rows=(1, 2, 4, 24, 64),
    lora_rows=(),
    decode_rows=(1, 4, 16),
    contexts=(64, 32, 96),
    prefill_tokens=(256,),
    groups=(2,),
    group_size=8,
    group_prompt_tokens=64,
    repeats=7,
    timing_seconds=0,
    uncached_bytes=0,
    square_product=1024,
)
# These only show that the code runs.
INTERPRETED = Sizes(
    dense_models=("tiny", "tiny-qwen2"),
    mixtures=("tiny-moe",),
    rows=(1, 3),
    lora_rows=(8,),
    decode_rows=(2,),
    contexts=(3, 2),
    prefill_tokens=(4,),
    groups=(1,),
    group_size=2,
    group_prompt_tokens=16,
    repeats=1,
    timing_seconds=0,
    uncached_bytes=0,
    square_product=64,
)


def sizes_for(subject: Subject) -> Sizes:
    return GPU if subject.on_gpu else INTERPRETED if subject.interpreted else CPU
