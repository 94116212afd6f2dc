"""Pictures as users have them give transformers' ids and features, and bad ones a clear error."""

import io
import pickle
from dataclasses import asdict

import numpy as np
import pytest
import torch
from pictures import (
    IMAGE,
    NO_PLACEHOLDERS,
    chat,
    clip,
    error_against,
    make_processor,
    open_engine,
    picture,
    processed,
    shared_model,
    shared_processor,
)
from PIL import Image
from tiny import TOLERANCE, drain, make_model
from transformers.image_utils import load_image
from transformers.video_utils import VideoMetadata

from rollout_engine import ArgumentError, PromptError, RolloutEngine, vision_inputs

SAMPLING = {"n": 2, "max_new_tokens": 4, "seed": 0, "logit_bias": NO_PLACEHOLDERS}


@pytest.fixture(scope="module", params=["smolvlm", "qwen3_vl"])
def opened(request):
    engine, model, processor = open_engine(request.param)
    with engine:
        yield engine, model, processor


def as_file(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def in_mode(mode):
    image = picture()
    if mode == "transparent palette":
        image = image.convert("P")
        image.info["transparency"] = image.getpixel((0, 0))
    elif mode in ("RGBA", "LA"):
        image = image.convert(mode)
        image.putalpha(picture(1).convert("L"))
    else:
        image = image.convert(mode)
    return image


@pytest.mark.parametrize("mode", ["P", "transparent palette", "RGBA", "L", "LA", "1", "CMYK"])
def test_every_mode_gives_what_transformers_gives(opened, mode):
    engine, model, processor = opened
    image = in_mode(mode)
    text = processor.apply_chat_template(chat(image, "?"), add_generation_prompt=True)
    inputs = processor(text=[text], images=[[image]], return_tensors="pt")
    group = engine.generate_group(chat(image, "?"), **SAMPLING)
    assert error_against(model, inputs, group) < TOLERANCE


def test_a_file_is_turned_as_its_exif_says(opened, tmp_path):
    engine, model, processor = opened
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was held upright
    (path := tmp_path / "photo.jpg").write_bytes(as_file(picture(), "JPEG", exif=exif))
    upright = load_image(str(path))
    assert upright.size == picture().size[::-1]
    group = engine.generate_group(chat({"type": "image", "image": path.read_bytes()}), **SAMPLING)
    assert error_against(model, processed(processor, chat(upright)), group) < TOLERANCE


def test_every_form_of_a_prompt_gives_the_same_rollouts(opened):
    engine, _, processor = opened
    image, pixels = picture(), np.array(picture())
    expected = engine.generate_group(chat(image, "?"), **SAMPLING)
    bare = chat({"type": "image"}, "?")
    text = processor.apply_chat_template(bare, add_generation_prompt=True)
    sources = [as_file(image), {"bytes": as_file(image), "path": None}, image.convert("RGBA")]
    sources += [pixels, torch.from_numpy(pixels).permute(2, 0, 1)]
    prompts = [chat({"type": "image", "image": source}, "?") for source in sources]
    prompts += [
        {"messages": bare, "images": [image]},
        {"prompt": text, "images": [image]},
        {"input_ids": processor.tokenizer.encode(text), "images": [image]},
        {"input_ids": expected.prompt_ids, "images": [image]},
        {"input_ids": expected.prompt_ids, "media": pickle.loads(pickle.dumps(expected)).media},
    ]
    assert asdict(expected)["rollouts"][0]["token_ids"] == expected[0].token_ids
    for number, prompt in enumerate(prompts):
        assert engine.generate_group(prompt, **SAMPLING) == expected, number


def test_changing_a_picture_after_the_call_changes_nothing(opened):
    engine, pixels = opened[0], np.array(picture(7))
    expected = engine.generate_group(chat(picture(7)), **SAMPLING)
    engine.clear_cache()
    engine.submit(chat({"type": "image", "image": pixels}), **SAMPLING)
    pixels[:] = 0
    while not (done := engine.step()):
        pass
    assert done[0].rollouts == expected.rollouts


def test_the_processors_settings_are_obeyed(opened):
    engine, model, processor = opened
    smol = model.config.model_type == "smolvlm"
    size = {"shortest_edge": 64, "longest_edge": 256}
    settings = {"do_image_splitting": False} if smol else {"size": size}
    messages = chat(picture(), "?")
    group = engine.generate_group(messages, mm_processor_kwargs=settings, **SAMPLING)
    assert error_against(model, processed(processor, messages, **settings), group) < TOLERANCE
    assert len(group.prompt_ids) < len(engine.generate_group(messages, **SAMPLING).prompt_ids)
    own = {"messages": messages, "mm_processor_kwargs": settings}
    assert engine.generate_group(own, **SAMPLING) == group
    with pytest.raises(PromptError, match="'max_pixel', which is not one of"):
        engine.generate_group(messages, mm_processor_kwargs={"max_pixel": 9})


def test_vision_inputs_are_those_of_a_trainers_forward_pass(opened):
    engine, model, _ = opened
    prompts = [chat(picture(), "and", picture(1, (20, 50))), chat("Text alone"), chat(clip())]
    batch = engine.generate_groups(prompts, **SAMPLING).to_tensors()
    for part in map(batch.select, (slice(None), [2, 3], torch.tensor([5, 0, 3]))):
        ids, mask = part.input_ids, part.attention_mask
        with torch.no_grad():
            logits = model(ids, attention_mask=mask, **vision_inputs(part)).logits
        logprobs = logits[:, -5:-1].log_softmax(-1).gather(2, ids[:, -4:, None])[..., 0]
        gaps = (logprobs - part.raw_logprobs) * part.completion_mask
        assert gaps.abs().max() < TOLERANCE


def enormous_png():
    """Its header claims 12,000 by 12,000 pixels, which compress to a few kilobytes."""
    return as_file(Image.new("1", (12_000, 12_000)))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda: as_file(picture())[:200], "image 0 is damaged"),
        (lambda: Image.open(io.BytesIO(as_file(picture(), "JPEG")[:700])), "image 0 is damaged"),
        (lambda: b"<svg/>", "image 0 is damaged, or none of PNG"),
        (enormous_png, "12,000 by 12,000 pixels"),
        (lambda: "https://example.invalid/cat.png", "a URL or a path, which the engine never"),
        (lambda: {"bytes": None, "path": "cat.png"}, "a URL or a path, which the engine never"),
        (lambda: np.zeros((5, 5, 7), np.uint8), r"the shape \(5, 5, 7\)"),
        (lambda: np.full((8, 8, 3), np.nan), "numbers from 0 to 255"),
        (lambda: np.full((8, 8, 3), 0.5), "from 0 to 1, which would turn black"),
        (lambda: as_file(Image.new("I;16", (8, 8), 4000)), "would turn white"),
        (lambda: 7, "a PIL image, an array or the bytes of a file"),
    ],
)
def test_a_bad_picture_names_its_prompt(opened, source, cause):
    engine = opened[0]
    with pytest.raises(PromptError, match=cause) as error:
        engine.generate_groups([chat(picture()), chat({"type": "image", "image": source()})])
    assert error.value.index == 1 and not engine.stats().waiting_sequences


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (
            {"messages": chat({"type": "image"}, {"type": "image"}), "images": [picture()]},
            "2 parts",
        ),
        ({"messages": chat("No place for it"), "images": [picture()]}, "0 image placeholders"),
        (chat({"type": "image"}), "1 parts of the type 'image', but 0 images"),
        ([5, IMAGE, 6], "1 image placeholders .* but 0 images"),
        ({"input_ids": [5, IMAGE, IMAGE, IMAGE], "images": [picture()]}, "3 image placeholders"),
        (chat([picture(), picture(1, (8, 8))]), "frames 0 and 1 of video 0 differ in size"),
        (chat({"type": "video", "video": []}), "0 frames"),
        (chat({"type": "image", "url": "https://example.invalid/a.png"}), "never opens"),
        (chat(*[picture(seed) for seed in range(70)]), "leaves? no room"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_pictures_that_do_not_fit_the_prompt(opened, prompt, cause):
    with pytest.raises(PromptError, match=cause) as error:
        opened[0].generate_groups(["Fine", prompt])
    assert error.value.index == 1


def test_an_engine_that_cannot_take_pictures_says_why(opened):
    model, processor = shared_model("qwen3_vl"), shared_processor("qwen3_vl")
    for engine, cause in (
        (RolloutEngine.from_model(model, processor, language_model_only=True), "language_model_"),
        (RolloutEngine.from_model(make_model(vocab_size=262), processor), "no vision tower"),
        (RolloutEngine.from_model(model, processor.tokenizer), "in place of the tokenizer"),
    ):
        with pytest.raises(PromptError, match=cause):
            engine.generate_group(chat(picture()))
        assert engine.generate_group(chat("Hello"), max_new_tokens=1)[0].token_ids
    with pytest.raises((ArgumentError, PromptError), match="Hogwild! does not support images"):
        opened[0].generate_hogwild(chat(picture()), workers=2)


def test_settings_that_do_not_fit_the_tower(opened):
    engine, model, _ = opened
    wrong = [{"merge_size": 1}, {"patch_size": 2}]
    if model.config.model_type == "smolvlm":
        wrong = [{"max_image_size": {"longest_edge": side}} for side in (8, 12, 32)]
    for settings in wrong:
        with pytest.raises(PromptError, match="does not fit the model's tower"):
            engine.generate_group(chat(picture()), mm_processor_kwargs=settings)


def test_an_engine_keeps_the_settings_that_its_processor_had():
    model, processor = shared_model("smolvlm"), make_processor("smolvlm")
    first = RolloutEngine.from_model(model, processor)
    expected = open_engine("smolvlm")[0].generate_group(chat(picture()), **SAMPLING)
    processor.image_processor.image_mean = [0.1] * 3
    assert first.generate_group(chat(picture()), **SAMPLING) == expected

    second, tokens = RolloutEngine.from_model(model, processor), expected[0].token_ids
    borrowed = second.score({"input_ids": expected.prompt_ids, "media": expected.media}, tokens)
    second.clear_cache()
    assert borrowed == second.score(chat(picture()), tokens) != expected[0].tempered_logprobs


def test_a_sampled_placeholder_is_text_when_the_prompt_comes_with_its_media(opened):
    engine, model, processor = opened
    for prompt in (chat(picture()), chat("Text alone")):
        group = engine.generate_group(prompt, max_new_tokens=3, prefix=[IMAGE], seed=0)
        ids, tokens = [*group.prompt_ids, IMAGE], group[0].token_ids
        again = engine.score({"input_ids": ids, "media": group.media}, tokens)
        assert again == group[0].tempered_logprobs
    assert RolloutEngine.from_model(model, processor.tokenizer).score(ids, tokens) == again


def test_a_clip_with_the_metadata_of_transformers(opened):
    fields = {"total_num_frames": 40, "fps": 10.0, "frames_indices": [0, 10, 20, 30]}
    ours, theirs = (
        opened[0].generate_group(
            {"prompt": chat({"type": "video"}), "videos": [(clip(), metadata)]}, **SAMPLING
        )
        for metadata in (fields, VideoMetadata(**fields))
    )
    assert ours == theirs


def test_a_group_keeps_a_file_and_not_its_pixels(opened, tmp_path):
    engine, file = opened[0], as_file(Image.new("RGB", (1000, 1000), "red"))
    prompt = chat({"type": "image", "image": file})
    group = engine.generate_group(prompt, **SAMPLING)
    engine.submit(prompt, **SAMPLING)
    engine.save_state(tmp_path / "state")
    assert drain(engine).popitem()[1].rollouts == group.rollouts
    assert len(pickle.dumps(group)) < 100_000 > (tmp_path / "state").stat().st_size
    engine.clear_cache()
    engine.load_state(tmp_path / "state")
    assert drain(engine).popitem()[1].rollouts == group.rollouts


def test_torchs_defaults_change_nothing_or_are_refused():
    expected = open_engine("qwen2_5_vl")[0].generate_group(chat(clip()), **SAMPLING)
    engine, prompt = open_engine("qwen2_5_vl")[0], chat(clip())
    torch.set_default_dtype(torch.bfloat16)
    try:
        with pytest.raises(PromptError, match="default dtype"):
            engine.generate_group(prompt, **SAMPLING)
    finally:
        torch.set_default_dtype(torch.float32)
    with torch.device("meta"), torch.autocast("cpu"):
        assert engine.generate_group(prompt, **SAMPLING) == expected
