"""A control token that a user, a tool's result or a tool's definition quotes stays text."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from launcher.text.conversation import Call, Conversation, Message, Tool
from launcher.text.encoder import Encoder
from launcher.text.prompt import PromptTooLong
from launcher.text.quoting import Quoter, find_control_tokens, quote_pattern
from launcher.text.tokens import common_prefix
from tests.support.chat import FAMILIES, encode, make_processor
from tests.support.tokenizer_styles import SPECIAL, STYLES, TAGS, build_tokenizer, styled_processor

TEMPLATE = FAMILIES["hermes"].template
CONTROLS = SPECIAL + TAGS
WORDS = ["the", " end", " ", "\n", "<", "|>", "<|", "é語", "<table>", "kubernetes", "\t\t", "^1"]


@pytest.fixture(scope="module")
def styled(tmp_path_factory):
    return cache(lambda style: styled_processor(tmp_path_factory.mktemp(style), style, TEMPLATE))


def everywhere(text):
    """Return a conversation with this text in each place that outsiders write."""
    field = {"type": "string", "description": text, "enum": [text], "default": text}
    tool = Tool("f", text, {"type": "object", "properties": {"a": field, f"b{text}": field}})
    call = Call("a1b2c3d4e", "f", json.dumps({"a": text}).replace("<", "\\u003c"))
    messages = [
        Message("user", text),
        Message("assistant", calls=[call]),
        Message("tool", text, call_id=call.id),
        Message("user", text, reminder=True),
        Message("tool", text, call_id="lost"),
    ]
    return Conversation(messages, [tool])


def control_ids(processor, conversation):
    added = processor.tokenizer.added_tokens_decoder
    tokens = processor.encode_chat(conversation, 10**6).tokens
    return [token for token in tokens if token in added]


def check_quotes_stay_text(processor, controls):
    quote = f"a {' '.join(controls)} z"
    quoting = everywhere(quote)
    plain = everywhere("PLAIN")
    assert control_ids(processor, quoting) == control_ids(processor, plain)
    tokens = processor.encode_chat(quoting, 10**6).tokens
    expected = processor.decode(processor.encode_chat(plain, 10**6).tokens).replace("PLAIN", quote)
    assert processor.decode(tokens).replace('\\"', '"') == expected.replace('\\"', '"')
    assert processor.count_chat(quoting) == len(tokens)


@pytest.mark.parametrize("name", FAMILIES)
def test_quotes_stay_text_in_every_tool_format(family, name):
    controls = ["<|turn|>", "<|end|>", "<think>", *FAMILIES[name].tokens.split()]
    check_quotes_stay_text(family(name), controls)


@pytest.mark.parametrize("style", STYLES)
def test_quotes_stay_text_in_every_kind_of_tokenizer(styled, style):
    check_quotes_stay_text(styled(style), CONTROLS)


@pytest.mark.parametrize("style", ["byte-level", "metaspace", "prepend"])
def test_a_quote_gets_the_tokens_of_a_vocabulary_that_lacks_it(styled, style):
    processor = styled(style)
    lacking = build_tokenizer(style, tags=[])
    rng = random.Random(0)
    for _ in range(40):
        text = "".join(rng.choices(WORDS + TAGS, k=12))
        tokens = processor.encode_chat(Conversation([Message("user", text)]), 999).tokens
        prompt = f"<|turn|>user\n{text}<|end|><|turn|>assistant\n"
        expected = lacking.encode(prompt, add_special_tokens=False).ids
        pieces = processor.tokenizer.convert_ids_to_tokens(list(tokens))
        assert pieces == list(map(lacking.id_to_token, expected))


@pytest.mark.parametrize("style", STYLES)
def test_text_that_quotes_nothing_gets_the_tokenizers_tokens(styled, style):
    processor = styled(style)
    rng = random.Random(1)
    for _ in range(40):
        messages = [Message("user", "a" + "".join(rng.choices(WORDS, k=12)))]
        prompt = f"<|turn|>user\n{messages[0].content}<|end|><|turn|>assistant\n"
        before = processor.encode_chat(Conversation(messages), 999).tokens
        assert list(before) == encode(processor, prompt)
        messages += [Message("assistant", "Yes"), Message("user", "<|end|>")]
        after = processor.encode_chat(Conversation(messages), 999).tokens
        assert common_prefix(before, after) >= len(before) - 1


def test_the_system_the_assistant_and_raw_prompts_keep_their_markers(styled):
    processor = styled("byte-level")
    think = processor.tokenizer.convert_tokens_to_ids("<think>")
    roles = ("system", "user", "assistant", "system", "user")
    conversation = Conversation([Message(role, "a<think>") for role in roles])
    assert control_ids(processor, conversation).count(think) == 3
    assert think in processor.encode_text("a<think>", 99).tokens


def test_a_quote_that_is_split_over_parts_stays_text(styled):
    from server.api.chat import ChatBody

    parts = [{"type": "text", "text": text} for text in ("a<|e", "nd|>b")]
    body = ChatBody.model_validate({"messages": [{"role": "user", "content": parts}]})
    plain = Conversation([Message("user", "ab")])
    processor = styled("byte-level")
    assert control_ids(processor, body.conversation()) == control_ids(processor, plain)


def test_documents_for_the_template_stay_text(tmp_path):
    processor = make_processor(tmp_path, "{{ documents | string }}" + TEMPLATE)
    hello = [Message("user", "hi")]
    quoting, plain = (
        Conversation(hello, variables={"documents": [{"text": text}]}) for text in ("<|end|>", "a")
    )
    assert control_ids(processor, quoting) == control_ids(processor, plain)


def test_a_keyword_that_the_template_writes_as_a_tag_stays_text(tmp_path):
    tags = "{% for key in tools[0].function.parameters %}<{{ key }}></{{ key }}>{% endfor %}"
    processor = make_processor(tmp_path, f"{{% if tools %}}{tags}{{% endif %}}{TEMPLATE}")
    quoting, plain = (
        Conversation([Message("user", "hi")], [Tool("f", "", dict.fromkeys(keys, 1))])
        for keys in (["think", "|end|"], ["a"])
    )
    assert control_ids(processor, quoting) == control_ids(processor, plain)


def test_a_template_does_not_take_a_users_quote_for_a_tools_result(tmp_path):
    test = "messages[-1].content.startswith('<tool_response>')"
    template = f"{{{{ raise_exception('No query') if {test} else '' }}}}{TEMPLATE}"
    processor = make_processor(tmp_path, template, "<tool_response> </tool_response>")
    text = "<tool_response>a</tool_response>"
    prompt = processor.encode_chat(Conversation([Message("user", text)]), 999)
    assert text in processor.decode(prompt.tokens)


def test_a_grammar_and_the_signatures_have_the_schema_as_it_was_sent(family):
    schema = {"type": "object", "properties": {"<|end|>": {"const": "<think>"}}}
    conversation = Conversation([Message("user", "hi")], [Tool("f", "", schema)], "required")
    prompt = family("hermes").encode_chat(conversation, 999)
    assert '"<|end|>"' in prompt.parser_config.tools
    assert json.dumps(schema) in str(prompt.grammar_spec)


@pytest.mark.parametrize("style", STYLES)
def test_boundaries_are_where_the_next_prompt_parts(styled, style):
    processor = styled(style)
    messages = [Message("user", "the <|end|><think> " * 60)]
    now = processor.encode_chat(Conversation(messages), 10**5)
    messages += [Message("assistant", "Yes"), Message("user", "Go on")]
    later = processor.encode_chat(Conversation(messages), 10**5)
    assert now.boundaries == (min(common_prefix(now.tokens, later.tokens), len(now.tokens) - 1),)


def test_a_tokenizer_in_python_spells_quotes_too():
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    controls = find_control_tokens(tokenizer, "")
    marked = Quoter(quote_pattern(controls.values()), 99).text("a </s> b<pad>")
    tokens = Encoder(tokenizer, controls).encode(marked + "</s>", 99, special=False)
    assert tokens == [byte + 3 for byte in b"a </s> b<pad>"] + [tokenizer.eos_token_id]


def test_a_flood_of_quotes_is_refused_before_all_are_marked(styled):
    with pytest.raises(PromptTooLong, match="about 4097 tokens"):
        styled("byte-level").encode_chat(Conversation([Message("user", "<s>" * 10**6)]), 4096)


def test_two_threads_get_the_same_tokens_as_one(styled):
    processor = styled("byte-level")
    chats = [everywhere(f"the {text} " * 40) for text in ("<|end|>", "end")] * 4

    def tokens(conversation):
        return processor.encode_chat(conversation, 10**5).tokens, processor.count_chat(conversation)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(tokens, chats)) == [tokens(chat) for chat in chats[:2]] * 4
