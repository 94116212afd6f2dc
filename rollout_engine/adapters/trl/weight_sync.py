"""Keeps an engine's weights equal to the trainer's, whenever and however those change."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import wraps
from typing import Any

from accelerate.utils import gather_object, is_peft_model
from torch import Tensor
from transformers import TrainerCallback
from trl.distributed import DistributedBackend
from trl.extras.profiling import profiling_context

from rollout_engine import EngineConfig, EngineStateError, RolloutEngine
from rollout_engine.adapters.settings import refuse
from rollout_engine.adapters.trl.fingerprint import fingerprint
from rollout_engine.weights.checkpoint import Checkpoint
from rollout_engine.weights.configs import text_config
from rollout_engine.weights.modules import router_biases
from rollout_engine.weights.names import unwrapped
from rollout_engine.weights.pretrained import open_pretrained

Gather = Callable[[], Iterator[tuple[str, Tensor]]]  # TRL's walk over a sharded model's weights


class WeightSync(TrainerCallback):
    """Owns the engine. Without `gather`, it reads even a sharded model as a module."""

    def __init__(self, trainer: Any, config: EngineConfig, gather: Gather | None) -> None:
        backend = DistributedBackend(trainer.accelerator)
        self._trainer, self._gather = trainer, gather
        self._sharded = backend.is_fsdp or backend.is_zero3
        self.engine = self._open_engine(config)
        self.engine.weight_sync = weakref.ref(self)
        self._updates = 0  # the engine's count after our last; another means the user made one
        self._fingerprint = None if self._sharded else self._take_fingerprint()
        self._about_to_step = False

    def in_all_processes(self) -> None:
        """Every process calls it. All update if any is stale, since gathering is collective."""
        engine = self.engine
        stale = (
            engine.asleep
            or engine.version != self._trainer.state.global_step
            or engine.stats().weight_updates != self._updates
            or self._model_has_changed()
        )
        if any(gather_object([stale])):
            self._update()

    def in_this_process(self) -> None:
        """For a call that the user makes on the engine, which other processes know nothing of."""
        if not self._model_has_changed():
            return
        if self._sharded:
            raise EngineStateError(
                "the engine lacks the sharded model's current weights: call "
                "trainer.vllm_generation.sync_weights() in every process first"
            )
        self._update()

    def sleep(self, level: int) -> None:
        self.engine.sleep(level)
        if level == 2:
            self._fingerprint = None

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """The optimiser will change the weights, so a fingerprint of these would seldom be used.

        Without one, a second use in the step updates again, which a sharded model cannot do alone.
        """
        self._about_to_step = not self._sharded

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self._about_to_step = False

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Comes after `load_best_model_at_end`."""
        self.in_all_processes()

    def _model_has_changed(self) -> bool:
        return self._fingerprint is None or self._fingerprint != self._take_fingerprint()

    def _take_fingerprint(self) -> object:
        model = self._trainer.model
        if self._sharded:  # FSDP2 can leave modules gathered after a pass without gradients
            for module in model.modules():
                if hasattr(module, "reshard"):
                    module.reshard()
        return fingerprint(model)

    def _update(self) -> None:
        model, self._fingerprint = self._trainer.model, None
        gather = self._gather if self._sharded else None
        if gather:  # TRL's gather merges the adapters, whether they are on or off
            refuse({"a sharded model whose adapters are off": _adapters_are_off(model)})
        weights = nullcontext(_with_router_biases(gather, model)) if gather else _readable(model)
        with profiling_context(self._trainer, "sync_weights"), weights as source:
            self.engine.update_weights(source, self._trainer.state.global_step, staged=False)
        self._updates = self.engine.stats().weight_updates
        self._fingerprint = None if self._about_to_step else self._take_fingerprint()
        self._about_to_step = False

    def _open_engine(self, config: EngineConfig) -> "SyncedEngine":
        model, tokenizer = self._trainer.model, self._trainer._tokenizer
        if self._sharded:  # this process lacks the whole model, so the first sync brings it
            revision = (self._trainer.args.model_init_kwargs or {}).get("revision")
            stored = open_pretrained(model.name_or_path, revision)
            stored = replace(stored, config=text_config(model.config), tokenizer=tokenizer)
            return SyncedEngine(stored, config)
        with _readable(model):
            return SyncedEngine(Checkpoint.from_model(model, tokenizer), config)


def _with_router_biases(gather: Gather, model: Any) -> Iterator[tuple[str, Tensor]]:
    """Buffers are never sharded, and TRL may walk over the parameters alone."""
    biases = {unwrapped(name): bias for name, bias in router_biases(model).items()}
    yield from (pair for pair in gather() if unwrapped(pair[0]) not in biases)
    yield from biases.items()


@contextmanager
def _readable(model: Any) -> Iterator[Any]:
    """Merges only if it must, since unmerging leaves rounding errors in the frozen weights."""
    with ExitStack() as stack:
        merged = any(getattr(layer, "merged_adapters", None) for layer in model.modules())
        if needs_merging(model) and not (merged or _adapters_are_off(model)):
            model.merge_adapter()
            stack.callback(model.unmerge_adapter)
        yield model


def _adapters_are_off(model: Any) -> bool:
    return any(getattr(layer, "disable_adapters", None) is True for layer in model.modules())


def needs_merging(model: Any) -> bool:
    """Whether it has adapters other than plain LoRA, such as DoRA, which only PEFT can apply."""
    if not is_peft_model(model):
        return False
    plain = all(c.peft_type == "LORA" and not c.lora_bias for c in model.peft_config.values())
    return not plain or any(getattr(layer, "lora_variant", None) for layer in model.modules())


def _synced(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def call(engine: "SyncedEngine", /, *arguments: Any, **keywords: Any) -> Any:
        # Groups that are submitted one after another share the first one's check.
        follows_others = engine.busy and method.__name__.startswith("submit")
        if (sync := engine.weight_sync()) and not (follows_others or engine.asleep):
            sync.in_this_process()
        return method(engine, *arguments, **keywords)

    return call


class SyncedEngine(RolloutEngine):
    """Catches up with the trainer's model before a call, for as long as the trainer exists."""

    weight_sync: Callable[[], WeightSync | None]

    def wake(self) -> None:
        if self.asleep and (sync := self.weight_sync()):
            sync.in_this_process()
        super().wake()

    generate_groups = _synced(RolloutEngine.generate_groups)
    generate_hogwild = _synced(RolloutEngine.generate_hogwild)
    generate_episodes = _synced(RolloutEngine.generate_episodes)
    submit = _synced(RolloutEngine.submit)
    submit_hogwild = _synced(RolloutEngine.submit_hogwild)
    collect = _synced(RolloutEngine.collect)
    score_batch = _synced(RolloutEngine.score_batch)
