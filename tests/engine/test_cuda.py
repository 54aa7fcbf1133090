"""Each CUDA fast path against the plain path: on the GPU if there is one, else in an emulator."""

import mlx.core as mx
import pytest

from launcher.engine.backends.cuda import paged
from launcher.engine.backends.cuda.blocks import is_fused
from launcher.engine.backends.cuda.install import fast_network
from launcher.engine.model.layers import examine
from launcher.engine.model.views import Layout
from launcher.settings.schema import Fast
from tests.support.cuda import device, error  # noqa: F401
from tests.support.models import BASE, FAMILIES, build_model


@pytest.mark.parametrize(("group", "size", "dtype"), [(3, 64, mx.bfloat16), (1, 128, mx.float16)])
def test_attention_over_rows_of_unequal_length(group, size, dtype):
    mx.random.seed(0)
    store, heads = paged.PagedKV(2, 2, size, dtype), 2
    pages, history = [[], [], []], [[], [], []]
    for own in pages:
        store.reserve(own, 512)
    for counts in ([254, 1, 37], [1, 1, 1], [5, 33, 1], [1, 1, 1]):
        pasts = [sum(k.shape[2] for k, _ in row) for row in history]
        layout = Layout(pasts, counts, packed=True)
        q, k, v = (
            mx.random.normal((sum(counts), n, 1, size)).astype(dtype)
            for n in (heads * group, heads, heads)
        )
        _, view = store.views(layout, pages)
        actual = layout.split(view.attend(q, k, v, 0.2, q.shape))
        for row, (query, *new) in enumerate(zip(*map(layout.split, (q, k, v)), strict=True)):
            history[row].append(new)
            held = [mx.concatenate(part, axis=2) for part in zip(*history[row], strict=True)]
            wide = [array.astype(mx.float32) for array in (query, *held)]
            expected = mx.fast.scaled_dot_product_attention(*wide, scale=0.2, mask="causal")
            assert error(actual[row], expected) < 0.01


def networks(family, bits, fast, **changes):
    config = {**BASE, **FAMILIES[family], "head_dim": 64, "vocab_size": 64, **changes}
    model, plain = (build_model(config, "bfloat16", bits)[0] for _ in range(2))
    anatomy = examine(model, None, None)
    return fast_network(model, anatomy, fast), plain


@pytest.mark.parametrize(
    ("family", "bits", "fast", "blocks"),
    [
        ("dense", 4, Fast(), True),
        ("dense", 4, Fast(compiled_decode=False), True),
        ("dense", 4, Fast(fused_blocks=False), False),
        ("dense", 4, Fast(fused_blocks=False, fused_projections=False), False),
        ("dense", 4, Fast(paged_attention=False), False),
        ("moe", 4, Fast(), True),
        ("sliding", 4, Fast(), False),
        ("hybrid", 4, Fast(), False),
    ],
)
def test_logits_of_whole_models(family, bits, fast, blocks):
    changes = {"num_experts_per_tok": 4} if family == "moe" else {}  # no routing to flip
    network, plain = networks(family, bits, fast, **changes)
    assert all(is_fused(layer) == blocks for layer in network.model.layers)
    assert (network.paged is not None) == fast.paged_attention
    prompts = [[(7 * n + row) % 64 for n in range(length)] for row, length in enumerate((30, 4))]
    states = [network.new_state() for _ in prompts]
    for state in states:
        network.reserve(state, 256)
    network.prefill([(state, tokens[:-1]) for state, tokens in zip(states, prompts, strict=True)])
    states.append(network.fork(states[0], 29, 256))
    prompts.append([*prompts[0][:-1], 5])
    logits, _ = network.decode(states, mx.array([tokens[-1] for tokens in prompts]))
    mx.eval(logits)
    mx.disable_compile()
    with mx.stream(mx.cpu):
        narrow = mx.stack([plain(mx.array([tokens]))[0, -1] for tokens in prompts])
        plain.set_dtype(mx.float32)
        exact = mx.stack([plain(mx.array([tokens]))[0, -1] for tokens in prompts])
        # As close to float32 as the plain path in bfloat16 is, within a factor.
        assert error(logits, exact) < min(1.5 * error(narrow, exact), 0.06)


def test_a_block_that_only_looks_plain_is_left_alone():
    granite = {
        "model_type": "granite",
        "hidden_size": 256,
        "residual_multiplier": 0.5,
        **dict.fromkeys(("logits_scaling", "attention_multiplier", "embedding_multiplier"), 1.0),
        **dict.fromkeys(("attention_bias", "mlp_bias"), False),
    }
    network, _ = networks("dense", 4, Fast(), **granite)
    assert network.paged
    assert not any(is_fused(layer) for layer in network.model.layers)
