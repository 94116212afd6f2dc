"""lm-eval's `local-completions` against our server equals its `hf` back end."""

import json
import os

os.environ["HF_DATASETS_OFFLINE"] = "1"  # before datasets is imported; the tasks are local files

import lm_eval
import pytest
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager
from serving import serving
from tiny import SMOLLM2

from rollout_engine import RolloutEngine

FACTS = [
    ("What is the capital of France?", ["Paris", "Rome", "a kind of cheese"]),
    ("What is 2 + 2?", ["4", "5", "22"]),
    ("Which planet do we live on?", ["Earth", "Mars", "Zürich"]),
    ("What colour is grass?", ["Green", "Red", "日本"]),
    ("What do bees make?", ["Honey", "Milk", "Steel"]),
    ("What is the opposite of hot?", ["Cold", "Tall", "Loud"]),
]
QUESTION = {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_target": "{{choices[0]}}"}
TASKS = {
    "choose": QUESTION
    | {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "generate": QUESTION
    | {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 12, "do_sample": False},
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{question}} {{choices[0]}}",
    },
}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    """Gives each task's responses, document by document."""
    folder = tmp_path_factory.mktemp("tasks")
    rows = (json.dumps({"question": question, "choices": choices}) for question, choices in FACTS)
    (folder / "facts.jsonl").write_text("\n".join(rows))
    files = {
        "data_files": {"test": str(folder / "facts.jsonl")},
        "cache_dir": str(folder / "cache"),
    }
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task))
    tasks = TaskManager(include_path=str(folder), include_defaults=False)

    def evaluate(model):
        results = lm_eval.simple_evaluate(
            model, tasks=[*TASKS], task_manager=tasks, bootstrap_iters=0
        )
        return {
            name: [response for sample in samples for response in sample["filtered_resps"]]
            for name, samples in results["samples"].items()
        }

    return evaluate


@pytest.fixture(scope="module")
def expected(evaluate):
    return evaluate(HFLM(SMOLLM2, dtype="float32", device="cpu"))


@pytest.fixture(scope="module")
def url():
    with (
        RolloutEngine.from_pretrained(SMOLLM2) as engine,
        serving(engine, served_model_name=SMOLLM2) as served,
    ):
        yield f"{served.url}/v1/completions"


@pytest.mark.parametrize(
    "options",
    [
        {"tokenizer_backend": "huggingface", "batch_size": 4},
        {"tokenizer_backend": "remote", "num_concurrent": 4},
    ],
)
def test_local_completions_equals_hf(evaluate, expected, url, options):
    ours = evaluate(LocalCompletionsAPI(base_url=url, model=SMOLLM2, **options))

    scores, greedy = zip(*ours["choose"], strict=True)
    expected_scores, expected_greedy = zip(*expected["choose"], strict=True)
    assert scores == pytest.approx(expected_scores, abs=1e-3)
    assert greedy == expected_greedy and len(set(greedy)) == 2
    assert ours["generate"] == expected["generate"] and any(ours["generate"])
    assert ours["perplexity"] == pytest.approx(expected["perplexity"], abs=1e-3)
