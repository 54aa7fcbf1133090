"""Small tokenizers with merges, one for each way in which public ones are built."""

import json
from types import SimpleNamespace

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from launcher.text.processor import Processor

SPECIAL = ["<s>", "<|turn|>", "<|end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
PLAIN_ADDED = ["<table>", "kubernetes", "\t\t"]
STYLES = ["byte-level", "metaspace", "prepend", "stripping", "unigram"]

_WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_CORPUS = [
    "the user reads a file, and the tool calls think of the end of a turn 000 123 é語",
    "a <| b |> c </ d >< e |>. f.\n\n",
    *(run * 256 for run in (" ", "\n", "=", " \n", "ab")),
    "\n" + " " * 8 + "\n",
]


def build_tokenizer(style, special=SPECIAL, tags=TAGS):
    if style == "byte-level":
        core = Tokenizer(models.BPE())
        core.normalizer = normalizers.NFC()
        core.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(_WORDS), "isolated"),
                pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
        core.decoder = decoders.ByteLevel()
        _train(core, pre_tokenizers.ByteLevel.alphabet())
    else:
        core = _sentencepiece(style)
    strips = style == "stripping"
    core.add_special_tokens([AddedToken(text, rstrip=strips, normalized=False) for text in special])
    normalized = style == "byte-level"
    core.add_tokens([AddedToken(text, normalized=normalized) for text in tags + PLAIN_ADDED])
    core.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", core.token_to_id("<s>") or 0)]
    )
    return core


def _sentencepiece(style):
    characters = [*map(chr, range(33, 127)), "▁", "\n", "\t", "é", "語"]
    if style == "unigram":  # as in SentencePiece's own files, the control tokens are pieces too
        pieces = [*characters, "▁the", "end", "▁" * 2, "▁" * 7, "=" * 16, *SPECIAL, *TAGS]
        core = Tokenizer(models.Unigram([("<unk>", 0.0), *((piece, -1.0) for piece in pieces)], 0))
    else:
        core = Tokenizer(models.BPE())
    if style == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    spaces = decoders.Replace("▁", " ")
    core.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse()])
    if style != "unigram":
        _train(core, characters)
        trained = json.loads(core.to_str())["model"]
        pieces = [*trained["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
        core.model = models.BPE(vocabulary, list(map(tuple, trained["merges"])), byte_fallback=True)
    return core


def _train(core, alphabet):
    trainer = trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([*_CORPUS[0].split(","), *_CORPUS[1:]], trainer)


def styled_processor(folder, style, template):
    from transformers import PreTrainedTokenizerFast

    wrapper = PreTrainedTokenizerFast(
        tokenizer_object=build_tokenizer(style), bos_token="<s>", eos_token="<|end|>"
    )
    wrapper.chat_template = template
    wrapper.save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    shape = SimpleNamespace(
        tokenizer_defaults={}, vocab_size=len(wrapper), is_trimmable=False, vision=None
    )
    return Processor(folder, shape, False)
