"""The list of tool formats. A model gets the first that parses a call from its chat template."""

from launcher.text.tools.deepseek import DeepSeek, Dsml, FencedDeepSeek
from launcher.text.tools.format import ToolFormat
from launcher.text.tools.gemma import Gemma
from launcher.text.tools.glm import Glm
from launcher.text.tools.harmony import Harmony
from launcher.text.tools.hermes import Hermes
from launcher.text.tools.inkling import Inkling
from launcher.text.tools.kimi import Kimi
from launcher.text.tools.llama import Llama
from launcher.text.tools.minimax import MiniMax
from launcher.text.tools.minimax_m3 import MiniMaxM3
from launcher.text.tools.mistral import Mistral, MistralList
from launcher.text.tools.muse import Muse
from launcher.text.tools.pythonic import Pythonic
from launcher.text.tools.qwen_xml import QwenXml, SeedXml

FORMATS: tuple[ToolFormat, ...] = (
    Hermes(),
    QwenXml(),
    SeedXml(),
    Glm(),
    MiniMax(),
    MiniMaxM3(),
    Muse(),
    Harmony(),
    DeepSeek(),
    FencedDeepSeek(),
    Dsml("function_calls"),
    Dsml("tool_calls"),
    Dsml("calls", space=" "),
    Kimi(),
    Mistral(),
    MistralList(),
    Gemma("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"),
    Gemma("<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"),
    Pythonic("<|tool_call_start|>[", "]<|tool_call_end|>"),
    Pythonic("<function_calls>", "</function_calls>", separator="\n"),
    Inkling(),
    Llama(),
)
