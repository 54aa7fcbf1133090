"""Make Phi-3-small's block-sparse attention give one answer at any prefill chunk size.

mlx-lm adds the boolean causal mask to the scores, so a prompt's token sees later ones, and it lays
the blocks out from the end of the chunk. Only a pass of one token is right, and this equals that.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import phi3small

from launcher.engine.model.patching import patch


def fix_block_sparse_attention(model: nn.Module) -> None:
    """Patch a Phi-3-small model in place, and leave any other alone."""
    if not isinstance(model, phi3small.Model):
        return
    for block in model.layers:
        patch(block.self_attn, _attend, "_block_sparse_attention")
    # mlx-lm blanks these logits by index, which would write outside a smaller vocabulary.
    unused_tokens = model._dummy_tokenizer_ids.tolist()
    in_vocabulary = [token for token in unused_tokens if token < model.args.vocab_size]
    model._dummy_tokenizer_ids = mx.array(in_vocabulary, mx.int32)


def _attend(
    _original: Callable[..., mx.array],
    attention: Any,
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    scale: float,
    mask: Any,
) -> mx.array:
    """Attend to the latest blocks, and to every `vert_stride`th one, shifted by one for each head.

    The causal `mask` is made again here, from each token's own position.
    """
    num_keys = keys.shape[2]
    key_positions = mx.arange(num_keys)
    query_positions = mx.arange(num_keys - queries.shape[2], num_keys)[:, None]
    key_blocks = key_positions // attention.blocksparse_block_size
    query_blocks = query_positions // attention.blocksparse_block_size
    head_shifts = mx.arange(1, attention.n_heads + 1)[:, None, None]
    is_local = query_blocks - key_blocks < attention.blocksparse_num_local_blocks
    is_strided = (key_blocks + head_shifts) % attention.blocksparse_vert_stride == 0
    visible = (key_positions <= query_positions) & (is_local | is_strided)
    return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=visible)
