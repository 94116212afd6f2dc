"""Opens a checkpoint in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor
from transformers import AutoTokenizer

from rollout_engine.errors import CheckpointError, RolloutEngineError
from rollout_engine.models.config import ModelConfig
from rollout_engine.models.registry import model_spec
from rollout_engine.validation import wrong_type
from rollout_engine.weights.checkpoint import Checkpoint
from rollout_engine.weights.configs import SPECIAL_IDS, checked_overrides, make_config
from rollout_engine.weights.names import checkpoint_name
from rollout_engine.weights.rope_fields import Fields
from rollout_engine.weights.tensors import StoredTensor

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DOWNLOADS = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", _WEIGHTS]
_ADAPTER_FOLDERS = ("", "lora_adapter/")  # where PEFT saves one, and where verl does
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_MOST_RESIDENT_BYTES = 64 << 20
_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "fp8",
}


def open_pretrained(
    name_or_folder: str | os.PathLike[str],
    revision: str | None,
    hf_overrides: Mapping[str, Any] | None = None,
) -> Checkpoint:
    if not isinstance(name_or_folder, str | os.PathLike):
        raise wrong_type("the model", "a name on the hub or a folder", name_or_folder)
    overrides = checked_overrides(hf_overrides)
    folder = Path(name_or_folder).expanduser()
    if not folder.is_dir():
        folder = _download(os.fspath(name_or_folder), revision, overrides)
    _refuse_an_adapter(folder)
    config = _read_config(folder, overrides)
    path = folder / "generation_config.json"
    generation = _read_json(path) if path.exists() else {}
    return Checkpoint(
        config=config,
        # Its special ids would take precedence over the config's.
        generation_config=generation | {n: overrides[n] for n in SPECIAL_IDS if n in overrides},
        tensors=_list_tensors(folder),
        tokenizer=_read_tokenizer(folder),
    )


def read_folder(path: str | os.PathLike[str], model: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    """The tensors that `model` does not skip, one at a time. The files are checked first."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise CheckpointError(f"{os.fspath(path)!r} is not a folder")
    _refuse_an_adapter(folder)
    return (
        (name, stored.read())
        for name, stored in _list_tensors(folder).items()
        if (known := checkpoint_name(name)) is not None and not model.skips(known)
    )


@contextmanager
def _failing_as(problem: str) -> Iterator[None]:
    # The libraries that read these files raise many types, some without the file's name.
    try:
        yield
    except RolloutEngineError:
        raise
    except Exception as error:
        raise CheckpointError(f"{problem}: {error}") from error


def _download(name: str, revision: str | None, overrides: Fields) -> Path:
    with _failing_as(f"{name!r} is not a folder, and could not be fetched from the hub"):
        # Refuse an adapter or an architecture before downloading its weights.
        first = ["config.json", _INDEX, *(place + _ADAPTER_FILES[0] for place in _ADAPTER_FOLDERS)]
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=first))
        _refuse_an_adapter(folder)
        model_spec(_read_config(folder, overrides))
        wanted = [*_DOWNLOADS, *_shards(folder)]
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted))


def _read_json(path: Path) -> dict[str, Any]:
    with _failing_as(f"cannot read {path}"):
        return dict(json.loads(path.read_bytes()))


def _read_config(folder: Path, overrides: Fields) -> Any:
    path = folder / "config.json"
    with _failing_as(f"cannot read {path}" + (" with these hf_overrides" if overrides else "")):
        return make_config(_read_json(path), overrides)


def _refuse_an_adapter(folder: Path) -> None:
    paths = (folder / place / name for place in _ADAPTER_FOLDERS for name in _ADAPTER_FILES)
    if not (found := next((path for path in paths if path.exists()), None)):
        return
    problem, otherwise = "without the model that it adapts", ""
    if (folder / "config.json").exists():
        problem = "and nothing says whether the weights beside it already include it"
        otherwise = ". To serve the weights as they are, move the adapter's files elsewhere"
    raise CheckpointError(
        f"{folder} holds a PEFT adapter ({found.relative_to(folder)}), {problem}. To apply it, "
        f"pass peft.PeftModel.from_pretrained(base_model, {str(found.parent)!r}) to "
        "RolloutEngine.from_model or update_weights, or save its merge_and_unload() in a new "
        f"folder{otherwise}"
    )


def _read_tokenizer(folder: Path) -> Any:
    if not any((folder / name).exists() for name in _TOKENIZER_FILES):
        return None
    with _failing_as(f"cannot read the tokenizer in {folder}"):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / _WEIGHTS).exists():
        return [single]
    if shards := _shards(folder):
        return [folder / name for name in shards]
    raise CheckpointError(
        f"{folder} has no {_WEIGHTS} or {_INDEX}. Pickled weights (pytorch_model.bin) are "
        "not read: load them with transformers and use RolloutEngine.from_model"
    )


def _shards(folder: Path) -> list[str]:
    """The files that the index names, if there is an index."""
    if not (index := folder / _INDEX).exists():
        return []
    with _failing_as(f"cannot read {index}"):
        return sorted({os.fspath(name) for name in _read_json(index)["weight_map"].values()})


def _list_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors, reader = {}, _Reader()
    for path in _weight_files(folder):
        with _failing_as(f"{path} is missing, truncated or damaged"), safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (not iterable)
                header = file.get_slice(name)
                dtype = _DTYPES.get(header.get_dtype(), header.get_dtype())
                read = partial(reader.read, path, name)
                tensors[name] = StoredTensor(tuple(header.get_shape()), dtype, read)
    return tensors


class _Reader:
    """An open file keeps what was read from it resident, but opening it parses a long header."""

    def __init__(self) -> None:
        self._files: dict[Path, Any] = {}
        self._resident_bytes = 0

    def read(self, path: Path, name: str) -> Tensor:
        with _failing_as(f"cannot read {name} from {path}"):
            if path not in self._files:
                self._files[path] = safe_open(path, "pt")
            tensor: Tensor = self._files[path].get_tensor(name)
        self._resident_bytes += tensor.nbytes
        if self._resident_bytes > _MOST_RESIDENT_BYTES:
            self._files, self._resident_bytes = {}, 0
        return tensor
