"""Apply the settings of [defaults] to what a chat request leaves open."""

from dataclasses import replace

from launcher.settings.schema import DefaultsSettings
from launcher.text.conversation import Conversation
from launcher.text.templates.template import thinking_requested

_THINKING_SWITCHES = ("enable_thinking", "thinking", "thinking_mode")  # as templates name them


def with_defaults(conversation: Conversation, defaults: DefaultsSettings) -> Conversation:
    """Return the conversation with the default reasoning effort and template variables.

    Template variables override a request's other fields. So a default that contradicts what the
    request says about thinking is dropped.
    """
    variables = dict(defaults.chat_template_kwargs or {})
    effort = defaults.reasoning_effort
    thinking = thinking_requested(conversation)
    if conversation.effort or thinking is False:
        variables.pop("reasoning_effort", None)
    if thinking is None and conversation.effort:
        thinking = True
    if thinking is not None:
        for name in _THINKING_SWITCHES:
            if name in variables and _is_on(variables[name]) != thinking:
                del variables[name]
        if effort == "none":
            effort = None
    return replace(
        conversation,
        effort=conversation.effort or effort,
        variables=variables | dict(conversation.variables),
    )


def _is_on(switch: object) -> bool:
    return switch not in (False, "disabled")
