"""Writes a checkpoint with random weights in the shape of Qwen3.5-0.8B, for `--model FOLDER`.

The peers on a CPU load only checkpoints, and llama.cpp converts only a tokenizer that it knows. So
the folder gets SmolLM2's. It is padded to the model's 248,320 ids, because the engine never samples
an id that the tokenizer lacks, and would otherwise have less work than its peers.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from bench import MODEL

SIZES = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000_000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.random_qwen3_5", description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = AutoConfig.for_model("qwen3_5_text", eos_token_id=tokenizer.eos_token_id, **SIZES)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).to(torch.bfloat16).save_pretrained(folder)
    # The converter's transformers cannot read what a newer one saves, so the files are copied.
    name = "tokenizer_config.json"
    shutil.copyfile(hf_hub_download(MODEL, name), folder / name)
    stored = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    stored["model"]["vocab"] |= {f"unused{i}": i for i in range(len(tokenizer), config.vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(stored))


if __name__ == "__main__":
    main()
