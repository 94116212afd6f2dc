"""A real vision model from the hub, and the manual's page on pictures."""

import pytest
import torch
from manual import run_samples
from pictures import chat, processed
from PIL import Image, ImageDraw
from tiny import TOLERANCE
from transformers import AutoModelForImageTextToText, AutoProcessor

from rollout_engine import RolloutEngine

PICTURES = "HuggingFaceTB/SmolVLM-256M-Instruct"
CLIPS = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def circle(left):
    image = Image.new("RGB", (320, 200), "white")
    ImageDraw.Draw(image).ellipse((left, 40, left + 120, 160), fill="red")
    return image


def check_greedy_tokens(name, ours, theirs, settings, **more):
    model = AutoModelForImageTextToText.from_pretrained(name).float()
    inputs = processed(AutoProcessor.from_pretrained(name), theirs, **settings, **more)
    expected = model.generate(
        **inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True
    )
    with RolloutEngine.from_pretrained(name) as engine:
        group = engine.generate_group(
            ours, temperature=0, max_new_tokens=12, mm_processor_kwargs=settings
        )
    assert group.prompt_ids + group[0].token_ids == expected.sequences[0].tolist()
    logprobs = torch.cat(expected.logits).log_softmax(-1).amax(-1).tolist()
    assert group[0].raw_logprobs == pytest.approx(logprobs, abs=TOLERANCE)
    assert "red" in group[0].text.lower()


@pytest.mark.parametrize(
    "settings",
    [
        {"do_image_splitting": False},
        pytest.param({"size": {"longest_edge": 1024}}, marks=pytest.mark.exhaustive),
    ],
    ids=["one tile", "five tiles"],
)
def test_a_picture(settings):
    messages = chat(circle(100), "What colour is the circle?")
    check_greedy_tokens(PICTURES, messages, messages, settings)


@pytest.mark.exhaustive
def test_a_clip():
    frames, question = [circle(left) for left in (0, 100, 200)], "What colour is the circle?"
    ours = chat({"type": "video", "video": frames, "fps": 1}, question)
    metadata = [{"fps": 1, "total_num_frames": 3, "frames_indices": [0, 1, 2]}]
    theirs = chat(frames, question)
    check_greedy_tokens(CLIPS, ours, theirs, {}, video_metadata=metadata, do_sample_frames=False)


def test_the_manuals_samples_run():
    run_samples("vision.md")
