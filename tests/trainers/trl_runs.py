"""Small runs of TRL's trainers."""

from tiny import EOS, make_model, make_tokenizer
from with_trl import make_trainer

MISMATCH = "sampling/sampling_logp_difference/max"


def tiny_trainer(folder, **changes):
    settings = {"prompts": 2, "max_steps": 3, "max_completion_length": 16, "learning_rate": 1e-3}
    model = make_model(eos_token_id=EOS, pad_token_id=EOS)
    return make_trainer(
        model, processing_class=make_tokenizer(), output_dir=str(folder), **settings | changes
    )


def small_trainer(folder, **changes):
    """SmolLM2, on the same prompt in every step."""
    settings = {"prompts": 1, "per_device_train_batch_size": 4, "num_generations": 4}
    settings |= {"max_steps": 2, "max_completion_length": 12}
    return make_trainer(output_dir=str(folder), **settings | changes)


def train(trainer):
    """Each logged metric, by step. The completions of each step are under "groups"."""
    steps, generation = [], trainer.vllm_generation
    generate = generation.generate

    def recording(**request):
        result = generate(**request)
        steps.append(generation.groups)
        return result

    generation.generate = recording
    trainer.train()
    logs = [log for log in trainer.state.log_history if "grad_norm" in log]
    return {name: [log[name] for log in logs] for name in logs[0]} | {"groups": steps}


def completions(groups):
    return {(*group.prompt_ids, *rollout.token_ids) for group in groups for rollout in group}
