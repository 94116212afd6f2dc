"""Each vision family against transformers, on pictures and on clips."""

import pytest
from pictures import (
    NO_PLACEHOLDERS,
    QWEN,
    SMOL,
    chat,
    clip,
    error_against,
    open_engine,
    picture,
    processed,
)
from tiny import TOLERANCE

SAMPLING = {"n": 2, "max_new_tokens": 6, "seed": 0, "logit_bias": NO_PLACEHOLDERS}


@pytest.mark.parametrize("kind", [*SMOL, *QWEN])
def test_pictures_give_the_log_probabilities_of_transformers(kind):
    engine, model, processor = open_engine(kind)
    messages = chat(picture(0), "and", picture(1, (20, 50)), "Which is wider?")
    group = engine.generate_group(messages, **SAMPLING)
    assert error_against(model, processed(processor, messages), group) < TOLERANCE


@pytest.mark.parametrize("kind", ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_clips_give_the_log_probabilities_of_transformers(kind):
    engine, model, processor = open_engine(kind)
    frames, beside = clip(frames=4), [picture(2)] * (kind in QWEN)
    part = {"type": "video", "video": frames, "fps": 0.5}
    group = engine.generate_group(chat("See ", part, *beside, "What moves?"), **SAMPLING)
    metadata = {"fps": 0.5, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
    messages = chat("See ", frames, *beside, "What moves?")
    inputs = processed(processor, messages, video_metadata=[metadata], do_sample_frames=False)
    assert error_against(model, inputs, group) < TOLERANCE
