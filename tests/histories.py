"""The histories that the samplers' penalties read, from plain rows of tokens."""

import numpy as np

from rollout_engine.sampling.metadata import SeenTokens


def histories_of(draws, tokens, counted_share):
    """That share of the tokens before each draw comes as counts, and the rest one by one."""
    counted = ((draws["prompt_length"] + draws["position"]) * np.array(counted_share)).astype(int)
    rows = zip(draws["seen_row"].tolist(), draws["prompt_length"], counted.tolist(), strict=True)
    return {
        row: SeenTokens.of(np.array(tokens[row], np.int32), prompt_length, count)
        for row, prompt_length, count in rows
        if row < len(tokens)
    }
