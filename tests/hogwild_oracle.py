"""Hogwild! from its description, on transformers' modules. It reads only the workers' tokens.

Keys are kept unrotated. For every query, its view is laid out and each key rotated to its place.
"""

import torch
from transformers.models.llama.modeling_llama import rotate_half


class Oracle:
    def __init__(self, model):
        self.model = model
        self.cached = [{} for _ in model.model.layers]  # by token: (key, value)
        self.tokens = 0

    def feed(self, writes):
        """Each write is (block, tokens, the blocks before it). Returns their last logits."""
        ids, rows, ends = [], [], []
        for block, tokens, _ in writes:
            block += range(self.tokens, self.tokens + len(tokens))
            self.tokens += len(tokens)
            ids += tokens
            ends.append(len(ids) - 1)
        for block, tokens, before in writes:
            view = [token for other in [*before, block] for token in other]
            rows += [view[: len(view) - back] for back in reversed(range(len(tokens)))]
        x = self.model.model.embed_tokens(torch.tensor(ids))
        for layer, cached in zip(self.model.model.layers, self.cached, strict=True):
            x = x + self.attend(layer.self_attn, cached, layer.input_layernorm(x), rows)
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(self.model.model.norm(x[ends]))

    def attend(self, module, cached, x, views):
        projections = module.q_proj, module.k_proj, module.v_proj
        q, k, v = (p(x).view(len(x), -1, module.head_dim) for p in projections)
        if hasattr(module, "q_norm"):
            q, k = module.q_norm(q), module.k_norm(k)
        cached.update((view[-1], pair) for view, *pair in zip(views, k, v, strict=True))
        outputs, config = [], self.model.config
        window = config.sliding_window if config.model_type == "mistral" else 10**9
        for query, view in zip(q, views, strict=True):
            keys, values = (
                torch.stack(side).repeat_interleave(len(query) // k.shape[1], dim=1)
                for side in zip(*map(cached.get, view), strict=True)
            )
            cos, sin = (
                t[0, :, None] for t in self.model.model.rotary_emb(x, torch.arange(len(view))[None])
            )
            keys, query = (
                keys * cos + rotate_half(keys) * sin,
                query * cos[-1] + rotate_half(query) * sin[-1],
            )
            weights = ((keys * query).sum(-1) * module.head_dim**-0.5)[-window:].softmax(0)
            outputs.append((weights[..., None] * values[-window:]).sum(0).flatten())
        return module.o_proj(torch.stack(outputs))


def oracle_logprobs(model, prompt, written, layout, texts, conclusion=()):
    """For each worker and then the conclusion, the log-probabilities of all ids at each token.

    No worker ends early, and `texts` are ids: labels and headers are short, and room is ample.
    """
    oracle, count = Oracle(model), len(written)
    common, others_header, own_header = [], [], []
    blocks, results = [[] for _ in written], [[] for _ in range(count + 1)]
    label = texts.get("label", [])
    pending, closing, since_nudge = [list(label) for _ in written], [None] * count, 0

    def draw(worker, logits):
        nonlocal since_nudge
        token = written[worker][len(results[worker])]
        results[worker].append(logits.log_softmax(-1))
        pending[worker], since_nudge = [token], since_nudge + 1
        if len(results[worker]) == len(written[worker]):
            closing[worker] = []
        elif token in texts["step_end_ids"]:
            closing[worker] = [] if layout == "contiguous" else list(label)
            if since_nudge >= texts.get("nudge_every", 256):
                closing[worker], since_nudge = closing[worker] + texts.get("nudge", []), 0

    def view(worker):
        others = [b for i, b in enumerate(blocks) if i != worker and layout != "interleaved"]
        return [common, others_header, *others, own_header]

    [logits] = oracle.feed([(common, prompt, [])])
    for worker in range(count if not label else 0):
        draw(worker, logits)
    if tokens := texts.get("others_header"):
        oracle.feed([(others_header, tokens, [common])])
    if tokens := texts.get("own_header"):
        oracle.feed([(own_header, tokens, [common, others_header])])
    while writing := [worker for worker in range(count) if pending[worker]]:
        rows = oracle.feed([(blocks[w], pending[w], view(w)) for w in writing])
        for worker, logits in zip(writing, rows, strict=True):
            pending[worker] = closing[worker] or []
            if closing[worker] is not None and layout != "contiguous":
                common += blocks[worker]
                blocks[worker] = []
            closing[worker] = None
            if not pending[worker] and len(results[worker]) < len(written[worker]):
                draw(worker, logits)
    last, tokens = [], texts.get("answer_suffix")
    for token in conclusion:
        [logits] = oracle.feed([(last, tokens, [common, others_header, *blocks])])
        results[count].append(logits.log_softmax(-1))
        tokens = [token]
    return [torch.stack(rows) for rows in results if rows]
