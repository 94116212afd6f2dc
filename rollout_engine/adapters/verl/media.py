"""The pictures and clips of verl's requests, as the engine's prompts take them."""

from typing import Any


def media_fields(
    processor: Any, images: list[Any] | None, videos: list[Any] | None, settings: Any
) -> dict[str, Any]:
    """What goes beside `input_ids`. verl sends the processor's `settings` with plain text too."""
    if not (images or videos):
        return {}
    return {
        "images": images or [],
        "videos": [_as_verl_trains_on_it(processor, video) for video in videos or []],
        "mm_processor_kwargs": settings,
    }


def _as_verl_trains_on_it(processor: Any, video: Any) -> Any:
    """verl leaves the frame rate out of Qwen2.5-VL's positions, which then count one second for
    each temporal patch. With the true rate, the rollouts would be another policy's."""
    if type(processor).__name__ != "Qwen2_5_VLProcessor":
        return video
    frames = video[0] if isinstance(video, tuple) else video
    return frames, {"fps": processor.video_processor.temporal_patch_size}
