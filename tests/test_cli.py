"""The command line, on the real engine, against the Python API."""

import dataclasses
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

import rollout_engine
from rollout_engine.cli.arguments import ENGINE, SAMPLING
from rollout_engine.cli.destination import Destination
from rollout_engine.cli.main import main
from rollout_engine.cli.prompt_files import read_prompts
from rollout_engine.cli.records import flag_entry
from rollout_engine.cli.render import json_line, text_block

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "rollout_engine.cli"]
PROMPTS = ["Café\u2028\x85\x1b[2J", [{"role": "user", "content": "Hi"}], [5, 6, 7]]


@pytest.fixture
def run(capsys):
    def run(*argv):
        capsys.readouterr()
        return main([str(arg) for arg in argv]), *capsys.readouterr()

    return run


@pytest.fixture
def generate(run, tiny_folder):
    common = ["generate", "--model", tiny_folder, "--max-new-tokens", 6, "--seed", 3]
    return lambda *argv: run(*common, *argv)


@pytest.fixture
def prompt_file(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS))
    return path


@pytest.fixture(scope="module")
def api(tiny_folder):
    with rollout_engine.RolloutEngine.from_pretrained(tiny_folder) as engine:
        yield lambda prompts, **more: engine.generate_groups(
            prompts, max_new_tokens=6, seed=3, **more
        )


def parse(output):
    return [json.loads(line) for line in output.splitlines()]


def without_pruner_fields(rollout):
    api_only = ("quality", "hidden_state", "routed_experts")
    return {k: v for k, v in vars(rollout).items() if k not in api_only}


def expected(prompts, groups):
    records = [
        {
            "format_version": 1,
            "prompt": prompt,
            "record": {},
            "prompt_ids": group.prompt_ids,
            "seed": group.seed,
            "rollouts": [without_pruner_fields(rollout) for rollout in group.rollouts],
        }
        for prompt, group in zip(prompts, groups, strict=True)
    ]
    return json.loads(json.dumps(records))


def test_output_equals_the_api(generate, api, prompt_file):
    code, out, err = generate("--prompts", prompt_file, "-n", 2)
    assert code == 0
    assert parse(out) == expected(PROMPTS, api(PROMPTS, n=2))
    assert "6/6 rollouts" in err
    assert err.splitlines()[-1].startswith("3 prompts, 6 rollouts")


def test_flags_reach_the_engine(generate, api):
    flags = "--temperature 0.7 --top-k 9 --top-logprobs 2 --stop a --stop b --stop-token-ids 8 9"
    _, out, _ = generate("--prompt", "Hi", "--chat", "--max-running", 1, *flags.split())
    keywords = {"temperature": 0.7, "top_k": 9, "top_logprobs": 2, "stop": ["a", "b"]}
    assert parse(out) == expected(["Hi"], api([PROMPTS[1]], stop_token_ids=[8, 9], **keywords))


def test_constraints_and_biases_reach_the_engine(generate, api):
    flags = ["--choice", "yes", "--choice", "no", "--logit-bias", '{"77": 1.5}', "--entropy"]
    _, out, _ = generate("--prompt", "Hi", *flags)
    keywords = {"choice": ["yes", "no"], "logit_bias": {77: 1.5}, "entropy": True}
    assert parse(out) == expected(["Hi"], api(["Hi"], **keywords))
    _, out, _ = generate("--prompt", "Hi", "--json-schema", '{"const": 7}')
    assert parse(out) == expected(["Hi"], api(["Hi"], choice=["7"]))


def test_flags_are_the_engines_names():
    for flags, config in (SAMPLING, "SamplingParams"), (ENGINE, "EngineConfig"):
        fields = dataclasses.fields(getattr(rollout_engine, config))
        assert set(flags) <= {field.name for field in fields}


def test_out_file(generate, api, prompt_file, tmp_path):
    path = tmp_path / "out.jsonl"
    code, out, err = generate("--prompts", prompt_file, "--out", path, "--quiet")
    assert (code, out) == (0, "")
    assert "rollouts" not in err
    assert parse(path.read_text("utf-8")) == expected(PROMPTS, api(PROMPTS))
    assert [entry.prompt for entry in read_prompts(str(path))] == PROMPTS


def test_text_format(generate, prompt_file):
    _, out, _ = generate("--prompts", prompt_file, "-n", 2, "--format", "text")
    assert (out.count("=== prompt"), out.count("\n--- rollout 1:")) == (3, 3)
    assert "    Café\\u2028\\u0085\\u001b[2J\n" in out
    assert "    user: Hi\n" in out


def test_rendering_without_text_or_finite_numbers(api):
    [group] = api(["Hi"])
    rollout = dataclasses.replace(group.rollouts[0], text=None, top_logprobs=[{1: float("-inf")}])
    group = dataclasses.replace(group, rollouts=[rollout])
    line = json_line(flag_entry("Hi"), group)
    assert json.loads(line)["rollouts"][0]["top_logprobs"] == [{"1": None}]
    assert str(rollout.token_ids) in text_block(line)


def test_a_refused_prompt_is_named_by_line(generate, prompt_file, tmp_path):
    prompt_file.write_text('"Hi"\n\n' + json.dumps([5] * 300))
    path = tmp_path / "out.jsonl"
    path.write_text("old")
    code, _, err = generate("--prompts", prompt_file, "--out", path)
    assert code == 1
    assert "prompts.jsonl: line 3: " in err.splitlines()[-1]
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("", 2, "--prompts"),
        ("--prompt Hi -n many", 2, "-n"),
        ("--prompt Hi --temperature nan", 1, "temperature"),
        ("--prompt Hi --threads -1", 1, "threads"),
        ("--prompt=", 1, "--prompt: the prompt is empty"),
        ("--prompts absent.txt", 1, "cannot read absent.txt"),
        ("--prompts .", 1, "cannot read ."),
        ("--prompts prompts.jsonl --column task", 1, "line 1: no 'task' column"),
        ("--prompts prompts.jsonl --out ./prompts.jsonl", 1, "is the prompt file"),
        ("--prompt Hi --out absent/out.jsonl", 1, "cannot write absent/out.jsonl"),
        ("--prompt Hi --out .", 1, "folder"),
    ],
)
def test_mistakes_are_found_before_the_model(run, prompt_file, monkeypatch, flags, code, message):
    monkeypatch.chdir(prompt_file.parent)
    status, out, err = run("generate", "--model", ".", *flags.split())
    assert (status, out, err.count("\n")) == (code, "", 1)
    assert message in err
    assert os.listdir() == ["prompts.jsonl"]


def test_a_folder_without_a_model(run, tmp_path):
    code, out, err = run("generate", "--model", tmp_path, "--prompt", "Hi")
    assert (code, out, err.count("\n")) == (1, "", 1)


def test_help_and_early_errors_skip_heavy_imports():
    script = """
import sys
from rollout_engine.cli.main import main
assert main(["generate", "--help"]) == 0
assert main(["generate", "--model", ".", "--prompts", "absent.txt"]) == 1
assert not {"torch", "transformers", "pyarrow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_info(run):
    facts = rollout_engine.system_info()
    assert json.loads(run("info", "--json")[1]) == facts
    lines = run("info")[1].splitlines()
    assert [line[max(map(len, facts)) + 2 :] for line in lines] == list(facts.values())


def test_ctrl_c(tiny_folder, tmp_path):
    flags = ["--prompt", "Hi", "-n", "1000", "--max-running", "1", "--ignore-eos"]
    argv = [*COMMAND, "generate", "--model", tiny_folder, "--out", tmp_path / "out", *flags]
    with subprocess.Popen(
        argv,
        cwd=ROOT,
        stderr=subprocess.PIPE,
        # A test run in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        err = b""
        while b"rollouts" not in err and (chunk := process.stderr.read1()):
            err += chunk
        process.send_signal(signal.SIGINT)
        err += process.stderr.read()
    assert process.returncode == 130
    assert b"Traceback" not in err
    assert not os.listdir(tmp_path)


def test_a_closed_pipe_is_quiet():
    source, sink = os.pipe()
    os.close(source)
    with open(sink, "wb") as pipe:
        done = subprocess.run([*COMMAND, "info"], cwd=ROOT, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_destination_keeps_links_and_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    Destination(str(link)).write(["new"])
    assert link.is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == ("new\n", 0o640)


def test_destination_survives_an_interrupted_write(tmp_path):
    def lines():
        yield "new"
        raise KeyboardInterrupt

    path = tmp_path / "out"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        Destination(str(path)).write(lines())
    assert (os.listdir(tmp_path), path.read_text()) == (["out"], "old")


def test_destination_streams(tmp_path, capsys):
    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        Destination(str(fifo)).write(["a"])
        assert reader.read() == b"a\n"
    Destination("/dev/stdout").write(["b"])
    assert capsys.readouterr().out == "b\n"
