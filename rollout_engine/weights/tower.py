"""Separates the tensors of a vision tower from the decoder's, and checks them."""

from rollout_engine.errors import WeightError
from rollout_engine.models.config import ModelConfig
from rollout_engine.weights.names import in_tower
from rollout_engine.weights.tensors import StoredTensor

_TEXT_ALONE = "for text alone, make the engine with language_model_only=True"


def take_tower(tensors: dict[str, StoredTensor], model: ModelConfig) -> dict[str, StoredTensor]:
    """Removes them. There must be all of them, or none."""
    if not model.vision:
        return {}
    tower = {name: tensors.pop(name) for name in list(tensors) if in_tower(name)}
    for name, stored in tower.items():
        check_tower_tensor(name, stored, model)
    if tower and (missing := model.vision.shapes.keys() - tower):
        raise WeightError(
            f"the vision tower lacks {len(missing)} tensors, such as {min(missing)}; {_TEXT_ALONE}"
        )
    return tower


def check_tower_tensor(name: str, stored: StoredTensor, model: ModelConfig) -> None:
    assert model.vision
    if name not in model.vision.shapes:
        raise WeightError(f"unknown tensor {name} in the vision tower; {_TEXT_ALONE}")
    if stored.shape != (expected := model.vision.shapes[name]):
        raise WeightError(f"{name} has shape {stored.shape}, but the config says {expected}")
