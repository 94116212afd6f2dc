"""Pictures and clips as users have them, to arrays that nobody else can change."""

import io
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rollout_engine.errors import ArgumentError, RolloutEngineError, needing_extra
from rollout_engine.validation import integer, is_list, items, real, wrong_type

KINDS = ("image", "video")
MAX_PIXELS = 2**26  # of a picture or a frame: 8,192 by 8,192
MAX_CLIP_PIXELS = 2**30
MAX_FRAMES = 2**14
MAX_FILE_BYTES = 2**28
# Pillow would hand some other formats to an outside program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_CHANNELS = (1, 3, 4)
_MAX_SECONDS = 1e6
_UNUSED_METADATA = ("width", "height", "video_backend", "do_sample_frames")

Pixels = NDArray[Any]


class Decoded(NamedTuple):
    kind: str
    pixels: Pixels
    """[height, width, RGB or RGBA], after [frames] in a clip. uint8, unless it came as floats."""
    metadata: dict[str, Any]
    """A clip's, with the names that transformers' VideoMetadata has. It may be empty."""
    file: bytes | None = None
    """A picture's, if it came as one. It takes far less memory than the pixels."""

    @property
    def pixel_count(self) -> int:
        return int(self.pixels[..., 0].size)


def decode(kind: str, source: Any, name: str) -> Decoded:
    """`name` is for errors."""
    if isinstance(source, Decoded):
        return source
    with needing_extra("vision", f"the {kind} in a prompt"):
        import PIL.Image  # noqa: F401

    if kind == "image":
        source = _unwrapped(source)
        return Decoded(
            kind, _picture(source, name), {}, bytes(source) if _is_file(source) else None
        )
    given = None
    if isinstance(source, tuple) and len(source) == 2 and _is_metadata(source[1]):
        source, given = source
    frames = _frames(source, name)
    return Decoded(kind, frames, _metadata(given, len(frames), name) if given else {})


def _picture(source: Any, name: str, most_pixels: int = MAX_PIXELS) -> Pixels:
    from PIL import Image, ImageOps

    if _is_array(source):
        return _from_array(source, 3, name)
    _refuse_a_location(source, name)
    is_file = _is_file(source)
    if not is_file and not isinstance(source, Image.Image):
        raise wrong_type(name, "a PIL image, an array or the bytes of a file", source)
    if is_file and len(source) > MAX_FILE_BYTES:
        raise ArgumentError(f"{name} has {len(source):,} bytes; the limit is {MAX_FILE_BYTES:,}")
    with _reading(name):
        image = Image.open(io.BytesIO(source), formats=_FORMATS) if is_file else source
        _check_size(name, image.size, most_pixels)
        # transformers turns a file as its EXIF says, and takes a PIL image as it is.
        image = ImageOps.exif_transpose(image) if is_file else image
        if image.mode.startswith(("I", "F")) and np.array(image).max() > 255:
            raise ArgumentError(f"{name} has values above 255, which would turn white; scale it")
        has_alpha = "A" in image.getbands() or image.info.get("transparency") is not None
        return _without_idle_alpha(np.array(image.convert("RGBA" if has_alpha else "RGB")))


def _frames(source: Any, name: str) -> Pixels:
    if _is_array(source):
        return _from_array(source, 4, name)
    _refuse_a_location(source, name)
    if isinstance(source, bytes | bytearray | Mapping) or not is_list(source):
        raise wrong_type(name, "its frames, in a list or an array (not a file)", source)
    _check_frame_count(name, len(source))
    most_pixels = min(MAX_PIXELS, MAX_CLIP_PIXELS // len(source))
    frames: list[Pixels] = []
    for number, frame in enumerate(source):
        frames.append(_picture(_unwrapped(frame), f"frame {number} of {name}", most_pixels))
        if frames[-1].shape[:2] != frames[0].shape[:2]:
            raise ArgumentError(f"frames 0 and {number} of {name} differ in size")
    if len({frame.shape[-1] for frame in frames}) > 1:
        opaque = np.full_like(frames[0][..., :1], 255)
        frames = [np.concatenate([frame, opaque], axis=-1)[..., :4] for frame in frames]
    return np.stack(frames)


def _from_array(source: Any, dimensions: int, name: str) -> Pixels:
    if source.ndim == dimensions - 1 == 2:
        source = source[None]
    shape = tuple(source.shape)
    if len(shape) != dimensions or not {shape[-3], shape[-1]}.intersection(_CHANNELS):
        frames = "frames, " * (dimensions == 4)
        raise ArgumentError(
            f"{name} has the shape {shape}; it must be [{frames}height, width, channels] or "
            f"[{frames}channels, height, width], with 1, 3 or 4 channels"
        )
    channels_first = shape[-3] in _CHANNELS  # transformers reads it so if both could be
    height, width = shape[-2:] if channels_first else shape[-3:-1]
    _check_frame_count(name, count := math.prod(shape[:-3]))
    _check_size(name, (width, height), min(MAX_PIXELS, MAX_CLIP_PIXELS // count))
    if isinstance(source, torch.Tensor):
        source = (source.float() if source.is_floating_point() else source).numpy(force=True)
    if source.dtype.kind not in "fiu" or not (source.min() >= 0 and source.max() <= 255):
        raise ArgumentError(f"{name} must have numbers from 0 to 255")
    pixels = np.moveaxis(source, -3, -1) if channels_first else source
    if pixels.shape[-1] == 1:
        pixels = pixels.repeat(3, axis=-1)
    dtype = np.float32 if source.dtype.kind == "f" else np.uint8
    return _without_idle_alpha(np.array(pixels, dtype, order="C"))


def _without_idle_alpha(pixels: Pixels) -> Pixels:
    opaque = pixels.shape[-1] == 4 and (pixels[..., 3] == 255).all()
    return np.ascontiguousarray(pixels[..., :3]) if opaque else pixels


def _metadata(given: Mapping[str, Any], frames: int, name: str) -> dict[str, Any]:
    """With nothing but `fps`, the frames are the ones to use, and come at that rate."""
    fields = {k: given[k] for k in given if given[k] is not None and k not in _UNUSED_METADATA}
    if fields.keys() == {"fps"}:
        fields["frames_indices"] = range(frames)
    total = fields.pop("total_num_frames", frames)
    found: dict[str, Any] = {
        "total_num_frames": integer("total_num_frames", _whole(total), frames, 2**31)
    }
    if "fps" in fields:
        found["fps"] = real(f"the fps of {name}", fields.pop("fps"), 1e-3, 1e4)
    if "duration" in fields:
        found["duration"] = real("duration", fields.pop("duration"), 0, _MAX_SECONDS)
    if "frames_indices" in fields:
        indices = items("frames_indices", fields.pop("frames_indices"), MAX_FRAMES)
        found["frames_indices"] = [integer("frames_indices", i, 0, 2**31) for i in indices]
        if len(indices) != frames:
            raise ArgumentError(f"{name} has {frames} frames, but {len(indices)} frames_indices")
    if fields:
        raise ArgumentError(
            f"the metadata of {name} has {min(fields)!r}; it may have fps, duration, "
            "frames_indices and total_num_frames"
        )
    return found


def _whole(value: Any) -> Any:
    return round(value) if isinstance(value, float) and math.isfinite(value) else value


def _unwrapped(source: Any) -> Any:
    """datasets and Parquet store a picture's bytes beside its path."""
    if isinstance(source, Mapping):
        return source.get("bytes") or source.get("path") or source
    return source


def _is_file(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | memoryview)


def _is_array(value: Any) -> bool:
    numeric = isinstance(value, np.ndarray) and value.dtype != object
    return numeric or isinstance(value, torch.Tensor)


def _is_metadata(value: Any) -> bool:
    # transformers' VideoMetadata is a Mapping whose `in` raises for a name that it lacks.
    return value is None or (isinstance(value, Mapping) and "bytes" not in list(value))


def _refuse_a_location(source: Any, name: str) -> None:
    if isinstance(source, str) or hasattr(source, "__fspath__"):
        raise ArgumentError(
            f"{name} is a URL or a path, which the engine never opens; pass what the file holds"
        )


def _check_size(name: str, size: tuple[int, int], most_pixels: int) -> None:
    if not 0 < math.prod(size) <= most_pixels:
        raise ArgumentError(
            f"{name} is {size[0]:,} by {size[1]:,} pixels; a picture may have 1 to {MAX_PIXELS:,}, "
            f"and a clip {MAX_CLIP_PIXELS:,} in all"
        )


def _check_frame_count(name: str, count: int) -> None:
    if not 0 < count <= MAX_FRAMES:
        raise ArgumentError(f"{name} has {count:,} frames; a clip may have 1 to {MAX_FRAMES:,}")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (RolloutEngineError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ArgumentError(f"{name} has more than {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise ArgumentError(f"{name} is damaged, or none of {', '.join(_FORMATS)}") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise ArgumentError(f"{name} is damaged: {error}") from error
