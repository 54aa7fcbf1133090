"""A model that fits on neither node, with each budget measured from outside."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from launcher.settings.sizes import GIB, MIB
from launcher.tuning.monitor import Monitor
from tests.support.cluster import clustered, write_cluster
from tests.support.models import write_model
from tests.support.plans import MACHINE, plan_for

pytestmark = [pytest.mark.linux, pytest.mark.slow]

BUDGETS = (0.73, 0.48)
SHAPE = {"num_hidden_layers": 44, "hidden_size": 512, "intermediate_size": 1536, "head_dim": 64}
SHAPE |= {"num_attention_heads": 8, "num_key_value_heads": 4}


def test_530_mib_of_weights_on_two_budgets_that_cannot_hold_them_alone(tmp_path):
    model = write_model(tmp_path / "model", **SHAPE)
    alone = plan_for(model, {"memory.budget_gib": max(BUDGETS)})
    assert round(alone.fit.model_spec.weights_bytes / MIB, -1) == 530 and alone.model.shortfall
    with clustered(write_cluster(tmp_path, model, BUDGETS)) as cluster, ExitStack() as stack:
        ranks = [cluster.start(rank) for rank in range(2)]
        monitors = [stack.enter_context(Monitor(MACHINE, rank.process.pid)) for rank in ranks]
        cluster.wait_until_ready()
        cluster[0].http.timeout = 900  # without OpenBLAS, the long prompt alone takes minutes
        context = cluster[0].get("/v1/models").json()["data"][0]["max_model_len"]

        def ask(number):
            prompt = [number] * (12 if number else context - 4)
            return cluster[0].post(prompt=prompt, max_tokens=4, ignore_eos=True).status_code

        assert list(stack.enter_context(ThreadPoolExecutor(8)).map(ask, range(8))) == [200] * 8
        peaks = [monitor.take().footprint_bytes / GIB for monitor in monitors]
        print(f"context {context}, peaks of {peaks[0]:.3f} and {peaks[1]:.3f} GiB")
        for peak, budget in zip(peaks, BUDGETS, strict=True):
            assert 0 < peak <= budget
        assert sum(peaks) * GIB > alone.fit.model_spec.weights_bytes
