"""Everything that decides a run's output, by name, so that `--resume` can say what differs."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rollout_engine
from rollout_engine.cli.records import Entry
from rollout_engine.cli.render import to_json
from rollout_engine.config import SamplingParams

if TYPE_CHECKING:
    from rollout_engine.engine.sync_engine import RolloutEngine

Settings = dict[str, str]

PROMPTS, TOKENS, MODEL = "prompts", "tokens", "model"
_ENGINE_OPTIONS = ("backend", "dtype", "kv_dtype", "max_model_len", "batch_invariant")
_MODEL_FILES = ("*config.json", "tokenizer*", "*.safetensors")
_LONGEST_VALUE = 40  # every line of a partial file repeats the settings


def flag_settings(params: SamplingParams, hf_overrides: Any, entries: list[Entry]) -> Settings:
    """Those that are known before the model loads. A flag at its default is left out."""
    defaults = vars(SamplingParams())
    flags = {name: value for name, value in vars(params).items() if value != defaults[name]}
    if hf_overrides:
        flags["hf_overrides"] = dict(sorted(hf_overrides.items()))
    prompts = _digest(to_json([entry.prompt, entry.record]) for entry in entries)
    return _as_flags(flags) | {PROMPTS: prompts}


def engine_settings(engine: RolloutEngine, model: str, token_digest: str) -> Settings:
    """The rest. Options such as `max_running` change no result, and may differ."""
    from rollout_engine.kernels.cpu import describe

    options = {name: getattr(engine.config, name) for name in _ENGINE_OPTIONS}
    if engine.config.compute_dtype != "auto":
        options["compute_dtype"] = engine.config.compute_dtype
    if engine.config.backend == "cuda":
        import torch

        processor = torch.cuda.get_device_name(engine.config.device)
    else:
        processor = describe()["instruction set"]
    return {
        MODEL: _model_digest(model),
        TOKENS: token_digest,
        **_as_flags(options),
        "processor": processor,
        "version of rollout-engine": rollout_engine.__version__,
    }


def difference(theirs: Settings, ours: Settings) -> str | None:
    """The first difference in words, to follow "was written with"."""
    for name in ours | theirs:
        if theirs.get(name) == ours.get(name):
            continue
        if name == PROMPTS:
            return "another prompt file, --prompt or --column, or other pictures"
        if name == MODEL:
            return "another model: its weights, adapter, config or tokenizer differ"
        if name == TOKENS:
            return (
                "other tokens for the same prompts: --chat, --system, --chat-template-kwargs, "
                "--continue-final-message, --image-column, --mm-processor-kwargs or the chat "
                "template differ, or it has the date in it"
            )
        then, now = (settings.get(name, "its default") for settings in (theirs, ours))
        return f"other settings: {name} was {then}, and is now {now}"
    return None


def _as_flags(values: dict[str, Any]) -> Settings:
    texts = {name: v if isinstance(v, str) else to_json(v) for name, v in values.items()}
    return {
        "--" + name.replace("_", "-"): (
            text if len(text) <= _LONGEST_VALUE else f"{text[:20]}... (digest {_digest([text])})"
        )
        for name, text in texts.items()
    }


def _model_digest(model: str) -> str:
    """Of the files and not the name, since a trainer may save new weights in the same folder."""
    from rollout_engine.weights.pretrained import is_adapter_folder, read_saved_adapter

    folders = [_folder_of(model)]
    if is_adapter_folder(folders[0]):
        settings = read_saved_adapter(folders[0]).settings
        folders.append(_folder_of(settings["base_model_name_or_path"], settings.get("revision")))
    with ThreadPoolExecutor() as pool:
        return _digest(pool.map(_checksum, chain(*map(_model_files, folders))))


def _folder_of(model: str, revision: str | None = None) -> Path:
    """The engine has opened it, so one from the hub is in the cache."""
    from huggingface_hub import snapshot_download

    if (folder := Path(model).expanduser()).is_dir():
        return folder
    configs = ["config.json", "adapter_config.json"]
    return Path(
        snapshot_download(model, revision=revision, allow_patterns=configs, local_files_only=True)
    )


def _model_files(folder: Path) -> list[Path]:
    return sorted({path for name in _MODEL_FILES for path in folder.glob(name) if path.is_file()})


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 22):
            checksum = zlib.crc32(chunk, checksum)
    return f"{path.name} {checksum}"


def _digest(texts: Iterable[str]) -> str:
    digest = blake2b(digest_size=8)
    for text in texts:
        digest.update(f"{text}\n".encode())
    return digest.hexdigest()
