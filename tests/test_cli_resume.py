"""FILE.partial and --resume give the output of a run that was never interrupted."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from lora_models import adapted
from tiny import make_model

from rollout_engine import RolloutEngine
from rollout_engine.cli.main import main

TESTS = Path(__file__).parent
PROMPTS = ["a", "b", "a", "c", "a", "b", "d", "a"]
# With so many stop ids, groups differ in length and finish out of order.
STOPS = list(range(0, 250, 12))
FLAGS = ["-n", 2, "--max-new-tokens", 20, "--max-running", 4, "--stop-token-ids", *STOPS]
OUT, PARTIAL = Path("out"), Path("out.partial")

# Runs the command, which gets a signal once `out.partial` has three groups.
SIGNALLED = """
import os, pathlib
from rollout_engine import RolloutEngine
from rollout_engine.cli.main import main

def step(engine, step=RolloutEngine.step):
    if pathlib.Path("out.partial").read_bytes().count(b"\\n") >= 3:
        os.kill(os.getpid(), {signal})
    return step(engine)
"""


@pytest.fixture
def argv(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_folder, "model")
    Path("p.csv").write_text("id,prompt\n" + "".join(f"0{i},{p}\n" for i, p in enumerate(PROMPTS)))
    return list(map(str, ["generate", "--model", "model", "--prompts", "p.csv", *FLAGS]))


@pytest.fixture
def run(argv, capsys):
    def run(*flags, out=OUT):
        capsys.readouterr()
        return main([*argv, "--out", str(out), *map(str, flags)]), capsys.readouterr().err

    return run


@pytest.fixture
def interrupt(run):
    def interrupt(*flags):
        exec(SIGNALLED.format(signal=int(signal.SIGINT)), namespace := {})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RolloutEngine, "step", namespace["step"])
            code, err = run(*flags)
        assert code == 130, err
        assert 3 <= len(groups(PARTIAL)) < len(PROMPTS)
        return err

    return interrupt


def groups(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def assert_as_if_uninterrupted(run, seed, *flags):
    assert not PARTIAL.exists()
    assert run("--seed", seed, *flags, out="whole")[0] == 0
    assert OUT.read_bytes() == Path("whole").read_bytes()


def test_ctrl_c_loses_no_finished_group(run, interrupt, engine):
    OUT.write_text("old")
    err = interrupt("--seed", 1)
    saved = len(groups(PARTIAL))
    assert f"{saved} of 8 groups are saved in out.partial; add --resume" in err
    assert OUT.read_text() == "old"

    code, err = run("--seed", 1, "--resume")
    assert code == 0
    assert f"{saved} prompts from the earlier run; {8 - saved} prompt" in err
    assert_as_if_uninterrupted(run, 1)
    whole = engine.generate_groups(PROMPTS, n=2, max_new_tokens=20, stop_token_ids=STOPS, seed=1)
    assert [[(r["index"], r["token_ids"]) for r in g["rollouts"]] for g in groups(OUT)] == [
        [(r.index, r.token_ids) for r in group] for group in whole
    ]


def test_kill_9_without_a_seed(argv, run):
    script = SIGNALLED.format(signal=int(signal.SIGKILL))
    script += f"RolloutEngine.step = step\nmain({[*argv, '--out', 'out']})"
    env = os.environ | {"PYTHONPATH": str(TESTS.parent)}
    assert subprocess.run([sys.executable, "-c", script], env=env).returncode == -signal.SIGKILL
    seed = groups(PARTIAL)[0]["seed"]
    assert run("--resume")[0] == 0
    assert_as_if_uninterrupted(run, seed)


@pytest.mark.parametrize("cut", [1, 40])
def test_a_line_that_was_cut_short(run, interrupt, cut):
    interrupt("--seed", 1)
    lines = PARTIAL.read_bytes().splitlines(keepends=True)
    PARTIAL.write_bytes(lines[0] + lines[1][:-cut])
    interrupt("--resume")  # which must not append to the stump
    assert run("--resume")[0] == 0
    assert_as_if_uninterrupted(run, 1)


def test_options_that_change_no_result_may_differ(run, interrupt):
    interrupt("--seed", 0, "--first-index", 5)
    os.rename("model", "moved")
    flags = ["--first-index", 5, "--model", "moved", "--format", "text"]
    assert run("--resume", *flags, "--max-running", 1, "--speculation", "off")[0] == 0
    assert_as_if_uninterrupted(run, 0, *flags)


def test_other_settings_are_refused(run, interrupt, trained):
    interrupt("--seed", 1)
    saved = PARTIAL.read_bytes()

    def refusal(*flags):
        code, err = run(*flags)
        assert (code, PARTIAL.read_bytes(), OUT.exists()) == (1, saved, False)
        return err

    assert "add --resume to go on with it, or delete" in refusal()
    assert "--seed was 1, and is now 2" in refusal("--resume", "--seed", 2)
    assert "-n was 2, and is now 3" in refusal("--resume", "-n", 3)
    assert "--top-p was its default, and is now 0.9" in refusal("--resume", "--top-p", 0.9)
    assert "--stop-token-ids was" in refusal("--resume", "--stop-token-ids", 1)
    assert "--dtype was float32" in refusal("--resume", "--dtype", "bfloat16")
    assert "--hf-overrides was" in refusal("--resume", "--hf-overrides", '{"rms_norm_eps": 0.1}')
    assert "other tokens" in refusal("--resume", "--system", "Be brief.")
    trained.save_pretrained("model")
    assert "another model" in refusal("--resume")
    Path("p.csv").write_text(Path("p.csv").read_text().replace("07", "7"))
    assert "another prompt file" in refusal("--resume")


def test_damaged_and_newer_files_are_refused(run, interrupt):
    interrupt("--seed", 1)
    first, second, *_ = PARTIAL.read_bytes().splitlines(keepends=True)
    for content, message in [
        (first + second[:50] + b"\n", "line 2 of out.partial is damaged"),
        (first + second.replace(b'"--seed": "1"', b'"--seed": "2"'), "line 2 of out.partial"),
        (b"my notes", "line 1 of out.partial"),
        (first.replace(b'"format_version": 1', b'"format_version": 2', 1), "format version 2"),
    ]:
        PARTIAL.write_bytes(content)
        code, err = run("--resume")
        assert (code, PARTIAL.read_bytes()) == (1, content)
        assert message in err


def test_resume_starts_a_run_but_never_replaces_a_finished_one(run):
    assert run("--resume")[0] == 0
    finished = OUT.read_bytes()
    code, err = run("--resume")
    assert (code, OUT.read_bytes(), PARTIAL.exists()) == (1, finished, False)
    assert "nothing to resume" in err
    assert "needs --out FILE" in run("--resume", out="-")[1]


def test_two_runs_do_not_share_a_file(run):
    with PARTIAL.open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "another run is writing out.partial" in run("--resume")[1]
    assert PARTIAL.exists()


def test_standard_output_keeps_the_order(argv, run, capsys):
    assert run("--seed", 1)[0] == 0
    assert main([*argv, "--seed", "1"]) == 0
    assert capsys.readouterr().out == OUT.read_text("utf-8")


def test_an_adapter_resumes_only_with_its_own_weights_and_its_bases(run, interrupt):
    def save_adapter(seed):
        model = adapted("llama", seed=seed)
        model.peft_config["default"].base_model_name_or_path = "model"
        model.save_pretrained("adapter", save_embedding_layers=False)

    flags = ("--model", "adapter")
    make_model().save_pretrained("model")
    save_adapter(seed=1)
    interrupt(*flags, "--seed", 1)
    save_adapter(seed=2)
    assert "another model" in run(*flags, "--resume")[1]
    save_adapter(seed=1)
    make_model(seed=5).save_pretrained("model")
    assert "another model" in run(*flags, "--resume")[1]
    make_model().save_pretrained("model")
    assert run(*flags, "--resume")[0] == 0
    assert_as_if_uninterrupted(run, 1, *flags)
    assert run("--seed", 1, out="base")[0] == 0
    assert Path("base").read_bytes() != OUT.read_bytes()
