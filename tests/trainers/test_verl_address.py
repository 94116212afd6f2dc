"""A replica's HTTP address: who may reach it, and verl's generation server on it."""

import os
import subprocess
import sys
from unittest.mock import patch

import httpx
import pandas
import pytest
from isolation import require_isolation
from tiny import EOS, make_model, make_tokenizer

require_isolation()

from local_verl import OPTION, started  # noqa: E402

from rollout_engine import ArgumentError, RolloutEngine  # noqa: E402
from rollout_engine.server.settings import API_KEY_VARIABLE  # noqa: E402

CHATS = [[{"role": "user", "content": text}] for text in ("one", "two", "three")]
GENERATION_SERVER = """
import runpy, ray
from rollout_engine.distributed.ray_cluster import start_ray
start_ray("local", num_cpus=16, num_gpus=2)
ray.init = lambda **_: None
runpy.run_module("verl.trainer.main_generation_server", run_name="__main__", alter_sys=True)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    make_model(eos_token_id=EOS, pad_token_id=EOS).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def on_this_node(monkeypatch):
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.9")


def post(address, path="/v1/chat/completions", **headers):
    body = {"messages": CHATS[0], "max_tokens": 8, "temperature": 0}
    return httpx.post(f"http://{address}{path}", json=body, headers=headers, trust_env=False)


def test_verls_generation_server(folder, tmp_path):
    pandas.DataFrame({"prompt": CHATS}).to_parquet(prompts := tmp_path / "prompts.parquet")
    rollout = "name=rollout_engine tensor_model_parallel_size=1 dtype=float32 temperature=0 "
    rollout += "prompt_length=32 response_length=12"
    settings = [f"actor_rollout_ref.rollout.{setting}" for setting in rollout.split()]
    settings += [f"actor_rollout_ref.model.path={folder}", "trainer.n_gpus_per_node=2"]
    settings += ["+actor_rollout_ref.model.override_config.attn_implementation=eager"]
    settings += [f"data.train_files={prompts}", f"+data.output_path={tmp_path}/out.parquet"]
    run = subprocess.run(
        [sys.executable, "-c", GENERATION_SERVER, *settings],
        env=os.environ | {"VERL_PLATFORM": "cpu"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert run.returncode == 0, run.stderr[-6000:]
    groups = RolloutEngine.from_pretrained(folder).generate_groups(
        CHATS, max_new_tokens=12, temperature=0
    )
    responses = pandas.read_parquet(tmp_path / "out.parquet")["responses"]
    assert [list(each) for each in responses] == [[group[0].text] for group in groups]


def test_each_replica_has_a_loopback_address_that_serves_the_trainers_weights(folder):
    with started(folder, replicas=2) as run:
        assert [address.split(":")[0] for address in run.addresses] == ["127.0.0.1", "127.0.0.2"]
        run.send_weights(model := make_model(seed=1, eos_token_id=EOS), 1)
        engine = RolloutEngine.from_model(model, make_tokenizer())
        (rollout,) = engine.generate_group(CHATS[0], max_new_tokens=8, temperature=0)
        for address in run.addresses:
            assert post(address).json()["choices"][0]["message"]["content"] == rollout.text
            assert post(address, "/update_weights").status_code == 404


def test_the_nodes_address_needs_a_key_or_an_explicit_choice(folder, monkeypatch):
    with (
        pytest.raises(ArgumentError, match=API_KEY_VARIABLE),
        started(folder, f"{OPTION}http=node"),
    ):
        pass
    monkeypatch.setenv(API_KEY_VARIABLE, "a-key")
    with started(folder, f"{OPTION}http=node") as run:
        (address,) = run.addresses
        assert address.startswith("127.0.0.9:") and post(address).status_code == 401
        assert post(address, Authorization="Bearer a-key").is_success
    with started(folder, f"{OPTION}http=node_without_key") as run:
        assert post(run.addresses[0], Host="a-node").is_success


def test_training_needs_no_serve_extra(folder):
    without = dict.fromkeys(("fastapi", "rollout_engine.server.http_server"))
    with patch("rollout_engine.adapters.verl.address.find_spec", return_value=None):
        with started(folder, replicas=2) as run:
            assert len(run.step(1)) == 16 and all(":" not in name for name in run.addresses)
        with (
            patch.dict(sys.modules, without),
            pytest.raises(ArgumentError, match=r"rollout-engine\[serve\]"),
            started(folder, f"{OPTION}http=loopback"),
        ):
            pass
