"""Real models from the hub give the values that their publishers print."""

import numpy as np
import pytest

from tests.support.pooling import embedder_for, reranker_for, scores_of

pytestmark = pytest.mark.e2e

SHORT_STEPS = {"batch.prefill_step": 32}  # start-up profiles one step, which takes seconds here
SENTENCES = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]


def test_minilm_gives_the_similarities_in_sentence_transformers_readme(download):
    vectors = embedder_for(download("sentence-transformers/all-MiniLM-L6-v2"), SHORT_STEPS).embed(
        SENTENCES
    )
    similarities = (vectors @ vectors.T)[np.triu_indices(3, 1)]
    assert similarities == pytest.approx([0.6660, 0.1046, 0.1411], abs=1e-4)


def test_e5_gives_what_sentence_transformers_gives(download):
    embedder = embedder_for(download("intfloat/e5-small-v2"), SHORT_STEPS)
    vectors = embedder.embed([f"query: {sentence}" for sentence in SENTENCES])
    # The first three numbers of each vector, from sentence-transformers 6.3.0 on a CPU.
    expected = [-0.05568, 0.01306, 0.05922, -0.03097, -0.00475, 0.03615, -0.02101, 0.09265, 0.04433]
    assert vectors[:, :3].ravel() == pytest.approx(expected, abs=1e-4)


def test_ms_marco_gives_the_scores_on_its_model_card(download):
    documents = [
        "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square "
        "kilometers.",
        "Berlin is well known for its museums.",
    ]
    folder = download("cross-encoder/ms-marco-MiniLM-L6-v2")
    reranker = reranker_for(folder, {"model.task": "auto", **SHORT_STEPS})
    scores = scores_of(reranker, "How many people live in Berlin?", documents)
    assert scores == pytest.approx([8.607138, -4.320078], abs=1e-3)
