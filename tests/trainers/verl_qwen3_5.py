"""A tiny Qwen3.5 with a vision tower, saved as the published ones are."""

from published import make_vision_model
from tiny import make_tokenizer

IM_END, IMAGE_PAD = 258, 259


def save_qwen3_5(folder, kind="qwen3_5", **sizes):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<|im_end|>", "<|image_pad|>"], special_tokens=True)
    tokenizer.eos_token = "<|im_end|>"  # verl looks for this token in Qwen's templates
    tokenizer.chat_template = tokenizer.chat_template.replace("<|end|>", "<|im_end|>")
    model = make_vision_model(kind, vocab_size=len(tokenizer), eos_token_id=IM_END, **sizes)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model
