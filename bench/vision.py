"""SmolVLM beside transformers in fp32, and what the feature cache saves on a clip."""

import argparse
import random
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from bench import in_turns, keep_freed_memory
from bench.paired import spread
from rollout_engine import RolloutEngine, training
from rollout_engine.selftest.probes import seconds

PICTURE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CLIP_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"  # the first one's processor takes no clip
TILINGS: dict[str, dict[str, Any]] = {"one tile": {"do_image_splitting": False}, "13 tiles": {}}
GROUP, NEW_TOKENS, FRAMES = 8, 128, 16
COLOURS = ("red", "green", "blue", "yellow", "black", "purple")

Chat = list[dict[str, Any]]


def drawn(seed: int, shift: int = 0) -> Image.Image:
    """The background varies as a photograph's does, since equal tiles are encoded only once."""
    grey = Image.linear_gradient("L")
    image = Image.merge("RGB", [grey.rotate(turn) for turn in (0, 90, 180)]).resize((640, 480))
    choices = random.Random(seed)
    canvas = ImageDraw.Draw(image)
    for _ in range(3):
        x, y, side = (
            choices.randrange(400) + shift,
            choices.randrange(300),
            choices.randint(60, 180),
        )
        draw = choices.choice([canvas.ellipse, canvas.rectangle])
        draw((x, y, x + side, y + side), fill=choices.choice(COLOURS))
    return image


def about(part: dict[str, Any]) -> Chat:
    return [{"role": "user", "content": [part, {"type": "text", "text": "Describe it in detail."}]}]


class Peer:
    def __init__(self) -> None:
        self.processor = AutoProcessor.from_pretrained(PICTURE_MODEL)
        self.model: Any = AutoModelForImageTextToText.from_pretrained(PICTURE_MODEL).float().eval()

    def generate(self, chat: Chat, tiling: dict[str, Any], **keywords: Any) -> Any:
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        images = [[chat[0]["content"][0]["image"]]]
        inputs = self.processor(text=[text], images=images, return_tensors="pt", **tiling)
        return self.model.generate(**inputs, return_dict_in_generate=True, **keywords)


def greedy(rounds: int) -> None:
    engine, peer = RolloutEngine.from_pretrained(PICTURE_MODEL), Peer()
    print(f"Greedy rollouts of up to 64 tokens on {rounds} pictures, beside transformers")
    for name, tiling in TILINGS.items():
        equal, tokens, error = 0, 0, 0.0
        for seed in range(rounds):
            chat = about({"type": "image", "image": drawn(seed)})
            theirs = peer.generate(chat, tiling, max_new_tokens=64, output_logits=True)
            group = engine.generate_group(
                chat, temperature=0, max_new_tokens=64, mm_processor_kwargs=tiling
            )
            if group.prompt_ids + group[0].token_ids == theirs.sequences[0].tolist():
                expected = torch.cat(theirs.logits).log_softmax(-1).amax(-1)
                gaps = expected - torch.tensor(group[0].raw_logprobs)
                equal, tokens = equal + 1, tokens + len(gaps)
                error = max(error, float(gaps.abs().max()))
        print(f"  {name}: {equal} are equal, with {tokens} log-probabilities within {error:.1e}")


def groups(rounds: int) -> None:
    """Every round has a new picture, so no cache helps. Both times include the processor."""
    engine, peer = RolloutEngine.from_pretrained(PICTURE_MODEL), Peer()
    print(f"Seconds for a group of {GROUP} rollouts of {NEW_TOKENS} tokens; {rounds} rounds")
    for name, tiling in TILINGS.items():

        def ours(seed: int, tokens: int, tiling: dict[str, Any] = tiling) -> None:
            chat = about({"type": "image", "image": drawn(seed)})
            engine.clear_cache()
            engine.generate_group(
                chat, n=GROUP, max_new_tokens=tokens, ignore_eos=True, mm_processor_kwargs=tiling
            )

        def theirs(seed: int, tokens: int, tiling: dict[str, Any] = tiling) -> None:
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
            sampling = {"do_sample": True, "top_k": 0, "num_return_sequences": GROUP}
            chat = about({"type": "image", "image": drawn(seed)})
            peer.generate(chat, tiling, **lengths, **sampling)

        for run in (ours, theirs):
            run(-1, 2, TILINGS["one tile"])
        _compare(
            name,
            {
                "rollout_engine": lambda seed, run=ours: run(seed, NEW_TOKENS),
                "transformers": lambda seed, run=theirs: run(seed, NEW_TOKENS),
            },
            rounds,
        )


def clip(rounds: int) -> None:
    """Even without the cache, the engine and exact mode each encode a clip once for its group."""
    processor = AutoProcessor.from_pretrained(CLIP_MODEL)
    model: Any = AutoModelForImageTextToText.from_pretrained(CLIP_MODEL).float()
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    frames = [drawn(0, 8 * number) for number in range(FRAMES)]
    chat = about({"type": "video", "video": frames, "fps": 1})
    engines = {
        "with the cache": RolloutEngine.from_model(model, processor),
        "without it": RolloutEngine.from_model(model, processor, feature_cache_bytes=0),
    }

    def rollouts(name: str, seed: int) -> Any:
        engines[name].update_weights(model)  # which empties the prefix cache
        return engines[name].generate_group(
            chat, n=GROUP, max_new_tokens=NEW_TOKENS, ignore_eos=True, seed=seed + 1
        )

    def step(name: str, seed: int, first_epoch: bool = False) -> None:
        engine = engines[name]
        if first_epoch:
            engine.clear_cache()
        batch = rollouts(name, seed + rounds * (1 + first_epoch)).to_tensors()
        training.cache_features(model, engine, nbytes=engine.config.feature_cache_bytes)
        logprobs = training.exact_logprobs(model, batch)
        if not logprobs.equal(batch.tempered_logprobs):
            raise SystemExit("the trainer's log-probabilities differ from the engine's")
        logprobs.sum().backward()
        model.zero_grad()

    rollouts("with the cache", -1)
    print(f"Seconds for a clip of {FRAMES} frames and {GROUP} rollouts; {rounds} rounds")
    cases: dict[str, Callable[[str, int], object]] = {
        "rollouts, in a later epoch": rollouts,
        "rollouts and a training pass, in a later epoch": step,
        "rollouts and a training pass, in the first epoch": lambda n, seed: step(n, seed, True),
    }
    for label, run in cases.items():
        _compare(label, {n: lambda seed, n=n, run=run: run(n, seed) for n in engines}, rounds)


def _compare(label: str, two: dict[str, Callable[..., object]], rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in two}
    for index in range(rounds):
        for name in in_turns(two, index):
            times[name].append(seconds(lambda: two[name](index), "cpu"))  # noqa: B023
    cells = ", ".join(f"{name} {median(own):.1f}" for name, own in times.items())
    ratios = [slow / fast for fast, slow in zip(*times.values(), strict=True)]
    print(f"  {label}: {cells}; a gain of {spread(ratios)}", flush=True)


def main() -> None:
    cases = {"greedy": greedy, "groups": groups, "clip": clip}
    parser = argparse.ArgumentParser(prog="python -m bench.vision", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("a standard error needs at least 2 rounds")
    keep_freed_memory()
    for name in arguments.cases:
        cases[name](arguments.rounds)


if __name__ == "__main__":
    main()
