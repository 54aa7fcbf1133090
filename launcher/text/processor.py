"""Turning a model's text and chat requests into prompts, with its tokenizer and chat template."""

from array import array
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path

from launcher.checkpoint.files import dispensable_json, end_tokens
from launcher.errors import Problem, SettingsError
from launcher.memory.model_spec import ModelSpec
from launcher.settings.schema import DefaultsSettings, Settings
from launcher.text.chat_defaults import with_defaults
from launcher.text.conversation import Conversation, Message
from launcher.text.encoder import Encoder
from launcher.text.fill_in_middle import FillInMiddle
from launcher.text.grammar.vocabulary import Vocabulary, spell_vocabulary
from launcher.text.images import Placeholders
from launcher.text.mlx_lm_compat import byte_decoder
from launcher.text.parsing.reasoning_format import ReasoningMarkers, detect_reasoning_format
from launcher.text.prompt import BadPrompt, Prompt, PromptTooLong
from launcher.text.quoting import Quoter, find_control_tokens, quote_pattern
from launcher.text.templates.boundaries import find_boundaries
from launcher.text.templates.chat import RenderedChat
from launcher.text.templates.detection import detect_capabilities
from launcher.text.templates.template import Template
from launcher.text.tokenizer import load_tokenizer

# Quote marks take memory. When a chat is only counted, the context length does not bound them.
_MAX_COUNTED_QUOTES = 2**18
SAMPLING_FIELDS = {
    *("temperature", "top_p", "top_k", "min_p"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
}


class Processor:
    """One model's tokenizer and chat template, and the formats that were detected from them.

    `hidden_tokens` are the special tokens that a completion's text leaves out. The markers of
    reasoning and tool calls are not among them, because the output parser must see those.
    """

    def __init__(
        self,
        folder: Path,
        model_spec: ModelSpec,
        trust_remote_code: bool,
        template_file: Path | None = None,
        defaults: DefaultsSettings | None = None,
    ) -> None:
        generation_config = dispensable_json(folder / "generation_config.json")
        eos = end_tokens(folder, generation_config)
        self.tokenizer = load_tokenizer(
            folder, eos, model_spec.tokenizer_defaults, trust_remote_code, template_file
        )
        self.reasoning_format = detect_reasoning_format(self.tokenizer)
        layout = self._image_layout = model_spec.vision.layout if model_spec.vision else None
        self._image_pattern = quote_pattern({layout.marker, layout.image_token}) if layout else None
        self._template = Template(self.tokenizer, self.reasoning_format, layout)
        self.capabilities = detect_capabilities(self._template, self.tokenizer)
        self._markers = "\n".join(
            [*self.reasoning_format.markers, *self.capabilities.tool_format.markers]
        )
        control_tokens = find_control_tokens(self.tokenizer, self._markers)
        self._quote_pattern = quote_pattern(control_tokens.values())
        self._encoder = Encoder(self.tokenizer, control_tokens)
        added_tokens = self.tokenizer.added_tokens_decoder
        stop_markers = self.capabilities.tool_format.stop_markers
        format_stop_tokens = (
            token for token, text in added_tokens.items() if str(text) in stop_markers
        )
        self.stop_tokens = frozenset([*self.tokenizer.eos_token_ids, *format_stop_tokens])
        self.hidden_tokens = {
            token: str(text)
            for token, text in added_tokens.items()
            if text.special and str(text) not in self._markers
        }
        self.fill_in_middle = FillInMiddle(self.tokenizer)
        self.vocab_size = model_spec.vocab_size
        self.token_bytes = lru_cache(4096)(self._token_bytes)
        # State that cannot be trimmed is reusable only from a snapshot, taken at a boundary.
        self._needs_boundaries = not model_spec.is_trimmable
        self.defaults = defaults or DefaultsSettings()
        self.sampling_defaults = self.defaults.model_dump(
            include={*SAMPLING_FIELDS, "thinking_budget"}, exclude_none=True
        )

    @classmethod
    def from_settings(cls, folder: Path, model_spec: ModelSpec, settings: Settings) -> "Processor":
        """Load the processor of a plan, or raise if its settings would fail every chat."""
        model = settings.model
        template_file = Path(model.chat_template) if model.chat_template else None
        processor = cls(
            folder, model_spec, model.trust_remote_code, template_file, settings.defaults
        )
        if model_spec.pooling:  # it never chats
            return processor
        if template_file:
            processor._check_renders("model.chat_template")
        elif settings.defaults.chat_template_kwargs and processor.tokenizer.has_chat_template:
            processor._check_renders("defaults.chat_template_kwargs")
        return processor

    def _check_renders(self, key: str) -> None:
        """Raise SettingsError about `key` unless a greeting renders with the defaults."""
        greeting = with_defaults(Conversation([Message("user", "Hello")]), self.defaults)
        try:
            variables = self._template.variables(greeting)
            text = self._template.render([{"role": "user", "content": "Hello"}], (), variables)
        except BadPrompt as error:
            raise SettingsError(Problem("", key, f"not even a greeting renders. {error}")) from None
        if "Hello" not in text:
            message = "the prompt would not contain the user's message. Check the template."
            raise SettingsError(Problem("", key, message))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The bytes of every token, which the engine needs for grammars and thinking budgets."""
        hidden = self.hidden_tokens
        stops = self.stop_tokens
        return spell_vocabulary(self.tokenizer, self.vocab_size, hidden, stops)

    def encode_text(self, text: str, limit: int) -> Prompt:
        """Build the prompt of a text completion. `limit` is the context length, in tokens."""
        tokens = self.encode(text, limit, special=True) if text else []
        bos = self.tokenizer.bos_token_id
        if tokens[:2] == [bos, bos] and self.tokenizer.encode("")[:1] == [bos]:
            del tokens[0]  # the text began with BOS, and the tokenizer added another
        return Prompt(self.checked_tokens(tokens))

    def encode_infill(self, prefix: str, suffix: str, limit: int) -> Prompt:
        """Build the prompt for the text between `prefix` and `suffix`, both taken as plain text."""
        quoter = Quoter(self._quote_pattern, limit)
        tokens = self.fill_in_middle.tokens(
            prefix, suffix, lambda text: self.encode(quoter.text(text), limit, special=False)
        )
        return Prompt(self.checked_tokens(self._encoder.with_special_tokens(tokens)))

    def encode_chat(self, conversation: Conversation, limit: int) -> Prompt:
        """Render and tokenize a conversation. Raise PromptTooLong if it has over `limit` tokens."""
        chat = self._render_chat(conversation, limit)
        placeholders = Placeholders(chat.text, self._image_layout)
        tokens = self.checked_tokens(self.encode(placeholders.text, limit, special=False))
        num_tokens = len(tokens) + placeholders.num_omitted_tokens
        if num_tokens > limit:
            raise PromptTooLong(num_tokens, limit)
        continuations = chat.likely_continuations() if self._needs_boundaries else ()
        boundaries = find_boundaries(
            placeholders.text,
            tokens,
            (Placeholders(text, self._image_layout).text for text in continuations),
            lambda text: self.encode(text, 2 * limit, special=False),
        )
        tokens, boundaries, image_spans = placeholders.expand(tokens, boundaries)
        grammar_spec = chat.grammar_spec
        if grammar_spec and not self.vocabulary.stops:
            message = "A grammar needs a token that ends the answer, and this model names none."
            raise BadPrompt(f"{message} Set eos_token_id in its generation_config.json.")
        parser_config = chat.parser_config
        markers = ReasoningMarkers.of(
            self.reasoning_format,
            parser_config.section,
            partial(self.encode, limit=limit, special=False),
        )
        return Prompt(
            tokens,
            boundaries,
            parser_config,
            grammar_spec,
            reasoning_markers=markers,
            image_spans=image_spans,
        )

    def count_chat(self, conversation: Conversation) -> int:
        """Count the tokens of a chat, which may be longer than the context."""
        chat = self._render_chat(conversation, _MAX_COUNTED_QUOTES)
        placeholders = Placeholders(chat.text, self._image_layout)
        return self._encoder.count(placeholders.text) + placeholders.num_omitted_tokens

    def contains_marker(self, text: str) -> bool:
        """Return whether a text contains a special token, or is one of the model's tags."""
        is_tag = text[:1] + text[-1:] in ("<>", "[]") and text in self._markers
        return is_tag or any(special in text for special in self.hidden_tokens.values())

    def checked_tokens(self, tokens: Sequence[int]) -> "array[int]":
        """Return the tokens as an array, or raise BadPrompt if there are none or one is unknown.

        MLX does not check indexes, so a token outside the vocabulary must never reach it.
        """
        if not tokens:
            raise BadPrompt("The prompt is empty. Send some text.")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.vocab_size:
                raise BadPrompt(
                    f"Token {token} is outside the vocabulary, 0 to {self.vocab_size - 1}."
                )
        return array("i", tokens)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def _token_bytes(self, token: int) -> bytes:
        """Return one token's bytes, which may be only part of a UTF-8 character."""
        piece = self.tokenizer.convert_ids_to_tokens(token) or ""
        text = self.decode([token])
        if "\ufffd" not in text:
            # SentencePiece drops a token's leading space when the token is decoded alone.
            has_leading_space = piece.startswith("▁") and not piece.startswith("▁▁")
            return (" " + text.lstrip(" ") if has_leading_space else text).encode()
        if piece.startswith("<0x"):
            return bytes.fromhex(piece[3:5])
        table = byte_decoder()
        return bytes(map(table.__getitem__, piece)) if set(piece) <= table.keys() else text.encode()

    def _render_chat(self, conversation: Conversation, limit: int) -> RenderedChat:
        """Render a conversation with the chat template, allowing at most `limit` quotes."""
        if not self.tokenizer.has_chat_template:
            raise BadPrompt("This model has no chat template. Use /v1/completions.")
        if self._template.is_empty:
            raise BadPrompt(
                "This model's chat template is empty. Restore chat_template.jinja, or "
                "chat_template in tokenizer_config.json, from the model's release."
            )
        quoter = Quoter(self._quote_pattern, limit, self._image_pattern)
        conversation = with_defaults(conversation, self.defaults)
        return RenderedChat(
            conversation, self._template, self.capabilities, self.reasoning_format, quoter
        )

    def encode(self, text: str, limit: int, special: bool) -> list[int]:
        """Return the tokens of a raw text, or refuse one that is far over `limit`."""
        return self._encoder.encode(text, limit, special)
