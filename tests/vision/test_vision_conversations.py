"""Conversations whose tools return pictures."""

import pytest
import torch
from pictures import NO_PLACEHOLDERS, chat, open_engine, picture
from tiny import TOLERANCE

from rollout_engine import vision_inputs

SAMPLING = {"n": 2, "max_new_tokens": 5, "seed": 0, "logit_bias": NO_PLACEHOLDERS, "max_turns": 3}
PROMPTS = [chat(picture(), "Zoom in."), chat("Draw something.")]


def zoom(messages):
    number = 10 * len(messages.turns) + messages.rollout_index
    return chat("Here: ", picture(number, (16 + number, 24)), role="tool")


@pytest.mark.parametrize("kind", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_each_turn_sees_the_pictures_so_far(kind):
    engine, model, _ = open_engine(kind, speculation="always")
    groups = engine.generate_conversations(PROMPTS, zoom, **SAMPLING)
    assert [len(each.media.items) for group in groups for each in group] == [3, 3, 2, 2]
    assert engine.stats().encoded_media == 5
    plain = open_engine(kind, speculation="off", max_running=1, prefix_cache_tokens=0)[0]
    assert plain.generate_conversations(PROMPTS, zoom, **SAMPLING) == groups

    batch = groups.to_tensors()
    with torch.no_grad():
        inputs = vision_inputs(batch) | {"attention_mask": batch.attention_mask}
        logits = model(batch.input_ids, **inputs).logits[:, -batch.completion_ids.shape[1] - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(2, batch.completion_ids[..., None])[..., 0]
    assert ((logprobs - batch.raw_logprobs) * batch.loss_mask).abs().max() < TOLERANCE


def test_a_damaged_picture_ends_only_its_conversation():
    def respond(messages):
        damaged = chat({"type": "image", "image": b"GIF89a"}, role="tool")
        return damaged if messages.rollout_index else zoom(messages)

    engine = open_engine("qwen3_vl")[0]
    with pytest.warns(RuntimeWarning, match="1 of 2 conversations"):
        [[whole, broken]] = engine.generate_conversations(PROMPTS[:1], respond, **SAMPLING)
    assert (whole.finish_reason, broken.finish_reason) == ("max_turns", "error")
    assert "image 0 is damaged" in str(broken.error) and len(broken.media.items) == 1
