"""Llama 3's format: the whole answer is a call, with no marker.

{"name": "f", "parameters": {"a": 1}}
"""

from launcher.text.tools.envelope import EnvelopeFormat


class Llama(EnvelopeFormat):
    call_open = "{"
    arguments_key = "parameters"
    stop_markers = ("<|eom_id|>",)
    telltales = ('\n{"name"', '"parameters"')
    place = "start"
    parallel = False
