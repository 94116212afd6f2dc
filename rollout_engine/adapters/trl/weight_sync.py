"""Keeps an engine's weights equal to the trainer's, whenever and however those change."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import wraps
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback
from trl.distributed import DistributedBackend
from trl.extras.profiling import profiling_context

from rollout_engine import EngineConfig, EngineStateError, RolloutEngine
from rollout_engine.adapters.settings import refuse
from rollout_engine.adapters.trl.fingerprint import Fingerprint, fingerprint
from rollout_engine.adapters.trl.gathering import NamedTensors, Wanted, gathered
from rollout_engine.adapters.trl.lora import (
    PlainLora,
    adapters_are_merged,
    adapters_are_off,
    needs_merging,
    peft_layers,
    plain_lora,
)
from rollout_engine.models.vision import VisionConfig
from rollout_engine.weights.checkpoint import Checkpoint
from rollout_engine.weights.configs import text_config
from rollout_engine.weights.modules import router_biases
from rollout_engine.weights.names import unwrapped
from rollout_engine.weights.pretrained import open_pretrained

Gather = Callable[[], NamedTensors]  # TRL's walk over a sharded model, which merges its adapters


class WeightSync(TrainerCallback):
    """Owns the engine. Without `gather`, it reads even a sharded model as a module."""

    def __init__(self, trainer: Any, config: EngineConfig, gather: Gather | None) -> None:
        self._backend = backend = DistributedBackend(trainer.accelerator)
        self._sharded = backend.is_fsdp or backend.is_zero3
        self._trainer, self._trls_gather = trainer, gather if self._sharded else None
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
            self._update(together=True)

    def in_this_process(self) -> None:
        """For a call that the user makes on the engine, which other processes know nothing of."""
        if not self._model_has_changed():
            return
        if self._sharded:
            raise EngineStateError(
                "the engine lacks the sharded model's current weights: call "
                "trainer.vllm_generation.sync_weights() in every process first"
            )
        self._update(together=False)

    def sleep(self, level: int) -> None:
        """Keeps the weights at either level if only an adapter is going to be sent."""
        if level == 2 and self._adapter_on_the_engines_base():
            level = 1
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

    def _take_fingerprint(self) -> Fingerprint:
        model = self._trainer.model
        if self._sharded:  # FSDP2 can leave modules gathered after a pass without gradients
            for module in model.modules():
                if hasattr(module, "reshard"):
                    module.reshard()
        return fingerprint(model)

    def _adapter_on_the_engines_base(self) -> PlainLora | None:
        """The policy's, if the engine has a base model from us. That may be stale by now."""
        engine = self.engine
        is_ours = self._fingerprint and engine.stats().weight_updates == self._updates
        return plain_lora(self._trainer.model) if is_ours and engine.has_base_model else None

    def _update(self, together: bool) -> None:
        """Sends the adapter alone if nothing else has changed, in any process that takes part."""
        with profiling_context(self._trainer, "sync_weights"):
            adapter, last = self._adapter_on_the_engines_base(), self._fingerprint
            now = self._take_fingerprint() if adapter else None
            same_base = bool(now and last and now.the_rest == last.the_rest)
            if together:
                same_base = all(gather_object([same_base]))
            self._fingerprint = None
            if adapter and same_base:
                self._send(self._gathered(adapter.owns), peft_config=adapter.config)
            else:
                now = self._send_whole_model()
        self._updates = self.engine.stats().weight_updates
        self._fingerprint, self._about_to_step = now, False

    def _send_whole_model(self) -> Fingerprint | None:
        """Returns its fingerprint, if there will be a use for that."""
        model = self._trainer.model
        adapter = plain_lora(model)
        if not self._trls_gather:
            with _readable(model):
                self._send(model)
        elif adapter:
            weights = _with_router_biases(self._gathered(adapter.uses), model)
            self._send(weights, peft_config=adapter.config, lora_merged=False)
        elif adapters_are_off(model):
            self._send(_with_router_biases(self._base_model(), model))
        else:
            self._send(_with_router_biases(self._trls_gather(), model))
            if any(peft_layers(model)):
                self.engine.note_that_adapters_are_merged()
        keeps_base = adapter and self.engine.has_base_model
        return self._take_fingerprint() if keeps_base or not self._about_to_step else None

    def _base_model(self) -> NamedTensors:
        model = self._trainer.model
        refuse({"adapters that are merged but switched off": adapters_are_merged(model)})
        of_peft = (getattr(model, "prefix", "lora_"), ".modules_to_save.")
        weights = self._gathered(lambda name: not any(part in name for part in of_peft))
        return ((name.replace(".original_module.", "."), tensor) for name, tensor in weights)

    def _send(self, source: Any, **keywords: Any) -> None:
        step = self._trainer.state.global_step
        self.engine.update_weights(source, step, staged=False, **keywords)

    def _gathered(self, wanted: Wanted) -> NamedTensors:
        trainer = self._trainer
        return gathered(trainer.model, wanted, self._backend, trainer.accelerator.device)

    def _open_engine(self, config: EngineConfig) -> "SyncedEngine":
        trainer, model = self._trainer, self._trainer.model
        if not self._sharded:
            with _readable(model):
                return SyncedEngine(Checkpoint.from_model(model, trainer.processing_class), config)
        # This process lacks the whole model, so the first sync brings it.
        revision = (trainer.args.model_init_kwargs or {}).get("revision")
        processor = trainer.processing_class
        stored = replace(
            open_pretrained(model.name_or_path, revision),
            config=text_config(model.config),
            tokenizer=trainer._tokenizer,
            vision=VisionConfig.of(model.config),
            load_processor=(lambda: processor) if trainer._is_vlm else None,
        )
        return SyncedEngine(stored, config)


def _with_router_biases(weights: NamedTensors, model: Any) -> NamedTensors:
    """Buffers are never sharded, and a gather may walk over the parameters alone."""
    biases = {unwrapped(name): bias for name, bias in router_biases(model).items()}
    yield from (pair for pair in weights if unwrapped(pair[0]) not in biases)
    yield from biases.items()


@contextmanager
def _readable(model: Any) -> Iterator[Any]:
    """Merges only if it must, since unmerging leaves rounding errors in the frozen weights."""
    with ExitStack() as stack:
        if needs_merging(model) and not (adapters_are_merged(model) or adapters_are_off(model)):
            model.merge_adapter()
            stack.callback(model.unmerge_adapter)
        yield model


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

    @property
    def has_base_model(self) -> bool:
        """Whether it holds whole weights, with no adapter merged into them."""
        model = self._core.model
        return not (model._no_weights or model.adapters.slots.base_is_lost)

    def note_that_adapters_are_merged(self) -> None:
        """Into the weights that it has just had, whose names did not show that."""
        self._core.model.adapters.slots.base_is_lost = "TRL has merged the policy's adapters"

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
