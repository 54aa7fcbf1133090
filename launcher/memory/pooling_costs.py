"""The working memory of a pooling model. Planning and admission both use these formulas."""

from dataclasses import dataclass

from launcher.hardware.machine import Platform
from launcher.memory.costs import LAYERS_IN_FLIGHT, MAX_CPU_HEAD_SIZE, RESERVED_SCORE_COPIES, Costs
from launcher.memory.model_spec import ModelSpec
from launcher.memory.pooling_spec import QUERY_BLOCK
from launcher.settings.schema import FastPathSettings
from launcher.settings.sizes import MIB

# A step's memory as a multiple of what one layer's modules output. The CPU kernels' buffers are all
# allocated before the layer runs, so they take more.
_OUTPUT_COPIES = 3
_CPU_OUTPUT_COPIES = 4
_MASK_BYTES = 12  # for each query and key: a window's distances, and the masks made from them


@dataclass(frozen=True)
class PoolingCosts(Costs):
    """The costs of a model that keeps no cache, and runs each text whole in one step."""

    @property
    def expects_fused_attention(self) -> bool:
        return self.score_bytes <= _MASK_BYTES

    def step_bytes(self, num_tokens: int, length: int) -> int:
        """Return the working memory of a step over texts that are padded to `length` tokens."""
        scores_bytes = min(length, QUERY_BLOCK) * self.score_bytes
        return self.fixed_bytes + num_tokens * (self.token_bytes + scores_bytes)

    def working_bytes(self, context: int, chunk: int, requests: int = 1) -> int:
        """Return the memory of the largest step: `chunk` tokens, or one text if that is longer.

        More requests need no more, since texts wait for their step outside the device.
        """
        return self.step_bytes(max(context, chunk), context)


def estimate_pooling_costs(
    model_spec: ModelSpec, backend: Platform, fast: FastPathSettings
) -> PoolingCosts:
    """Estimate a pooling model's costs from its spec, before anything is loaded or measured."""
    assert model_spec.pooling
    is_fused = model_spec.head_size in backend.fused_head_sizes and model_spec.dtype != "float32"
    is_fused |= bool(fast.cpu_kernels) and model_spec.head_size <= MAX_CPU_HEAD_SIZE
    score_bytes = (
        0 if is_fused else RESERVED_SCORE_COPIES * model_spec.heads * model_spec.item_bytes
    )
    dequantized_bytes = model_spec.dense_layer_bytes if fast.linear_kernels else 0
    # The pooler computes in float32, for which 16-bit weights are converted.
    dense_bytes = sum(
        4 * layer.in_features * layer.out_features for layer in model_spec.pooling.dense
    )
    num_copies = _CPU_OUTPUT_COPIES if fast.cpu_kernels else _OUTPUT_COPIES
    return PoolingCosts(
        model_spec,
        fixed_bytes=2 * MIB + dense_bytes + LAYERS_IN_FLIGHT * dequantized_bytes,
        token_bytes=num_copies * model_spec.token_bytes,
        score_bytes=score_bytes + _MASK_BYTES,
        context_bytes=0,
    )
