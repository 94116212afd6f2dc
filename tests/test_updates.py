"""An update is whole or it fails, and afterwards the engine equals a fresh one."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import (
    TOLERANCE,
    interrupted,
    largest_error,
    make_model,
    random_ids,
    without_versions,
)

from rollout_engine import EngineStateError, NumericalError, RolloutEngine

PROMPT = random_ids(40)
UP = "model.layers.1.mlp.up_proj.weight"


def sample(engine):
    return without_versions(engine.generate_group(PROMPT, n=2, max_new_tokens=8, seed=0))


def fresh(model, **options):
    return sample(RolloutEngine.from_model(model, **options))


def through_one_buffer(weights):
    buffer = torch.empty(max(tensor.nbytes for tensor in weights.values()), dtype=torch.uint8)
    for name, tensor in weights.items():
        yield name, buffer[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        buffer.fill_(255)


def push(engine, weights, **options):
    with engine.begin_update(**options) as update:
        for name, tensor in reversed(weights.items()):
            update.add(name, tensor)


ROUTES = {
    "module": lambda engine, model: engine.update_weights(model),
    "mapping": lambda engine, model: engine.update_weights(model.state_dict()),
    "parameters": lambda engine, model: engine.update_weights(model.named_parameters()),
    "stream": lambda engine, model: engine.update_weights(through_one_buffer(model.state_dict())),
    "in place": lambda engine, model: engine.update_weights(
        through_one_buffer(model.state_dict()), staged=False
    ),
    "pushed": lambda engine, model: push(engine, model.state_dict()),
    "pushed in place": lambda engine, model: push(engine, model.state_dict(), staged=False),
}
every_route = pytest.mark.parametrize("update", ROUTES.values(), ids=ROUTES)


@every_route
@pytest.mark.parametrize(
    ("kind", "tied", "dtype"),
    [("llama", True, torch.bfloat16), ("qwen2", False, torch.float32), ("qwen3", True, torch.half)],
)
def test_an_updated_engine_equals_a_fresh_one(backend, update, kind, tied, dtype):
    old, new = (make_model(kind, seed, dtype, tie_word_embeddings=tied) for seed in (0, 1))
    engine = RolloutEngine.from_model(old, backend=backend)
    before, expected = sample(engine), fresh(new, backend=backend)  # the prompt is now cached
    update(engine, new)
    for parameter in new.parameters():
        parameter.data.zero_()
    assert sample(engine) == expected != before
    assert engine.version == engine.stats().weight_updates == 1


@every_route
@pytest.mark.parametrize("source", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_tensors_are_cast_to_the_engines_type(update, source, dtype):
    new = make_model("qwen2", 1, source)
    engine = RolloutEngine.from_model(make_model("qwen2"), dtype=dtype)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # the type was asked for
        update(engine, new)
    assert sample(engine) == fresh(new.to(getattr(torch, dtype)))


@every_route
def test_fp32_norms_beside_bf16_matrices_stay_exact(update):
    mixed = make_model(seed=1)
    for parameter in mixed.parameters():
        parameter.data = parameter.data.to(torch.bfloat16 if parameter.ndim == 2 else torch.float32)
    engine = RolloutEngine.from_model(make_model(dtype=torch.bfloat16))
    update(engine, mixed)
    assert sample(engine) == fresh(mixed) != fresh(mixed, dtype="bfloat16")


def test_arrays_and_strided_tensors(model, trained):
    for convert in (lambda t: t.numpy(), lambda t: t.t().contiguous().t()):
        engine = RolloutEngine.from_model(model)
        engine.update_weights({name: convert(t) for name, t in trained.state_dict().items()})
        assert sample(engine) == fresh(trained)


def test_an_engine_made_in_inference_mode_takes_updates(model, trained, backend):
    with torch.inference_mode():
        engine = RolloutEngine.from_model(model, backend=backend)
        engine.update_weights(model.named_parameters())
    engine.update_weights(trained)
    assert largest_error(trained, engine.generate_group(PROMPT, max_new_tokens=5)) < TOLERANCE


@pytest.mark.parametrize("staged", [True, False])
@pytest.mark.parametrize("left_out", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_either_name_of_a_tied_pair_changes_both_uses(left_out, staged):
    old, new = (make_model(seed=seed, tie_word_embeddings=True) for seed in (0, 1))
    engine = RolloutEngine.from_model(old)
    weights = {name: t.clone() for name, t in new.state_dict().items() if name != left_out}
    engine.update_weights(iter(weights.items()), staged=staged)
    assert largest_error(new, engine.generate_group(PROMPT, max_new_tokens=9)) < TOLERANCE


def test_a_tied_pair_that_differs_is_refused(trained):
    engine = RolloutEngine.from_model(make_model(tie_word_embeddings=True))
    before = sample(engine)
    with pytest.raises(ValueError, match=r"lm_head.*differs"):
        engine.update_weights(trained)
    assert sample(engine) == before


def test_versions(engine, model):
    assert engine.version == 0
    assert engine.update_weights(model, version=40) == 40
    assert engine.update_weights(model) == engine.version == 41
    assert engine.generate_group(PROMPT, max_new_tokens=3, seed=0)[0].versions == [41] * 3
    assert engine.update_weights(model, 7) == 7  # a run that resumes from a checkpoint


@pytest.mark.parametrize("keep_kv", [False, True])
def test_a_repeated_version_serves_no_stale_prefix(model, trained, keep_kv):
    engine = RolloutEngine.from_model(model)
    sample(engine)
    engine.update_weights(trained, version=0, keep_kv=keep_kv)
    assert sample(engine) == fresh(trained)


FAULTS = {
    "missing.*up_proj": lambda w: w.pop(UP),
    "missing.*lm_head": lambda w: w.pop("lm_head.weight"),
    "unknown.*v_head": lambda w: w.update({"v_head.weight": torch.ones(1, 60)}),
    r"up_proj.*\(60, 77\).*\(77, 60\)": lambda w: w.update({UP: w[UP].T}),
    "up_proj.*int8": lambda w: w.update({UP: w[UP].char()}),
    "up_proj.*meta": lambda w: w.update({UP: w[UP].to("meta")}),
    "up_proj.*sparse": lambda w: w.update({UP: w[UP].to_sparse()}),
    "up_proj.*twice": lambda w: w.update({f"module.{UP}": w[UP]}),
}


@pytest.mark.parametrize("named", FAULTS)
def test_a_failed_update_changes_nothing(engine, trained, named):
    before, weights = sample(engine), trained.state_dict()
    FAULTS[named](weights)
    for source, staged in ((weights, True), (weights, False), (iter(weights.items()), True)):
        with pytest.raises(ValueError, match=named):
            engine.update_weights(source, staged=staged)
        assert (sample(engine), engine.version) == (before, 0)


@pytest.mark.parametrize(
    ("arguments", "keywords", "named"),
    [
        ((None,), {}, "source"),
        ((b"a/folder",), {}, "source"),
        (("a/folder",), {}, "not a folder"),
        (([torch.ones(2)],), {}, "pair"),
        (({UP: [1.0]},), {}, "up_proj.*a tensor"),
        (({3: torch.ones(2)},), {}, "name"),
        (({},), {}, "missing"),
        (({}, -1), {}, "version"),
        (({}, 1.5), {}, "version"),
        (({},), {"keep_kv": "yes"}, "keep_kv"),
        (({},), {"peft_config": 16}, "peft_config"),
    ],
)
def test_bad_arguments_are_named(engine, arguments, keywords, named):
    with pytest.raises((ValueError, TypeError), match=named):
        engine.update_weights(*arguments, **keywords)
    assert engine.version == 0


def broken_stream(model):
    yield from list(model.state_dict().items())[:9]
    raise ConnectionError


def test_a_stream_that_breaks_leaves_the_old_weights(engine, trained):
    before = sample(engine)
    with pytest.raises(ConnectionError):
        engine.update_weights(broken_stream(trained))
    assert sample(engine) == before


def test_after_a_failure_in_place_only_a_whole_update_helps(model, trained):
    engine = RolloutEngine.from_model(model)
    with pytest.raises(ConnectionError):
        engine.update_weights(broken_stream(trained), staged=False)
    with pytest.raises(ValueError, match="missing"):
        engine.update_weights(list(trained.state_dict().items())[9:], staged=False)
    for call in (sample, lambda e: e.submit(PROMPT), lambda e: e.score(PROMPT, [1])):
        with pytest.raises(EngineStateError, match=r"did not complete.*update_weights"):
            call(engine)
    engine.update_weights(trained)
    assert (sample(engine), engine.version) == (fresh(trained), 1)


def test_the_old_weights_serve_until_commit(model, trained):
    engine = RolloutEngine.from_model(model)
    update = engine.begin_update(version=5)
    for name, tensor in trained.named_parameters():
        update.add(name, tensor)
    assert sample(engine) == fresh(model)
    assert update.commit() == 5
    assert sample(engine) == fresh(trained)
    with pytest.raises(ValueError, match="been committed"):
        update.commit()


def test_an_error_in_add_ends_the_update(engine, trained):
    update = engine.begin_update()
    for name, tensor in trained.named_parameters():
        update.add(name, tensor)
    with pytest.raises(ValueError, match="unknown"):
        update.add("extra", torch.ones(1))
    with pytest.raises(ValueError, match="failed"):
        update.commit()
    assert engine.version == 0


def test_updates_in_place_never_mix(model, trained):
    engine, (first, *rest) = RolloutEngine.from_model(model), model.named_parameters()
    overtaken = engine.begin_update(staged=False)
    overtaken.add(*first)
    with pytest.raises(EngineStateError, match="commit"):
        sample(engine)
    engine.update_weights(trained)
    with pytest.raises(ValueError, match="displaced"):
        overtaken.add(*rest[0])
    assert sample(engine) == fresh(trained)

    engine.begin_update(staged=False).add(*first)  # and abandoned
    gc.collect()
    with pytest.raises(EngineStateError, match="did not complete"):
        sample(engine)


def test_good_weights_after_nan_ones(model, trained):
    engine = RolloutEngine.from_model(model)
    engine.update_weights({name: t * torch.nan for name, t in model.state_dict().items()})
    with pytest.raises(NumericalError):
        engine.generate_group(random_ids(200), max_new_tokens=3)  # fills pages with NaN
    engine.update_weights(trained)
    assert sample(engine) == fresh(trained)


def test_ctrl_c_at_any_line_never_mixes():
    old, new = (make_model(seed=seed, num_hidden_layers=1) for seed in (0, 1))
    engine, whole = RolloutEngine.from_model(old), [fresh(old), fresh(new)]
    refusals, outcomes = 0, set()
    lines = interrupted(lambda: engine.update_weights(new))
    for line in range(1, lines, 2):
        engine.update_weights(old, version=0)
        with pytest.raises(KeyboardInterrupt):
            interrupted(lambda: engine.update_weights(new), line)
        try:
            assert sample(engine) == whole[engine.version]
            outcomes.add(engine.version)
        except EngineStateError:
            refusals += 1
    assert (outcomes, refusals) == ({0, 1}, 0)


@pytest.mark.parametrize("staged", [True, False])
def test_one_thread_updates_while_another_generates(model, trained, staged):
    engine, models = RolloutEngine.from_model(model), [model, trained]
    whole = [fresh(m) for m in models]

    def train():
        for version in range(1, 30):
            engine.update_weights(models[version % 2].named_parameters(), staged=staged)

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        while not training.done():
            group = engine.generate_group(PROMPT, n=2, max_new_tokens=8, seed=0)
            [version] = {version for rollout in group for version in rollout.versions}
            assert without_versions(group) == whole[version % 2]
        training.result()


def test_an_update_may_be_aborted_inside_its_block(engine):
    with engine.begin_update() as update:
        update.abort()
    assert engine.version == 0
