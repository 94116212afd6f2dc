"""The tiny vision models of tests/pictures.py, saved as the published ones are."""

from pictures import make_picture_model, make_processor

IM_END = 262


def save_picture_model(folder, kind):
    processor = make_processor(kind)
    tokenizer = processor.tokenizer
    tokenizer.add_tokens("<|im_end|>", special_tokens=True)  # verl looks for it under Qwen
    tokenizer.eos_token = tokenizer.pad_token = "<|im_end|>"
    template = tokenizer.chat_template.replace("<|end|>", "<|im_end|>\n")
    tokenizer.chat_template = processor.chat_template = template
    model = make_picture_model(kind, vocab_size=len(tokenizer), eos_token_id=IM_END)
    model.bfloat16().float().save_pretrained(folder)  # OpenRLHF loads it in 16 bits
    processor.save_pretrained(folder)
    return folder
