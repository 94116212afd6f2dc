"""What the engine writes into an episode, unless the caller has other words."""

from dataclasses import replace

from rollout_engine.hogwild.options import HogwildOptions

_DEFAULTS = {
    "preamble": (
        "\n\nYou are one of {workers} workers who solve this together, all writing at the same "
        "time. Agree at once on who takes which part. Read what the others have written as you go, "
        "and never repeat their work. Write short steps, with a blank line after each. Whoever has "
        "the final answer gives it in \\boxed{}."
    ),
    "others_header": "\n\nWhat the other workers are writing:",
    "own_header": "\n\nWhat I am writing:",
    "label": "\n\nWorker {worker}, step {step}:",
    "nudge": " First, is another worker already doing this? (yes/no)",
    "answer_pattern": r"\\boxed\{((?:[^{}]|\{[^{}]*\})+)\}",
    "answer_suffix": "\n\nTime is up. From the work above, the final answer is \\boxed{",
}


def with_wording(options: HogwildOptions, has_tokenizer: bool) -> HogwildOptions:
    """Fills in every text that is None. An empty preamble, or no tokenizer, leaves them empty."""
    silent = options.preamble in ("", ()) or not has_tokenizer
    missing = {name: "" if silent else text for name, text in _DEFAULTS.items()}
    if options.workers == 1 or options.layout == "interleaved":  # nobody is seen at work
        missing |= {"others_header": "", "own_header": ""}
    texts = {name: text for name, text in missing.items() if getattr(options, name) is None}
    return replace(options, **texts)  # type: ignore[arg-type]


def fill(template: str, **numbers: int) -> str:
    """Unlike `str.format`, it leaves all other braces alone."""
    for name, number in numbers.items():
        template = template.replace(f"{{{name}}}", str(number))
    return template
