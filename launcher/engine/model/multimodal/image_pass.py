"""Run the text model on a prefill chunk that has a picture's tokens.

The model is patched for that one pass, so text pays nothing for it, and the model's own code needs
no argument for embeddings or positions.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from launcher.engine.model.multimodal.tower import RopeSections, Traits
from launcher.engine.model.patching import patched
from launcher.engine.protocol.scheduler_output import ScheduledSeq
from launcher.memory.image_layouts import GridLayout


def split_at_images(chunk: ScheduledSeq) -> Iterator[ScheduledSeq]:
    """Divide a chunk into parts that each hold only text, or only one picture's tokens."""
    start = chunk.position
    end = start + len(chunk.tokens)
    edges = {edge for part in chunk.images for edge in (part.item.offset, part.item.end)}
    cuts = sorted({start, end, *(edge for edge in edges if start < edge < end)})
    for first, stop in pairwise(cuts):
        yield chunk._replace(
            tokens=chunk.tokens[first - start : stop - start],
            position=first,
            images=[part for part in chunk.images if part.item.offset <= first < part.item.end],
        )


@contextmanager
def with_images(
    model: nn.Module, traits: Traits, encodings: Mapping[bytes, mx.array], chunk: ScheduledSeq
) -> Iterator[mx.array]:
    """Patch `model` to see the pictures of `chunk`, and yield the token ids to run it on.

    An image token's id becomes 0, for the models that also embed ids in every layer.
    """
    token_ids = np.array(chunk.tokens, np.uint32)
    is_image = np.zeros(len(token_ids), bool)
    parts = []
    for item, first_row in chunk.images:
        span = slice(max(item.offset - chunk.position, 0), item.end - chunk.position)
        is_image[span] = token_ids[span] == traits.layout.image_token_id
        parts.append(encodings[item.pixels.hash][first_row : first_row + int(is_image[span].sum())])
    token_ids[is_image] = 0
    rows = mx.array(np.flatnonzero(is_image))
    features = mx.split(mx.concatenate(parts), 1 + traits.num_deepstack_layers, axis=-1)
    # If the chunk has only a picture's row break, it has no image token, and nothing to patch.
    modules = [_embedding_of(model), *model.layers][: len(features)] if rows.size else []

    with ExitStack() as patches:
        # A patch's class lives until the next garbage collection, and must not keep an encoding.
        patches.callback(features.clear)
        for depth, module in enumerate(modules):
            patches.enter_context(patched([module], partial(_with_features, rows, features, depth)))
        if traits.rope_sections:
            assert isinstance(traits.layout, GridLayout)
            positions = mx.array(_grid_positions(chunk, traits.layout.cell))
            ropes = [layer.self_attn.rope for layer in model.layers if "self_attn" in layer]
            patches.enter_context(patched(ropes, partial(_mrope, traits.rope_sections, positions)))
        yield mx.array(token_ids)


def _embedding_of(model: nn.Module) -> nn.Module:
    return getattr(model, "language_model", model).model.embed_tokens


def _with_features(
    rows: mx.array,
    features: list[mx.array],
    depth: int,
    call: Callable[..., mx.array],
    *args: Any,
    **kwargs: Any,
) -> mx.array:
    """Call a module. `features` replace the rows' embeddings at depth 0, and are added deeper."""
    output = call(*args, **kwargs)
    by_token = output.reshape(-1, output.shape[-1])
    own_features = features[depth].astype(output.dtype)
    by_token[rows] = by_token[rows] + own_features if depth else own_features
    return by_token.reshape(output.shape)


def _grid_positions(chunk: ScheduledSeq, cell: int) -> np.ndarray:
    """Return each token's rotary position in time, rows and columns, as `[3, tokens]`.

    Text advances on all three axes. A picture's tokens share one time, and the text after it starts
    one past the picture's largest position.
    """
    indices = np.arange(chunk.position, chunk.position + len(chunk.tokens), dtype=np.int32)
    positions = np.tile(indices + chunk.rope_shift, (3, 1))
    shift = chunk.rope_shift
    for item, _ in chunk.images:
        is_inside = (indices >= item.offset) & (indices < item.end)
        row, column = np.divmod(indices[is_inside] - item.offset, item.pixels.size.width // cell)
        positions[:, is_inside] = item.offset + shift + np.stack([0 * row, row, column])
        shift += max(item.pixels.size) // cell - item.length
        positions[:, indices >= item.end] = indices[indices >= item.end] + shift
    return positions


def _mrope(
    sections: RopeSections,
    positions: mx.array,
    call: Callable[..., mx.array],
    rope: nn.Module,
    heads: mx.array,
    offset: Any,
) -> mx.array:
    """Rotate by each axis with the model's own RoPE, and take each frequency from its axis."""
    is_packed = heads.shape[2] == 1
    by_token = heads if is_packed else heads.swapaxes(0, 2)
    by_time, by_row, by_column = (call(rope, by_token, offset=axis) for axis in positions)
    num_unrotated = heads.shape[-1] - rope.dims
    axes = mx.array(2 * sections.axes(rope.dims // 2) + [0] * num_unrotated)
    rotated = mx.where(axes == 0, by_time, mx.where(axes == 1, by_row, by_column))
    return rotated if is_packed else rotated.swapaxes(0, 2)
