"""Small chat templates that behave as those of real models do, and helpers to apply them."""

from tiny import make_tokenizer
from tokenizers import processors

# Like Qwen3's: it skips roles that it does not know, content that is no string, and the reasoning
# of earlier turns.
TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "<|start|>{{ m.role }}\n"
    "{% if loop.last and m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{% if m.content is string %}{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}"
    "{% endfor %}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}(){% endif %}{{ opening }}{% endif %}"
)
# Like Llama 3.1's: it writes BOS itself, prints any content, and takes a tool's result as JSON.
BOS_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% if m.role == 'tool' %}{{ m.content | tojson }}{% else %}{{ m.content | trim }}{% endif %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool_call(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def schema(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": properties}}


def chat_tokenizer(template=TEMPLATE):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def bos_tokenizer():
    """The template and the tokenizer each add BOS."""
    tokenizer = chat_tokenizer(BOS_TEMPLATE)
    tokenizer.bos_token = "<|start|>"
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|start|> $A", special_tokens=[("<|start|>", tokenizer.bos_token_id)]
    )
    return tokenizer


def expected_ids(tokenizer, messages, **keywords):
    """As transformers gives them."""
    new_turn = not keywords.get("continue_final_message")
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=new_turn, return_dict=True, **keywords
    )["input_ids"]


def prompt_ids(engine, prompt, **keywords):
    return engine.generate_group(prompt, max_new_tokens=1, **keywords).prompt_ids
