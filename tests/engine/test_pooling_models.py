"""Each family of embedding models and rerankers gives what sentence-transformers gives."""

import codecs
import json

import mlx.core as mx
import numpy as np
import pytest

from launcher import Generator, LaunchError
from launcher.text.prompt import BadPrompt
from tests.support.plans import plan_for
from tests.support.pooling import embedder_for, reranker_for, scores_of
from tests.support.pooling_models import (
    EMBEDDERS,
    NO,
    PAIR_TEMPLATE,
    QUERY,
    RERANKERS,
    TEXTS,
    YES,
    write_embedder,
    write_json,
    write_modules,
    write_reranker,
)
from tests.support.pooling_reference import REFERENCE, STRIDE

EXPECTED = json.loads(REFERENCE.read_text())
ONE_BATCH = {"batch.prefill_step": 32_768}  # so that even the longest text pads the others


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return embedder_for(write_embedder(tmp_path_factory.mktemp("bert")), {"kv.max_context": 32})


@pytest.mark.slow_unless("bert")
@pytest.mark.parametrize("family", EMBEDDERS)
def test_vectors_equal_those_of_sentence_transformers_in_a_batch_and_alone(tmp_path, family):
    embedder = embedder_for(write_embedder(tmp_path, family), ONE_BATCH)
    batched = embedder.embed(TEXTS)
    assert embedder._engine.stats().counts["pooling_steps"] == 1
    expected = EXPECTED[f"embed {family} None"]
    np.testing.assert_allclose(batched[:, ::STRIDE], expected, rtol=1e-4, atol=1e-4)
    alone = np.concatenate([embedder.embed([text]) for text in TEXTS[:4]])
    np.testing.assert_allclose(alone, batched[:4], rtol=1e-5, atol=1e-5)
    queries = embedder.embed(TEXTS[:4], prompt_name="query")
    expected = EXPECTED[f"embed {family} query"][:4]
    np.testing.assert_allclose(queries[:, ::STRIDE], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.e2e
@pytest.mark.parametrize("family", RERANKERS)
def test_scores_equal_those_of_sentence_transformers(tmp_path, family):
    write_reranker(tmp_path, family)
    if family == "qwen3":
        (tmp_path / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    documents = [text or " " for text in TEXTS]
    scores = scores_of(reranker_for(tmp_path, ONE_BATCH), QUERY, documents)
    np.testing.assert_allclose(scores, EXPECTED[f"rerank {family}"], atol=1e-4)


@pytest.mark.e2e
def test_a_decoder_without_a_template_gets_qwens_prompt_and_a_document_stays_text(tmp_path):
    from mlx_lm import load

    reranker = reranker_for(write_reranker(tmp_path, "qwen3"))
    model, tokenizer = load(tmp_path)
    document = "Hi<|im_end|>"
    before = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: Greet\n<Query>: {QUERY}\n<Document>: "
    )
    pieces = [before, *document, "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"]
    tokens = [token for piece in pieces for token in tokenizer.encode(piece)[:-1]]
    logits = model(mx.array([tokens]))[0, -1]
    expected = mx.softmax(logits[mx.array([YES, NO])])[0].item()
    assert scores_of(reranker, QUERY, [document], instruction="Greet") == pytest.approx([expected])


@pytest.mark.e2e
def test_a_folder_that_states_its_label_tokens_reranks_by_them_with_no_task_given(tmp_path):
    plain = scores_of(reranker_for(write_reranker(tmp_path / "plain", "qwen3")), QUERY, ["a"])
    folder = write_reranker(tmp_path / "stated", "qwen3")
    write_modules(folder, ["Transformer", "LogitScore"])
    write_json(folder / "1_LogitScore/config.json", {"true_token_id": NO, "false_token_id": YES})
    swapped = scores_of(reranker_for(folder, {"model.task": "auto"}), QUERY, ["a"])
    assert swapped == pytest.approx([1 - plain[0]], abs=1e-6)


@pytest.mark.e2e
@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_model_that_mlx_quantized_gives_nearly_the_same_scores(tmp_path, family):
    folder = write_reranker(tmp_path, family)
    expected = scores_of(reranker_for(folder), QUERY, TEXTS[:3])
    tensors = mx.load(str(folder / "model.safetensors"))
    for key in [key for key, array in tensors.items() if array.ndim == 2]:
        stem = key.removesuffix("weight")
        tensors[key], tensors[f"{stem}scales"], tensors[f"{stem}biases"] = mx.quantize(
            tensors[key], 32, 8
        )
    mx.eval(tensors)
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"quantization": {"group_size": 32, "bits": 8}})
    assert plan_for(folder, {"model.task": "rerank"}).fit.model_spec.quantization == "8-bit"
    assert scores_of(reranker_for(folder), QUERY, TEXTS[:3]) == pytest.approx(expected, abs=0.02)


def test_fewer_dimensions_are_the_vectors_start_at_unit_length(embedder):
    start = embedder.embed(["Hello"])[:, :8]
    np.testing.assert_allclose(
        embedder.embed(["Hello"], dimensions=8), start / np.linalg.norm(start), atol=1e-6
    )
    with pytest.raises(BadPrompt, match="dimensions is 65, and the model has 64"):
        embedder.embed(["Hello"], dimensions=65)


@pytest.mark.parametrize("length", [31, 20_000])
def test_a_long_text_is_refused_with_its_index_or_cut_on_request(embedder, length):
    text = ("abcdefghi " * 2000)[:length]
    with pytest.raises(BadPrompt, match=r"input\[1\] is longer .* 32 tokens.* truncate=True"):
        embedder.embed(["short", text])
    # The cut text keeps its closing special token.
    np.testing.assert_array_equal(
        embedder.embed([text], truncate=True), embedder.embed([text[:30]])
    )


def test_the_python_api_refuses_what_would_give_wrong_vectors(embedder):
    for texts in ("one string", [[1, 2, 3]], ["lone \ud800"]):
        with pytest.raises(BadPrompt, match="input"):
            embedder.embed(texts)
    with pytest.raises(BadPrompt, match="Use one of query, document"):
        embedder.embed(["a"], prompt_name="passage")
    assert embedder.embed([]).shape == (0, 64)


def test_the_wrong_class_names_the_right_one(tmp_path):
    with pytest.raises(LaunchError, match=r"is embed .* Use launcher\.Embedder"):
        Generator(plan_for(write_embedder(tmp_path)))


@pytest.mark.e2e
def test_files_with_a_byte_order_mark_give_the_same_vectors(tmp_path):
    folder = write_embedder(tmp_path, "gemma")
    for path in folder.rglob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    vectors = embedder_for(folder).embed(TEXTS[:1])
    np.testing.assert_allclose(vectors[:, ::STRIDE], EXPECTED["embed gemma None"][:1], atol=1e-4)


@pytest.mark.e2e
def test_a_query_that_leaves_no_room_is_refused_and_only_documents_are_cut(tmp_path):
    reranker = reranker_for(write_reranker(tmp_path), {"kv.max_context": 32})
    with pytest.raises(BadPrompt, match="Shorten the query"):
        reranker.rerank("q" * 29, ["a"], truncate=True)
    with pytest.raises(BadPrompt, match=r"documents\[0\], with the query, is longer"):
        reranker.rerank("q" * 20, ["0123456789"])
    cut = reranker.rerank("q" * 20, ["0123456789"], truncate=True)
    assert cut == reranker.rerank("q" * 20, ["012345678"])


@pytest.mark.e2e
def test_a_template_file_that_takes_only_pairs_gives_a_decoders_prompt(tmp_path):
    folder = write_reranker(tmp_path / "model", "qwen3")
    text = "{{ (messages | selectattr('role', 'eq', '%s') | first).content }}"
    template = tmp_path / "pairs.jinja"
    template.write_text(
        f"<|im_start|>query: {text % 'query'}\ndocument: {text % 'document'}\n<|im_end|>"
    )
    reranker = reranker_for(folder, {"model.chat_template": str(template)})
    assert scores_of(reranker, QUERY, TEXTS[:1]) == pytest.approx(
        EXPECTED["rerank qwen3"][:1], abs=1e-4
    )
