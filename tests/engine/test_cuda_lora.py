"""LoRA and DoRA adapters on top of the CUDA kernels, against mlx-lm."""

import pytest

from tests.engine.test_lora import assert_answers_as_mlx_lm, write_adapter
from tests.support.cuda import device  # noqa: F401
from tests.support.plans import plan_for, with_kernels

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("family", "kind"), [("dense", "lora"), ("dense", "dora"), ("moe", "lora")]
)
def test_an_adapter_under_the_cuda_kernels(tiny, tmp_path, family, kind):
    base = tiny(family, dtype="bfloat16", bits=4, hidden_size=128, head_dim=64)
    write_adapter(tmp_path, base, kind)
    plan = with_kernels(plan_for(base, {"model.adapter": str(tmp_path)}))
    *_, engine_info = assert_answers_as_mlx_lm(plan, base, tmp_path, 0.1)
    assert engine_info.settings["model.dtype"] == "bfloat16"
    assert engine_info.settings["fast.linear_kernels"]
    assert engine_info.settings["fast.fused_blocks"] == (family != "moe")  # replayed as one graph
    assert engine_info.settings["fast.paged_attention"]
