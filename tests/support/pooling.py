"""Run tiny embedding models and rerankers in the test's own process."""

from array import array
from pathlib import Path

import numpy as np

from launcher.engine.core.process_setup import prepare_process
from launcher.engine.protocol.config import EngineConfig
from launcher.engine.protocol.request import PoolingParams, Request
from launcher.hardware.gauge import Reading
from launcher.pooling_api import Embedder, Reranker
from tests.support.plans import plan_for


def embedder_for(folder, overrides=None):
    return Embedder(plan_for(folder, overrides))


def reranker_for(folder, overrides=None):
    return Reranker(plan_for(folder, {"model.task": "rerank", **(overrides or {})}))


def scores_of(reranker, query, documents, **options):
    """Return the documents' scores in the order in which they were given."""
    return [score for _, score in sorted(reranker.rerank(query, documents, **options))]


def start_pooling(plan, read=lambda: Reading(None, None)):
    """Start the plan's engine, and return it with its `EngineInfo`."""
    from launcher.engine.core.pooling_startup import start_pooling_engine

    config = EngineConfig.from_plan(plan)
    prepare_process(config)
    return start_pooling_engine(config, Path(plan.settings.model.name), read)


def pooling_request(request_id, lengths, group=None, dimensions=64):
    """Return a request for made-up texts. Each text's tokens depend only on its length."""
    tokens = array(
        "i", [7 + (length + index) % 200 for length in lengths for index in range(length)]
    )
    params = PoolingParams(array("i", lengths), dimensions)
    return Request(request_id, tokens, group=group, pooling=params)


def drain(engine):
    """Step until the engine is idle, and return the outputs in the order in which they came."""
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return outputs


def vectors_of(output, dimensions=64):
    assert not output.failure, output.failure
    return np.frombuffer(output.pooled, np.float32).reshape(-1, dimensions)
