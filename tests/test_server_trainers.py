"""The routes that trainers use, in vLLM's and SGLang's dialects, against the library's calls."""

import asyncio
import base64
import ctypes
import io
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from broadcasting import TrainerProcess
from safetensors.torch import save_file
from serving import serving, wait_until
from tiny import core_of, make_model, make_tokenizer, random_ids

from rollout_engine import RolloutEngine
from rollout_engine.server import token_details
from rollout_engine.server.nccl import read_unique_id
from rollout_engine.server.weight_receiver import WeightReceiver

PROMPT = random_ids(9)
TOKENS = "/inference/v1/generate"
SEEDED = {"seed": 5, "ignore_eos": True}
in_background = ThreadPoolExecutor(4).submit


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    """Two sets of weights, each with its folder and the rollout that a fresh engine draws."""
    policies = []
    for seed in (0, 1):
        model, folder = make_model(seed=seed), tmp_path_factory.mktemp("policy")
        # Mixed types put some tensors at odd offsets in a packed buffer.
        model.model.layers[0].mlp.up_proj.weight.data.copy_(
            narrow := model.model.layers[0].mlp.up_proj.weight.detach().bfloat16()
        )
        tensors = model.state_dict() | {"model.layers.0.mlp.up_proj.weight": narrow}
        save_file(tensors, file := folder / "model.safetensors")
        engine = RolloutEngine.from_model(model, make_tokenizer(), threads=1, device="cpu")
        (rollout,) = engine.generate_group(PROMPT, max_new_tokens=12, **SEEDED)
        policies.append(
            SimpleNamespace(
                model=model,
                tensors=tensors,
                folder=str(folder),
                file=str(file),
                engine=engine,
                rollout=rollout,
            )
        )
    return policies


@pytest.fixture(scope="module")
def library(policies):
    return policies[0].engine


@pytest.fixture(scope="module")
def server(policies):
    options = {"threads": 1, "speculation": "off", "dtype": "float32", "device": "cpu"}
    engine = RolloutEngine.from_model(policies[0].model, make_tokenizer(), **options)
    with serving(engine, trainer_vllm_version="0.35.1") as served:
        yield served


@pytest.fixture
def served(server, policies):
    server.post("/update_weights", weight_dir=policies[0].folder)
    yield server
    server.post("/resume")


@pytest.fixture(scope="module")
def trainers():
    yield (started := [])
    for trainer in started:
        trainer.kill()


@pytest.fixture
def trainer(trainers):
    """It is slow to start, so it serves until a test kills it."""
    if not trainers or trainers[-1].process.poll() is not None:
        trainers.append(TrainerProcess())
    return trainers[-1]


def ask(served, new=12, **params):
    params = SEEDED | {"max_tokens": new, "logprobs": 0} | params
    return served.post(TOKENS, token_ids=PROMPT, sampling_params=params)["choices"][0]


def logprobs_of(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


def serves(served, policy):
    choice, rollout = ask(served), policy.rollout
    return (choice["token_ids"], logprobs_of(choice)) == (rollout.token_ids, rollout.logprobs)


def int32(text):
    return np.frombuffer(base64.b64decode(text), np.int32)


@contextmanager
def midway(served, request, until=None):
    """Holds a request after three steps, until the block has queued a command for the engine."""
    core, steps, reached = core_of(served.engine), iter(range(10**6)), threading.Event()
    queue, step = served.control.engine._thread._thread._work_queue, core.step

    def held_step():
        step()
        if next(steps) == 2:
            reached.set()
            wait_until(until or queue.qsize)

    core.step = held_step
    try:
        answer = in_background(request)
        assert reached.wait(30)
        yield answer
    finally:
        del core.step


def test_the_token_route_has_the_librarys_bits_and_its_sampling_mask(served, library):
    params = {"n": 3, "seed": 7, "temperature": 0.8, "top_k": 20, "top_p": 0.9}
    group = library.generate_group(PROMPT, max_new_tokens=10, sampling_mask=True, **params)
    params |= {"max_tokens": 10, "logprobs": 1, "skip_special_tokens": False, "output_kind": 2}
    answer = served.post(TOKENS, token_ids=PROMPT, sampling_params=params, request_id="mine")
    assert answer["request_id"] == "mine"
    for index, (choice, rollout) in enumerate(zip(answer["choices"], group, strict=True)):
        assert (choice["index"], choice["finish_reason"]) == (index, rollout.finish_reason)
        assert (choice["token_ids"], logprobs_of(choice)) == (rollout.token_ids, rollout.logprobs)
        assert choice["sampling_mask"] == list(rollout.sampling_mask)
        for entry, token in zip(choice["logprobs"]["content"], rollout.token_ids, strict=True):
            assert (entry["token_id"], entry["token"]) == (token, f"token_id:{token}")
    assert ask(served)["sampling_mask"] is None


def test_a_mask_holds_only_what_a_constraint_allows(served):
    choice = ask(served, top_k=50, allowed_token_ids=[3, 4, 5])
    assert choice["sampling_mask"] == [[3, 4, 5]] * 12


def test_the_token_route_scores_prompts_and_lists_alternatives(served, library):
    params = SEEDED | {"max_tokens": 3, "logprobs": 4, "prompt_logprobs": 1}
    answer = served.post(TOKENS, token_ids=PROMPT, sampling_params=params)
    first, *rest = answer["prompt_logprobs"]
    scores = [each[str(token)]["logprob"] for each, token in zip(rest, PROMPT[1:], strict=True)]
    assert first is None and scores == library.score(PROMPT[:1], PROMPT[1:])
    (rollout,) = library.generate_group(PROMPT, max_new_tokens=3, top_logprobs=4, **SEEDED)
    content = answer["choices"][0]["logprobs"]["content"]
    for entry, top in zip(content, rollout.top_logprobs, strict=True):
        listed = {each["token_id"]: each["logprob"] for each in entry["top_logprobs"]}
        assert listed == top | {entry["token_id"]: entry["logprob"]}


def test_a_stream_of_tokens_adds_up_to_the_answer(served):
    params = SEEDED | {"max_tokens": 12, "logprobs": 0, "top_k": 5}
    body = {"token_ids": PROMPT, "sampling_params": params, "stream": True}
    response = served.http.post(TOKENS, json=body)
    assert response.is_success, response.text
    *lines, last = response.text.split("\n\n")[:-1]
    parts = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines]
    whole = ask(served, top_k=5)
    assert [token for part in parts for token in part["token_ids"]] == whole["token_ids"]
    assert [value for part in parts for value in logprobs_of(part)] == logprobs_of(whole)
    assert parts[-1]["sampling_mask"] == whole["sampling_mask"] and last == "data: [DONE]"


def test_both_dialects_return_the_routed_experts():
    engine = RolloutEngine.from_model(make_model("qwen3_moe"), routed_experts=True, threads=1)
    (rollout,) = engine.generate_group(PROMPT, max_new_tokens=12, **SEEDED)
    with serving(engine) as served:
        npy = base64.b64decode(ask(served, routed_experts_prompt_start=2)["routed_experts"])
        params = {"sampling_seed": 5, "max_new_tokens": 12}
        answer = served.post(
            "/generate", input_ids=PROMPT, sampling_params=params, return_routed_experts=True
        )
    assert np.array_equal(np.load(io.BytesIO(npy)), rollout.routed_experts[2:])
    assert np.array_equal(
        int32(answer["meta_info"]["routed_experts"]), rollout.routed_experts.ravel()
    )


@pytest.mark.parametrize("replay", [False, True])
def test_slimes_request_gets_the_log_probabilities_that_it_recomputes(served, library, replay):
    shared = {"temperature": 0.7, "top_p": 0.8, "top_k": -1, "max_new_tokens": 8}
    (rollout,) = library.generate_group(PROMPT, seed=3, sampling_mask=True, **shared)
    params = shared | {"sampling_seed": 3, "stop": None, "stop_token_ids": None}
    params |= {"skip_special_tokens": False, "no_stop_trim": True}
    params |= {"spaces_between_special_tokens": False}
    params |= {"custom_params": {"return_top_p_token_ids": True}} if replay else {}
    answer = served.post("/generate", input_ids=PROMPT, sampling_params=params, return_logprob=True)
    meta = answer["meta_info"]
    logprobs, ids, _ = map(list, zip(*meta["output_token_logprobs"], strict=True))
    assert ids == answer["output_ids"] == rollout.token_ids
    assert logprobs == (rollout.logprobs if replay else rollout.tempered_logprobs)
    assert answer["text"] == library.tokenizer.decode(ids)
    assert meta["finish_reason"] == {"type": "length", "length": 8}
    assert (meta["prompt_tokens"], meta["completion_tokens"]) == (9, 8)
    if replay:
        kept = np.split(int32(meta["top_p_token_ids"]), int32(meta["top_p_token_offsets"])[1:-1])
        assert [each.tolist() for each in kept] == list(rollout.sampling_mask)


def test_sglangs_batches_stops_and_scores(served, library):
    params = {"regex": "abc,def", "stop": ",", "n": 2}
    outputs = served.post("/generate", text=["x", "y"], sampling_params=params)
    assert [output["text"] for output in outputs] == ["abc"] * 4
    assert outputs[0]["meta_info"]["finish_reason"] == {"type": "stop", "matched": ","}
    params = {"regex": "abc,def", "stop": ",", "no_stop_trim": True}
    assert served.post("/generate", text="x", sampling_params=params)["text"] == "abc,"

    scoring = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    answer = served.post(
        "/generate", input_ids=PROMPT, sampling_params={"max_new_tokens": 0}, **scoring
    )
    logprobs, ids, _ = map(list, zip(*answer["meta_info"]["input_token_logprobs"], strict=True))
    assert (logprobs, ids) == ([None, *library.score(PROMPT[:1], PROMPT[1:])], PROMPT)
    tops = [
        {i: value for value, i, _ in top} for top in answer["meta_info"]["input_top_logprobs"][1:]
    ]
    assert tops == library.score_top(PROMPT[:1], PROMPT[1:], 2) and answer["output_ids"] == []
    scoring |= {"logprob_start_len": 5, "sampling_params": {"max_new_tokens": 1}}
    scored = served.post("/generate", input_ids=PROMPT, **scoring)["meta_info"]
    assert [value for value, *_ in scored["input_token_logprobs"]] == logprobs[5:]


GROUP = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 2}
TENSOR = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1]]}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (TOKENS, {"token_ids": "text"}, "token_ids"),
        (TOKENS, {"token_ids": [1], "features": {"mm_hashes": {}}}, "features"),
        (TOKENS, {"token_ids": [1], "sampling_params": {"bad_words": ["a"]}}, "bad_words"),
        (TOKENS, {"token_ids": [1], "sampling_params": {"temprature": 1}}, "temprature"),
        (TOKENS, {"token_ids": [1], "sampling_params": {"logprobs": 2, "top_k": 3}}, "logprobs"),
        ("/generate", {}, "input_ids"),
        ("/generate", {"input_ids": [1], "lora_path": 1}, "lora_path"),
        ("/generate", {"input_ids": [1], "stream": True}, "stream"),
        ("/generate", {"input_ids": [1], "image_data": ["a.png"]}, "image_data"),
        ("/generate", {"input_ids": [1], "return_routed_experts": True}, "return_routed_experts"),
        ("/generate", {"input_ids": [1], "sampling_params": {"ebnf": "a"}}, "ebnf"),
        ("/generate", {"text": "a", "sampling_params": {"sampling_seed": "a"}}, "sampling_seed"),
        ("/pause?mode=later", {}, "mode"),
        ("/pause", {"mode": "keep"}, "mode"),
        ("/sleep?level=3", {}, "level"),
        ("/sleep?levle=2", {}, "levle"),
        ("/abort_request", {}, "rid"),
        ("/flush_cache", {"level": 1}, "level"),
        ("/flush_cache?timeout=1&level=1", {}, "level"),
        ("/v1/load_lora_adapter", {"lora_name": "a"}, "lora_path"),
        ("/load_lora_adapter_from_tensors", {}, "pickle"),
        ("/collective_rpc", {"method": "a"}, "/collective_rpc"),
        ("/update_weights_from_tensor", {}, "/update_weights_from_tensor"),
        ("/update_weights", {}, "weight_dir"),
        ("/update_weights", {"update_info": TENSOR | {"ipc_handles_pickled": "a"}}, "pickle"),
        ("/update_weights", {"update_info": TENSOR | {"dtype_names": ["load"]}}, "dtype_names"),
        ("/update_weights", {"update_info": TENSOR | {"shapes": [[-1]]}}, "shapes"),
        ("/update_weights", {"update_info": TENSOR | {"shapes": []}}, "names"),
        ("/update_weights_from_disk", {"model_path": ".", "load_format": "pt"}, "load_format"),
        ("/init_weights_update_group", GROUP | {"rank_offset": 2}, "rank_offset"),
        ("/init_weights_update_group", GROUP | {"backend": "mpi"}, "backend"),
        ("/init_weight_transfer_engine", {"init_info": GROUP}, "no GPU"),
    ],
)
def test_what_cannot_be_obeyed_is_named(server, path, body, named):
    assert named in server.refusal(path, **body)["message"]


def test_an_answer_whose_masks_are_too_large_keeps_the_rest(served, monkeypatch, caplog):
    whole = ask(served, top_p=0.99)
    monkeypatch.setattr(token_details, "MAX_MASK_IDS", 100)
    assert ask(served, top_p=0.99) == whole | {"sampling_mask": None} != whole
    assert "set top_k" in caplog.text
    params = {"max_new_tokens": 12, "top_p": 0.99, "ignore_eos": True}
    params["custom_params"] = {"return_top_p_token_ids": True}
    answer = served.post("/generate", input_ids=PROMPT, sampling_params=params)
    assert len(answer["output_ids"]) == 12 and "top_p_token_ids" not in answer["meta_info"]


def test_sglangs_text_ends_at_the_stop_that_ended_the_rollout(served):
    params = {"regex": "ab,c d e f g h i j k b z", "stop": ["b", ","], "min_new_tokens": 6}
    answer = served.post("/generate", text="x", sampling_params=params)
    assert answer["text"] == "ab,c d e f g h i j k "
    params["regex"] = "ab c d e f g h i j k, z"
    answer = served.post("/generate", text="x", sampling_params=params)
    assert answer["meta_info"]["finish_reason"]["matched"] == ","


@pytest.mark.parametrize(
    ("pause", "resume"),
    [("/pause", "/resume"), ("/pause_generation", "/continue_generation"), ("/sleep", "/wake_up")],
)
def test_an_aborting_pause_returns_what_there_is_and_holds_new_requests(
    served, policies, pause, resume
):
    with midway(served, lambda: ask(served)) as running:
        served.post(pause)
    choice = running.result()
    count = len(choice["token_ids"])
    assert choice["finish_reason"] == "abort" and 0 < count < 12
    assert choice["token_ids"] == policies[0].rollout.token_ids[:count]
    state = served.http.get("/is_paused").json() | served.http.get("/is_sleeping").json()
    assert state == {"is_paused": pause != "/sleep", "is_sleeping": pause == "/sleep"}
    late = in_background(serves, served, policies[0])
    wait_until(lambda: served.control._waiting == 1)
    served.post(resume)
    assert late.result()


def test_a_waiting_pause_lets_running_requests_finish(served, policies):
    with midway(
        served, lambda: serves(served, policies[0]), lambda: served.control.paused
    ) as running:
        served.post("/pause?mode=wait")
    assert served.control.paused and running.result()


def test_a_frozen_request_goes_on_under_the_new_weights(served, policies):
    with midway(served, lambda: ask(served)) as running:
        served.post("/pause?mode=keep&clear_cache=false")
    old = str(served.engine.version)
    served.post("/update_weights_from_disk", model_path=policies[1].folder, weight_version="next")
    assert not running.done()
    served.post("/resume")
    choice = running.result()
    cut = choice["weight_versions"][0]["end"]
    assert choice["weight_versions"] == [
        {"version": old, "start": 0, "end": cut},
        {"version": "next", "start": cut, "end": 12},
    ]
    prefix = policies[0].rollout.token_ids[:cut]
    (rest,) = policies[1].engine.generate_group(PROMPT, prefix=prefix, max_new_tokens=12, **SEEDED)
    assert choice["token_ids"] == prefix + rest.token_ids
    assert logprobs_of(choice)[cut:] == rest.logprobs
    assert served.http.get("/get_weight_version").json() == {"weight_version": "next"}


def test_slimes_abort_empties_the_server_without_pausing_it(served, policies):
    served.post("/pause_generation", mode="in_place")
    waiting = in_background(served.post, "/generate", input_ids=PROMPT, return_logprob=True)
    wait_until(lambda: served.control._waiting == 1)
    assert served.http.get("/v1/loads?include=core").json()["loads"][0]["num_total_reqs"] == 1
    served.post("/abort_request", abort_all=True)
    meta = waiting.result()["meta_info"]
    assert meta["finish_reason"]["type"] == "abort" and meta["output_token_logprobs"] == []
    served.post("/continue_generation")
    with midway(served, lambda: ask(served)) as running:
        assert served.post("/abort_requests")["aborted"] == 1
    assert running.result()["finish_reason"] == "abort" and serves(served, policies[0])
    for path in ("/flush_cache", "/health_generate", "/get_server_info"):
        assert served.http.get(path).status_code == 200


def test_deep_sleep_ends_only_after_an_update(served, policies):
    for path in ("/sleep", "/sleep?level=2", "/reset_prefix_cache", "/pause?mode=wait", "/resume"):
        served.post(path)
    assert "no weights" in served.refusal("/wake_up", 409)["message"]
    assert served.post("/wake_up?tags=weights")["status"] == "sleeping"
    served.post("/update_weights", weight_dir=policies[1].folder)
    assert served.post("/wake_up?tags=kv_cache")["status"] == "awake"
    assert serves(served, policies[1])
    served.post("/release_memory_occupation")
    assert served.engine.asleep
    served.post("/resume_memory_occupation")
    assert serves(served, policies[1])


def test_an_update_does_not_overtake_a_sleep_that_waits(served, policies):
    with midway(served, lambda: serves(served, policies[0])) as running:
        served.post("/pause?mode=keep")

    async def sleep_and_update():
        receiver = WeightReceiver(served.control, timeout=1)
        await asyncio.gather(served.control.sleep(2), receiver.load_folder(policies[1].folder))

    served.run(sleep_and_update())
    assert running.result()  # it was frozen, and has finished under the old weights
    served.post("/wake_up")
    served.post("/resume")
    assert serves(served, policies[1])


def test_a_bad_folder_leaves_the_old_weights(served, policies, tmp_path):
    def refusal(folder):
        return served.refusal("/update_weights", weight_dir=str(folder))["message"]

    for name in ("some-owner/some-model", "a" * 300, "~nobody-at-all/a"):
        assert "not a folder" in refusal(name)
    torch.save(policies[1].tensors, tmp_path / "pytorch_model.bin")
    assert "Pickled weights" in refusal(tmp_path)
    *most, (last, _) = policies[1].tensors.items()
    save_file(dict(most), file := tmp_path / "model.safetensors")
    assert last in refusal(tmp_path)
    file.write_bytes(file.read_bytes()[:-100])
    assert "damaged" in refusal(tmp_path)
    assert serves(served, policies[0])


def join(served, trainer, name=None, **more):
    group = GROUP | {"master_port": trainer.call("listen"), "backend": "gloo"} | more
    trainer.start("connect", name)
    if name is None:
        served.post("/init_weight_transfer_engine", init_info=group)
    else:
        port = str(group["master_port"])  # as AReaL sends it
        served.post("/init_weights_update_group", **group | {"master_port": port}, group_name=name)
    trainer.result()


def described(policy, names, dtypes_field):
    tensors = [policy.tensors[name] for name in names]
    dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
    return {"names": names, dtypes_field: dtypes, "shapes": [list(t.shape) for t in tensors]}


def send_bucket(served, trainer, policy, names, group="pp_0", packing="one_by_one", **more):
    trainer.start("send", group, policy.file, names, packing, 2**40)
    body = described(policy, names, "dtypes") | {"group_name": group} | more
    response = served.http.post("/update_weights_from_distributed", json=body)
    trainer.result()
    return response


PACKED = {"packed": True, "packed_buffer_size_bytes": 9250}


@pytest.mark.parametrize(
    ("packing", "at_init", "at_update"),
    [("one_by_one", {}, {}), ("chunked", PACKED, {}), ("concatenated", {}, PACKED)],
)
def test_vllms_transfer_takes_effect_at_its_finish(
    served, trainer, policies, packing, at_init, at_update
):
    join(served, trainer, **at_init)
    served.post("/start_weight_update", is_checkpoint_format=True)
    names = list(policies[1].tensors)
    for part in (names[:11], names[11:]):
        trainer.start("send", None, policies[1].file, part, packing, 9250)
        info = described(policies[1], part, "dtype_names") | at_update
        served.post("/update_weights", update_info=info)
        trainer.result()
        assert serves(served, policies[0])
    served.post("/finish_weight_update")
    assert serves(served, policies[1])
    served.refusal("/finish_weight_update", 409)


def test_the_trainers_vllm_version_chooses_the_packing(served, trainer, policies):
    with serving(served.engine) as unsure:
        error = unsure.refusal("/init_weight_transfer_engine", init_info=GROUP | PACKED)
    assert "--trainer-vllm-version" in error["message"]
    with serving(served.engine, trainer_vllm_version="0.34.0") as older:
        join(older, trainer, **PACKED)
        older.post("/start_weight_update")
        names = list(policies[1].tensors)
        trainer.start("send", None, policies[1].file, names, "concatenated", 9250)
        older.post("/update_weights", update_info=described(policies[1], names, "dtype_names"))
        trainer.result()
        older.post("/finish_weight_update")
    assert serves(served, policies[1])


def test_sglangs_buckets_are_one_update_over_several_groups(served, trainer, policies):
    new, names = policies[1], list(policies[1].tensors)
    join(served, trainer, "pp_0")
    join(served, trainer, "pp_1")
    served.post("/pause_generation")
    assert send_bucket(served, trainer, new, names[:9], weight_version="41").is_success
    flattened = {"packing": "concatenated", "load_format": "flattened_bucket"}
    assert send_bucket(served, trainer, new, names[9:], "pp_1", **flattened).is_success
    served.post("/continue_generation")
    assert serves(served, new)
    answer = served.post("/generate", input_ids=PROMPT, sampling_params={"max_new_tokens": 1})
    assert answer["meta_info"]["weight_version"] == "41"

    assert send_bucket(served, trainer, policies[0], names).is_success  # whole, so needs no pause
    assert serves(served, policies[0])
    served.post("/destroy_weights_update_group", group_name="pp_1")
    body = described(new, names, "dtypes") | {"group_name": "pp_1"}
    assert "pp_1" in served.refusal("/update_weights_from_distributed", 409, **body)["message"]


def test_an_update_that_is_not_whole_changes_nothing_and_keeps_the_group(served, trainer, policies):
    new, names = policies[1], list(policies[1].tensors)
    join(served, trainer, "pp_0")
    assert send_bucket(served, trainer, new, names[:9]).status_code == 400
    served.post("/pause_generation")
    assert send_bucket(served, trainer, new, names[:-1]).is_success
    assert names[-1] in served.refusal("/continue_generation")["message"]
    assert served.control.paused
    # The broadcasts after the bad tensor must still be taken, or the trainer would hang here.
    assert "twice" in send_bucket(served, trainer, new, [names[0], *names]).text
    served.refusal("/continue_generation")
    served.post("/continue_generation")
    assert serves(served, policies[0])
    assert send_bucket(served, trainer, new, names).is_success and serves(served, new)
    huge = {"names": ["a"], "dtypes": ["float32"], "shapes": [[2**30, 2**30]], "group_name": "pp_0"}
    assert "limit" in served.refusal("/update_weights_from_distributed", **huge)["message"]
    body = described(new, names, "dtypes") | {"group_name": "pp_0"}
    assert (
        "no weight group"
        in served.refusal("/update_weights_from_distributed", 409, **body)["message"]
    )


def test_a_trainer_that_stalls_or_dies_leaves_the_old_weights(served, trainer, policies):
    new, names = policies[1], list(policies[1].tensors)
    info = described(new, names, "dtype_names")

    def interrupted(server, interrupt):
        join(server, trainer)
        server.post("/start_weight_update")
        answer = in_background(server.refusal, "/update_weights", 409, update_info=info)
        trainer.call("send", None, new.file, names[:5])
        assert serves(server, policies[0])
        interrupt()
        assert "receiving weights failed" in answer.result()["message"]
        assert "old weights stay" in server.refusal("/finish_weight_update")["message"]
        assert serves(server, policies[0])

    with serving(served.engine, weight_timeout=3) as impatient:
        interrupted(impatient, lambda: None)
    interrupted(served, trainer.kill)
    served.post("/update_weights", weight_dir=new.folder)
    assert serves(served, new)


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the pickle was run",)


def test_nccls_id_is_read_without_unpickling():
    identity = bytes(range(128))
    store = {"broadcast_from/0/0": pickle.dumps(UniqueId.from_buffer_copy(identity))}
    assert read_unique_id(store) == identity
    with pytest.raises(ValueError, match="not an NCCL id"):
        read_unique_id({"broadcast_from/0/0": pickle.dumps(Trap())})
