"""Processors for small chat templates that write each family's tool format. We wrote them all."""

import json
import re
from dataclasses import dataclass
from types import SimpleNamespace

from launcher.text.parsing.events import gather
from launcher.text.parsing.output_decoder import OutputDecoder
from launcher.text.processor import Processor

END = "<|end|>"


@dataclass(frozen=True)
class Family:
    call: str  # Jinja, with `name`, `arguments` and `call`
    tokens: str = ""  # its special tokens
    section: tuple[str, str] = ("", "")
    separator: str = "\n"
    declares: bool = True
    several: bool = True

    @property
    def template(self):
        calls = "message.tool_calls" if self.several else "message.tool_calls[:1]"
        return (
            ("{% if tools %}[tools]{{ tools | tojson }}{% endif %}" if self.declares else "")
            + "{% for message in messages %}<|turn|>{{ message.role + '\n' + message.content }}"
            + f"{{% if message.tool_calls %}}{_text(self.section[0])}{{% for call in {calls} %}}"
            + "{% set name, arguments = call.function.name, call.function.arguments %}"
            + _text(self.call)
            + f"{{% if not loop.last %}}{_text(self.separator)}{{% endif %}}{{% endfor %}}"
            + f"{_text(self.section[1])}{{% endif %}}{END}{{% endfor %}}"
            + "{% if add_generation_prompt %}<|turn|>assistant\n{{ lead }}{% endif %}"
        )


def _text(source):
    return source.replace("\n", "{{ '\\n' }}")  # Jinja drops a line break after a block


def _each(argument):
    return "{% for key, value in arguments.items() %}" + argument + "{% endfor %}"


_JSON = "{{ arguments | tojson }}"
_VALUE = "{{ value if value is string else value | tojson }}"
_PYTHON = "{{ value | tojson if value is mapping or value is sequence and value is not string else value }}"  # noqa: E501
_NINE = "{{ raise_exception('Ids have nine characters') if call.id | length != 9 else '' }}"
_GEMMA = (
    "{% for value in [arguments] recursive %}"
    "{% if value is string %}QUOTE{{ value }}QUOTE"
    "{% elif value is mapping %}{{ '{' }}{% set walk = loop %}{% for key in value %}"
    "{{ key }}:{{ walk([value[key]]) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif value is sequence %}[{{ loop(value) }}]{% else %}{{ value | tojson }}{% endif %}"
    "{{ '' if loop.last else ',' }}{% endfor %}"
)
_DEEPSEEK = {
    "tokens": "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> "
    "<｜tool▁call▁end｜> <｜tool▁sep｜>",
    "section": ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    "declares": False,
}

FAMILIES = {
    "hermes": Family(
        '<tool_call>\n{"name": "{{ name }}", "arguments": ' + _JSON + "}\n</tool_call>",
        "<tool_call> </tool_call>",
    ),
    "qwen-xml": Family(
        "<tool_call>\n<function={{ name }}>\n"
        + _each("<parameter={{ key }}>\n" + _PYTHON + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        "<tool_call> </tool_call>",
    ),
    "glm": Family(
        "<tool_call>{{ name }}\n"
        + _each("<arg_key>{{ key }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
        + "</tool_call>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "glm-compact": Family(
        "<tool_call>{{ name }}"
        + _each("<arg_key>{{ key }}</arg_key><arg_value>" + _VALUE + "</arg_value>")
        + "</tool_call>",
        separator="",
    ),
    "minimax": Family(
        '<invoke name="{{ name }}">\n'
        + _each('<parameter name="{{ key }}">' + _VALUE + "</parameter>\n")
        + "</invoke>",
        "<minimax:tool_call> </minimax:tool_call>",
        ("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
    ),
    "harmony": Family(
        " to=functions.{{ name }}<|channel|>commentary json<|message|>" + _JSON,
        "<|channel|> <|message|> <|start|> <|constrain|> <|call|>",
        several=False,
    ),
    "llama": Family(
        '{"name": "{{ name }}", "parameters": ' + _JSON + "}", "<|python_tag|>", several=False
    ),
    "deepseek": Family(
        "<｜tool▁call▁begin｜>{{ name + '<｜tool▁sep｜>' + arguments }}<｜tool▁call▁end｜>",
        separator="",
        **_DEEPSEEK,
    ),
    "deepseek-fenced": Family(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ name }}\n```json\n{{ arguments + '' }}\n"
        "```<｜tool▁call▁end｜>",
        **_DEEPSEEK,
    ),
    "dsml": Family(
        '<｜DSML｜invoke name="{{ name }}">\n'
        + _each(
            '<｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">'
            + f"{_VALUE}</｜DSML｜parameter>\n"
        )
        + "</｜DSML｜invoke>",
        "｜DSML｜",
        ("<｜DSML｜function_calls>\n", "\n</｜DSML｜function_calls>"),
    ),
    "kimi": Family(
        "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
        + _JSON
        + "<|tool_call_end|>",
        "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
        "<|tool_call_argument_begin|> <|tool_call_end|>",
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        separator="",
    ),
    "mistral": Family(
        _NINE + "[TOOL_CALLS]{{ name }}[CALL_ID]{{ call.id }}[ARGS]" + _JSON,
        "[TOOL_CALLS] [CALL_ID] [ARGS] [THINK] [/THINK]",
        separator="",
    ),
    "mistral-list": Family(
        _NINE + '{"name": "{{ name }}", "arguments": ' + _JSON + ', "id": "{{ call.id }}"}',
        "[TOOL_CALLS]",
        ("[TOOL_CALLS] [", "]"),
        separator=", ",
    ),
    "gemma": Family(
        "<|tool_call>call:{{ name }}" + _GEMMA.replace("QUOTE", '<|"|>') + "<tool_call|>",
        '<|tool_call> <tool_call|> <|"|>',
        separator="",
    ),
    "function-gemma": Family(
        "<start_function_call>call:{{ name }}"
        + _GEMMA.replace("QUOTE", "<escape>")
        + "<end_function_call>",
        "<start_function_call> <end_function_call> <escape>",
        separator="",
    ),
    "generic": Family("", declares=False),
}


def make_processor(folder, template, special="", adds_bos=False, layout=None):
    """Build a Processor whose tokenizer has one token for each byte, and the markers."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "<|turn|>", END, *special.split()])
    core.add_tokens(["<think>", "</think>"])
    if adds_bos:
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))]
        )
    eos = "<|return|>" if "<|channel|>" in special else END
    wrapper = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token=eos)
    wrapper.chat_template = template
    wrapper.save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    model_spec = SimpleNamespace(
        tokenizer_defaults={},
        vocab_size=len(wrapper) + 3,
        is_trimmable=False,
        vision=layout and SimpleNamespace(layout=layout),
    )
    return Processor(folder, model_spec, False)


def encode(processor, text):
    return processor.tokenizer.encode(text, add_special_tokens=False)


def feed(processor, prompt, tokens, finish="stop", stop=()):
    """Decode tokens, and return the events of each. EOS is appended if `finish` is "stop"."""
    tokens = encode(processor, tokens) if isinstance(tokens, str) else list(tokens)
    tokens += [processor.tokenizer.eos_token_id] if finish == "stop" else []
    decoder = OutputDecoder(processor, prompt, stop)
    steps = []
    for left, token in enumerate(tokens, 1 - len(tokens)):
        if not decoder.finish:
            steps.append(decoder.feed(token, None if left else finish))
    return steps


def read(processor, prompt, tokens, finish="stop", stop=()):
    """Decode tokens, and return the text, reasoning, calls and finish reason."""
    events = [event for step in feed(processor, prompt, tokens, finish, stop) for event in step]
    message = gather(events)
    calls = [(call.name, json.loads(call.arguments)) for call in message.calls]
    return message.content, message.reasoning, calls, events[-1].reason


def last_answer(processor, prompt):
    """Return the text that the template wrote for the history's last assistant message."""
    text = processor.decode(prompt.tokens)
    return re.findall(r"(?s)<\|turn\|>assistant\n(.*?)<\|end\|><\|turn\|>(?:tool|user)", text)[-1]
