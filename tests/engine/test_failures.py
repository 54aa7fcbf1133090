"""A request that fails in the model fails alone, and leaves the engine as it was."""

import mlx.core as mx
import pytest

from launcher.engine.protocol.request import Request, SamplingParams
from launcher.engine.scheduling import spec_decode
from tests.engine.test_parity import ask, assert_same, prompt
from tests.support.models import write_model
from tests.support.plans import engine_for, rows_of, run, tokens_of, watch

REQUESTS = [Request(n, [n + 1] * 40, 30) for n in range(3)]


def with_nan_token(folder, family="dense"):
    """Write a model whose embedding of token 255 is NaN, and which never predicts it."""
    path = str(write_model(folder, family) / "model.safetensors")
    weights = mx.load(path)
    table = next(name for name in weights if name.endswith(("tokens.weight", "embeddings.weight")))
    weights[table][255] = float("nan")
    weights[next(name for name in weights if "lm_head" in name)][255] = 0
    mx.eval(weights)
    mx.save_safetensors(path, weights)
    return folder


def failing(engine, when):
    """Make every forward pass raise if `when` is true of its scheduled sequences."""
    forward = engine.executor.runner.forward

    def poisoned(batch, input_ids):
        if when(batch):
            raise ValueError("poison")
        return forward(batch, input_ids)

    engine.executor.runner.forward = poisoned


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_an_error_fails_its_own_request_and_the_others_batch_again(tiny, family, recovery):
    engine = engine_for(tiny(family))
    expected = run(engine, REQUESTS)
    failing(engine, lambda batch: any(list(seq.tokens[:9]) == [255] * 9 for seq in batch))
    steps = watch(engine)
    outputs = run(engine, [*REQUESTS, Request(7, [255] * 20, 5)], every=2)
    assert [output.failure.code for output in outputs.pop(7)] == ["engine_error"]
    assert list(map(tokens_of, outputs.values())) == list(map(tokens_of, expected.values()))
    assert len(rows_of(steps[20])) == 3


def test_requests_that_fail_only_together_all_finish_and_are_counted(tiny, recovery):
    engine = engine_for(tiny())
    expected = run(engine, REQUESTS)
    failing(engine, lambda batch: len(batch) > 2)
    outputs = run(engine, REQUESTS)
    assert list(map(tokens_of, outputs.values())) == list(map(tokens_of, expected.values()))
    assert engine.stats().counts["failed_steps"] >= 1


def test_a_recovered_step_fails_a_test_that_did_not_ask_for_it(tiny):
    engine = engine_for(tiny())
    failing(engine, lambda batch: len(batch) > 2)
    with pytest.raises(pytest.fail.Exception, match="poison"):
        run(engine, REQUESTS)


@pytest.mark.parametrize("method", ["schedule", "update_from_output"])
def test_a_fault_in_the_scheduler_is_not_recovered_from(tiny, recovery, monkeypatch, method):
    def broken(*arguments):
        raise KeyError("a lost block")

    engine = engine_for(tiny())
    monkeypatch.setattr(engine.scheduler, method, broken)
    with pytest.raises(KeyError, match="a lost block"):
        run(engine, REQUESTS)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "options", [SamplingParams(), SamplingParams(temperature=1, top_p=0.9, logprobs=2)]
)
def test_weights_that_give_nan_fail_the_requests_that_meet_them(tmp_path, overlap, options):
    engine = engine_for(with_nan_token(tmp_path))
    engine.overlap = overlap
    outputs = run(engine, [Request(0, [1, 255, 2], 5, options), Request(1, [1, 2], 1, options)])
    (failed,), (served,) = outputs.values()
    assert failed.failure.code == "engine_error" and "NaN" in failed.failure.message
    assert served.finish == "length"
    assert engine.stats().reserved_bytes == 0


@pytest.mark.slow_unless("hybrid")
@pytest.mark.parametrize("family", ["dense", "sinks", "hybrid", "mamba2", "mla"])
def test_a_nan_from_a_rejected_draft_token_changes_no_answer(tmp_path, monkeypatch, caplog, family):
    """The first of two requests drafts the bad token. The next two have the same first tokens."""
    model = with_nan_token(tmp_path, family)
    monkeypatch.setattr(
        spec_decode, "propose_ngram", lambda tokens, _: [7, 255] if tokens[0] == 1 else [7]
    )
    engine = engine_for(model, {"model.lookup_tokens": 2})
    prompts = [(number + 1, *(token % 250 for token in prompt(40))) for number in range(2)]
    for lengths in ((35, 41), (34, 41)):
        requests = [ask(n, prompts[n][: lengths[n]], 8, boundaries=(32,)) for n in range(2)]
        outputs = run(engine, requests)
        for request in requests:
            assert_same(model, request, outputs[request.id])
    assert caplog.text.count("starts again without them") == 2
    assert engine.executor.counts["drafts"] and engine.stats().reserved_bytes == 0


def test_a_nan_from_an_accepted_draft_token_fails_its_request(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(spec_decode, "propose_ngram", lambda *_: [255])
    engine = engine_for(with_nan_token(tmp_path), {"model.lookup_tokens": 2})
    engine.add(Request(0, [1, 2], 9))
    outputs = [output for _ in range(2) for output in engine.step()]  # these are timed, and plain
    engine.executor.runner.model.lm_head.bias = 100 * (mx.arange(320) == 255)
    while engine.busy:
        outputs += engine.step()
    assert "starts again without them" in caplog.text
    assert outputs[-2].token.id == 255 and "NaN or infinite" in outputs[-1].failure.message
