"""Request fields of vLLM, SGLang, llama.cpp and mlx-lm that change the output, and that we lack.

Each is listed with the values that have no effect, which are accepted. A field that only tunes
another, such as `mirostat_tau`, is not listed: without that other one it changes nothing.
"""

from typing import Any

from server.api.common.bodies import Refusals
from server.api.common.errors import unsupported


def _not_positive(value: object) -> bool:
    return isinstance(value, int | float) and value <= 0


def _negative(value: object) -> bool:
    return isinstance(value, int | float) and value < 0


_WEIGHTS: dict[str, list[Any]] = {"adapters": [""], "lora": [[]], "lora_path": ["", []]}
_SAMPLERS: dict[str, list[Any]] = {
    "adaptive_target": [_negative],
    "allowed_token_ids": [[]],
    "bad_words": [[]],
    "beam_width": [1],
    "custom_logit_processor": [""],
    "custom_params": [{}],
    "dry_multiplier": [0],
    "dynatemp_range": [_not_positive],
    "logits_processors": [[]],
    "min_keep": [0, 1],
    "mirostat": [0],
    "samplers": [],
    "sampling_params": [{}],
    "tfs_z": [1],
    "top_a": [0],
    "top_n_sigma": [_not_positive],
    "typical_p": [1],
    "use_beam_search": [False],
    "vllm_xargs": [{}],
    "watermark": [{}, {"enabled": False}],
    "watermarking": [False],
    "xtc_probability": [0],
}
_ENDINGS: dict[str, list[Any]] = {
    "include_stop_str_in_output": [False],
    "n_indent": [0],
    "no_stop_trim": [False],
    "repetition_detection": [{}],
    "stop_regex": ["", []],
    "t_max_predict_ms": [_not_positive],
}
_PROMPTS: dict[str, list[Any]] = {
    "chat_template": [""],
    "generation_prompt": [""],
    "input_ids": [[]],
    "previous_input_messages": [[]],
    "prompt_embeds": [[]],
    "session_params": [{}],
    "task": [""],
    "truncate_prompt_tokens": [],
}
_OUTPUTS: dict[str, list[Any]] = {
    "chat_parser": [""],
    "logprob_token_ids": [[]],
    "n_probs": [0],
    "parse_tool_calls": [True],
    "post_sampling_probs": [False],
    "preserved_tokens": [[]],
    "prompt_logprobs": [],
    "reasoning_format": ["auto", "deepseek"],
    "response_fields": [[]],
    "return_hidden_states": [False],
    "return_input_ids_in_sglext": [False],
    "return_output_ids_in_sglext": [False],
    "return_prompt_text": [False],
    "return_prompt_token_ids": [False],
    "return_routed_experts": [False],
    "return_sampling_mask": [False],
    "return_token_ids": [False],
    "return_token_offsets": [False],
    "return_tokens": [False],
    "return_tokens_as_token_ids": [False],
    "separate_reasoning": [True],
    "skip_special_tokens": [True],
}
_GRAMMARS = (
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"),
    *("json_schema", "regex", "ebnf", "structural_tag", "grammar"),
)

FOREIGN_FIELDS: Refusals = {
    **{
        name: (f"`{name}`", harmless)
        for name, harmless in (_WEIGHTS | _SAMPLERS | _ENDINGS | _PROMPTS | _OUTPUTS).items()
    },
    **{name: (f"`{name}` (use response_format)", [""]) for name in _GRAMMARS},
    "extra_key": ("`extra_key` (use cache_salt)", [""]),
}

# Other servers' names for fields that we have, each with the values that mean "unset".
_SYNONYMS: dict[str, tuple[str, list[Any]]] = {
    "max_new_tokens": ("max_tokens", []),
    "min_new_tokens": ("min_tokens", []),
    "n_predict": ("max_tokens", [-1]),
    "n_cmpl": ("n", []),
    "reasoning_budget_tokens": ("thinking_token_budget", []),
    "repeat_penalty": ("repetition_penalty", []),
    "sampling_seed": ("seed", []),
    "thinking_budget_tokens": ("thinking_token_budget", []),
}
_PENALTY_OFF = {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
# The fields that limit a penalty to the latest tokens, and the penalties that each limits.
_PENALTY_WINDOWS = {
    "presence_context_size": ["presence_penalty"],
    "frequency_context_size": ["frequency_penalty"],
    "repetition_context_size": ["repetition_penalty"],
    "repeat_last_n": list(_PENALTY_OFF),
}
_WHOLE_CONTEXT = -1


def with_our_names(body: dict[str, Any]) -> dict[str, Any]:
    """Return the body with other servers' fields under our names. Ours win if both are set."""
    body = dict(body)
    for synonym, (name, unset) in _SYNONYMS.items():
        if body.get(name) is None and body.get(synonym) not in (None, *unset):
            body[name] = body[synonym]
    if body.get("repetition_penalty") == 0:  # mlx-lm's value for no penalty
        body["repetition_penalty"] = 1
    return body


def refuse_penalty_windows(body: dict[str, Any]) -> None:
    """Refuse a penalty window if its penalty is on. Some clients always send a window."""
    for window, penalties in _PENALTY_WINDOWS.items():
        is_used = any(body.get(name) not in (None, _PENALTY_OFF[name]) for name in penalties)
        if is_used and body.get(window) not in (None, _WHOLE_CONTEXT):
            raise unsupported(f"`{window}`", window)
