"""Hogwild! episodes against an independent oracle, and what the workers are told."""

import pytest
import torch
from hogwild_oracle import oracle_logprobs
from tiny import EOS, TOLERANCE, make_model, random_ids

from rollout_engine import Episode, PromptError, RolloutEngine
from rollout_engine.cli.hogwild import side_by_side
from rollout_engine.cli.main import main
from rollout_engine.kernels.quantised import FP8
from rollout_engine.methods.hogwild.script import EpisodeFormat
from rollout_engine.selftest import attention_checks
from rollout_engine.selftest.subject import Subject
from rollout_engine.training import episode_logprobs

LAYOUTS = ("contiguous", "interleaved", "combined")
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": {"rope_scaling": LLAMA3},
    "qwen3": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    "mistral": {"sliding_window": 33},
}
BARE = {"step_end_ids": list(range(45))}
WORDED = BARE | {"label": [7, 8], "others_header": [1, 2, 3], "own_header": [4, 5]}
WORDED |= {"nudge": [9, 10, 11], "nudge_every": 20, "answer_suffix": [12, 13]}
PROMPT = random_ids(21)


def of_tokens(logprobs, tokens):
    return logprobs[range(len(tokens)), tokens]


def text_of(episode, tokenizer):
    """All that was written to each block."""
    blocks = {}
    for write in (write for one in episode.passes for write in one.writes):
        blocks.setdefault(write.block, []).extend(write.tokens)
    return [tokenizer.decode(tokens) for _, tokens in sorted(blocks.items())]


@pytest.mark.parametrize("texts", [BARE, WORDED], ids=["bare", "worded"])
@pytest.mark.parametrize(("kind", "workers"), [("llama", 2), ("qwen3", 3), ("mistral", 1)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_log_probabilities_and_gradients_are_the_oracle_s(backend, layout, kind, workers, texts):
    model = make_model(kind, **MODELS[kind])
    episode = RolloutEngine.from_model(model, backend=backend).generate_hogwild(
        PROMPT, workers, layout=layout, max_new_tokens=20, answer_tokens=3, seed=0, **texts
    )
    assert [len(worker.token_ids) for worker in episode] == [20] * workers
    merges = sum(len(one.merged) for one in episode.passes)
    assert (merges > 0) == (layout != "contiguous" and (workers > 1 or texts is WORDED))

    rollouts = [*episode, *([episode.conclusion] if texts is WORDED else [])]
    written = [rollout.token_ids for rollout in rollouts]
    with torch.set_grad_enabled(backend == "reference"):
        rows = oracle_logprobs(model, PROMPT, written[:workers], layout, texts, *written[workers:])
    expected = list(map(of_tokens, rows, written))
    for rollout, theirs in zip(rollouts, expected, strict=True):
        assert (torch.tensor(rollout.raw_logprobs) - theirs).abs().max() < TOLERANCE
    if texts is WORDED:
        assert written[-1] == rows[-1].argmax(1).tolist()

    replayed, expected = episode_logprobs(model, episode), torch.stack(expected[:workers])
    assert (replayed - expected).abs().max() < TOLERANCE
    if backend == "reference":
        ours, theirs = (
            torch.autograd.grad(x.sum(), list(model.parameters())) for x in (replayed, expected)
        )
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, FP8])
def test_moved_keys(instruction_set, dtype):
    limit = {torch.float32: 2e-6, torch.bfloat16: 5e-3, torch.float16: 1e-3, FP8: 0.06}[dtype]
    assert attention_checks.moved_keys(Subject("cpu", "cpu"), dtype)["error"] < limit


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("length", [1, 16, 17, 40])
def test_one_worker_without_a_preamble_is_an_ordinary_rollout(engine, layout, length):
    keywords = {"max_new_tokens": 60, "seed": 3, "temperature": 0.8, "top_p": 0.9, "stop": "ab"}
    keywords |= {"repetition_penalty": 1.3, "min_new_tokens": 9, "top_logprobs": 2}
    keywords |= {"stop_token_ids": [5, 6, 7], "first_index": 4}
    prompt = random_ids(length)
    episode = engine.generate_hogwild(prompt, 1, layout=layout, preamble="", **BARE, **keywords)
    assert episode.rollouts == engine.generate_group(prompt, **keywords).rollouts
    assert (episode.prompt_ids, episode.answer, episode.conclusion) == (prompt, None, None)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_worker_s_token_changes_the_other_s_next_logits(engine, layout):
    """A stop id changes no draw, and takes that token out of what its worker writes."""
    keywords = {"layout": layout, "preamble": "", "max_new_tokens": 9, "seed": 0}
    whole = engine.generate_hogwild(PROMPT, **keywords)
    cut = engine.generate_hogwild(PROMPT, stop_token_ids=[whole[0].token_ids[4]], **keywords)
    assert (len(cut[0].token_ids), cut[0].finish_reason) == (5, "stop")
    assert cut[1].logprobs[:5] == whole[1].logprobs[:5]
    assert cut[1].logprobs[5] != whole[1].logprobs[5]
    alone = engine.generate_group(PROMPT, first_index=1, max_new_tokens=9, seed=0)[0]
    sees_nothing = whole[1].logprobs == pytest.approx(alone.logprobs, abs=TOLERANCE)
    assert sees_nothing == (layout == "interleaved")


@pytest.fixture(scope="module")
def roomy(tokenizer):
    model = make_model(eos_token_id=EOS, max_position_embeddings=2048)
    return RolloutEngine.from_model(model, tokenizer)


def test_the_default_words(roomy, tokenizer):
    chat = [{"role": "user", "content": "2+2?"}]
    keywords = {"max_new_tokens": 60, "ignore_eos": True, "seed": 0, "step_end_ids": range(9)}
    episode = roomy.generate_hogwild(chat, 3, nudge_every=50, **keywords)
    prompt, others, own, conclusion, *workers = text_of(episode, tokenizer)
    assert prompt.startswith("<|start|>user\n2+2?\n\nYou are one of 3 workers")
    assert prompt.endswith("\\boxed{}.<|end|><|start|>assistant\n") and chat[0]["content"] == "2+2?"
    assert "other workers" in others and "I am" in own and "Time is up" in conclusion
    assert [text[:19] for text in workers] == [f"\n\nWorker {n}, step 1:" for n in (1, 2, 3)]
    assert "step 2:" in "".join(workers) and 1 <= "".join(workers).count("(yes/no)") <= 3
    assert isinstance(episode, Episode) and len(episode.conclusion.token_ids) == 16
    assert all(
        worker.text == tokenizer.decode(worker.token_ids, skip_special_tokens=True)
        for worker in episode
    )


def test_the_caller_s_words(roomy, tokenizer):
    words = {"preamble": " {workers} {x}", "label": "<{worker}.{step}>", "others_header": ""}
    episode = roomy.generate_hogwild("Q", max_new_tokens=2, own_header=[], answer_tokens=0, **words)
    assert text_of(episode, tokenizer)[0] == "Q 2 {x}"
    assert [text[:5] for text in text_of(episode, tokenizer)[1:]] == ["<1.1>", "<2.1>"]


@pytest.mark.parametrize(
    ("text", "ends"),
    [
        ("so.\n\n", True),
        ("so? \n \n", True),
        ("so\n\n", False),
        ("so.\n", False),
        (".\n\na", False),
    ],
)
def test_a_step_ends_at_a_blank_line_after_a_sentence(tokenizer, text, ends):
    episode_format = EpisodeFormat(
        True, True, (), (), None, (), 1, frozenset(), None, (), tokenizer.decode
    )
    assert episode_format.ends_step(tokenizer(text)["input_ids"]) == ends


def test_an_answer_in_a_finished_step_ends_the_episode(roomy):
    keywords = {"max_new_tokens": 200, "ignore_eos": True, "seed": 0, **BARE}
    episode = roomy.generate_hogwild("Q", answer_pattern=r"([a-z])[A-Z]", **keywords)
    assert episode.answer.islower() and episode.conclusion is None
    assert all(worker.finish_reason == "stop" and len(worker.token_ids) < 200 for worker in episode)
    assert any(episode.answer in worker.text for worker in episode)

    late = roomy.generate_hogwild(
        "Q", answer_pattern="(?s)ANSWER.+", answer_suffix="ANSWER", **keywords
    )
    assert late.answer == "ANSWER" + late.conclusion.text and len(late.conclusion.token_ids) == 1


def test_an_empty_answer_before_another_worker_has_a_token(roomy):
    texts = {"preamble": "", "label": "Worker {worker}, step 1", "answer_pattern": "(?s).(x{9})?"}
    episode = roomy.generate_hogwild(
        "Q", 10, stop="zzz", step_end_ids=range(256), max_new_tokens=5, seed=0, **texts
    )
    assert (episode.answer, episode[-1].token_ids, episode[-1].text) == ("", [], "")


@pytest.mark.parametrize("limit", [None, 10**6])
def test_an_episode_ends_at_the_context(model, limit):
    episode = RolloutEngine.from_model(model).generate_hogwild(
        PROMPT, 3, max_new_tokens=limit, ignore_eos=True, seed=0, **WORDED
    )
    assert {worker.finish_reason for worker in episode} == {"length"}
    assert 220 < sum(len(write.tokens) for one in episode.passes for write in one.writes) < 256


def test_memory_grows_with_the_tokens_and_segments_stay_few(model):
    engine, peaks = RolloutEngine.from_model(make_model(max_position_embeddings=2048)), []
    episodes = engine.generate_episodes(
        [random_ids(500)],
        n=3,
        workers=8,
        max_new_tokens=50,
        seed=0,
        progress=lambda _: peaks.append(engine.stats().kv_tokens_in_use),
        **BARE,
    )[0]
    assert 500 + 3 * 8 * 49 <= max(peaks) <= 500 + 3 * (8 * 50 + 9 * 16)
    assert engine.stats().prefill_tokens < 520
    assert sum(len(one.merged) for one in episodes[0].passes) > 40
    assert max(len(write.view) for one in episodes[0].passes for write in one.writes) == 10


@pytest.mark.parametrize(
    ("keywords", "named"),
    [
        ({"workers": 0}, "workers"),
        ({"workers": 65}, "workers"),
        ({"layout": "mixed"}, "layout"),
        ({"labl": "x"}, "did you mean 'label'"),
        ({"label": 3}, "label"),
        ({"label": [999]}, "label"),
        ({"step_end_ids": [999]}, "step_end_ids"),
        ({"answer_pattern": "("}, "answer_pattern"),
        ({"n": 2}, "generate_episodes"),
        ({"prefix": [1]}, "prefix"),
        ({"lenience": 2}, "lenience"),
        ({"watch": 1}, "watch"),
        ({"temperature": -1}, "temperature"),
        ({"label": "x" * 130}, "context of 256"),
    ],
)
def test_bad_arguments(engine, keywords, named):
    with pytest.raises((ValueError, TypeError), match=named):
        engine.generate_hogwild("Q", **{"preamble": ""} | keywords)


def test_an_engine_that_is_too_small_says_so(model):
    with pytest.raises(PromptError, match="pool holds 128"):
        RolloutEngine.from_model(model, kv_cache_tokens=128).generate_hogwild(PROMPT)
    with pytest.raises(ValueError, match="max_step_tokens is 20"):
        RolloutEngine.from_model(model, max_step_tokens=20).generate_hogwild(PROMPT)
    with pytest.raises(ValueError, match="label: text needs a tokenizer"):
        RolloutEngine.from_model(model).generate_hogwild(PROMPT, label="x")


def test_the_replay_refuses_what_it_cannot_score(engine, model):
    with pytest.raises(TypeError, match="Episode"):
        episode_logprobs(model, engine.generate_group(PROMPT, max_new_tokens=1))
    episode = engine.generate_hogwild([257], preamble="", max_new_tokens=2)
    with pytest.raises(ValueError, match="vocabulary of 200"):
        episode_logprobs(make_model(vocab_size=200), episode)
    episode[0].token_ids.append(1)
    with pytest.raises(ValueError, match="did not draw"):
        episode_logprobs(model, episode)


def test_columns():
    assert side_by_side(["one two three four five", "a\x1b\n\nb"], 35) == [
        "worker 1         | worker 2",
        "---------------- | ----------------",
        "one two three    | a\\u001b",
        "four five        |",
        "                 | b",
    ]
    assert max(map(len, side_by_side(["word " * 9] * 7, 40))) <= 40


@pytest.mark.parametrize("terminal", [False, True])
def test_the_command(tiny_folder, capfd, monkeypatch, terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    flags = ["--workers", "3", "--preamble", "", "--max-new-tokens", "9", "--seed", "0"]
    assert main(["hogwild", "--model", str(tiny_folder), "--prompt", "Q", *flags]) == 0
    out, err = capfd.readouterr()
    assert "worker 3" in out.splitlines()[0] and "\x1b" not in out
    assert ("worker 3" in err) == terminal and "tokens/s" in err
    assert main(["hogwild", "--model", "nowhere", "--prompt", "Q", "--layout", "x"]) == 1
    assert "layout" in capfd.readouterr().err
