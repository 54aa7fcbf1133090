"""A text that is too large to tokenize at once gets the tokenizer's tokens, or a refusal."""

import random
from functools import cache

import pytest

from launcher.text.conversation import Conversation, Message
from launcher.text.encoder import Encoder
from launcher.text.prompt import BadPrompt
from launcher.text.windows import WINDOW_CHARACTERS
from tests.support.chat import FAMILIES, encode
from tests.support.tokenizer_styles import styled_processor

BPE_STYLES = ["byte-level", "metaspace", "prepend"]
PADDED = {
    "spaces": "a" + " " * 70_001 + "b",
    "a rule": "the " + "=" * 70_003 + " end",
    "a far line break": "a\n" + " " * 70_002 + "\nb",
    "line breaks after a stop": "f." + "\n" * 70_001 + "        \nb",
    "words between": "".join(f"the end 語{' ' * (3000 + 7 * n)}<think>" for n in range(24)),
}


@pytest.fixture(scope="module")
def styled(tmp_path_factory):
    template = FAMILIES["hermes"].template
    return cache(lambda style: styled_processor(tmp_path_factory.mktemp(style), style, template))


@pytest.mark.parametrize("style", BPE_STYLES)
@pytest.mark.parametrize("name", PADDED)
def test_a_padded_text_gets_the_tokenizers_tokens(styled, style, name):
    processor = styled(style)
    assert list(processor.encode_text(PADDED[name], 4096).tokens) == processor.tokenizer.encode(
        PADDED[name]
    )


@pytest.mark.parametrize("style", [*BPE_STYLES, "stripping", "unigram"])
def test_random_padding_gets_the_tokenizers_tokens_or_a_refusal(styled, style):
    processor = styled(style)
    rng = random.Random(0)
    for _ in range(3):
        text = ""
        while len(text) < 66_000:
            text += rng.choice(["the end", "<|end|>", "語", ".", "000123"])
            text += rng.choice([" ", "\n", "=", " \n", "ab"]) * rng.choice([1, 77, 2501, 9000])
        try:
            assert processor.encode(text, 8000, special=False) == encode(processor, text)
        except BadPrompt:
            assert style not in BPE_STYLES


def test_a_text_that_cannot_be_cut_exactly_is_refused_as_too_long(styled):
    with pytest.raises(BadPrompt, match="too long: it has 70011 characters"):
        styled("unigram").encode_text(PADDED["a rule"], 8000)


@pytest.mark.parametrize("style", BPE_STYLES)
def test_a_long_chat_is_counted_exactly(styled, style):
    processor = styled(style)
    for text in (PADDED["spaces"], "the <|end|> reads 語 000123\n" * 2500):
        conversation = Conversation([Message("user", text)])
        assert processor.count_chat(conversation) == len(
            processor.encode_chat(conversation, 10**6).tokens
        )


def test_the_tokenizer_never_sees_much_of_a_padded_chat(styled, monkeypatch):
    processor = styled("byte-level")
    lengths = []
    for name in ("_encode_whole", "_tokenize"):

        def watched(encoder, text, *rest, method=getattr(Encoder, name)):  # noqa: B008
            lengths.append(len(text))
            return method(encoder, text, *rest)

        monkeypatch.setattr(Encoder, name, watched)
    processor.encode_chat(Conversation([Message("user", " " * 200_000 + "a")]), 4096)
    assert max(lengths) < 2 * WINDOW_CHARACTERS
