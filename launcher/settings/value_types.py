"""The types that a setting can have, each with a description of a valid value."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, WithJsonSchema

from launcher.settings.masking import MASK
from launcher.settings.sizes import parse_size


@dataclass(frozen=True)
class Expects:
    """Describes a type to the user: its placeholder in --help, and what errors say to use."""

    metavar: str
    fix: str


def _check_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it is not a number")
    if isinstance(value, str) and re.search(r"\d,\d", value):
        raise ValueError("it has a comma; write decimals with a point, and thousands plain")
    return value


def _check_fraction(value: Any) -> Any:
    """Refuse a value such as 85 or 85%, with the fraction that was probably meant."""
    text = str(_check_number(value)).strip().removesuffix("%").strip()
    if re.fullmatch(r"\d+(\.\d*)?", text) and 2 <= float(text) <= 100:
        raise ValueError(f"it looks like a percentage; {text}% is {float(text) / 100:.2f}")
    return value


def _to_bytes(value: Any) -> int:
    return parse_size(str(_check_number(value)))


def _normalise_word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _to_int(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def split_host(entry: str) -> tuple[str, int | None]:
    """Return the name and any port of a host, which may be a pasted URL. Raise ValueError."""
    parts = urlsplit(entry if "//" in entry else f"//{entry}")
    if not parts.hostname:
        raise ValueError(f"{entry!r} names no host")
    return parts.hostname, parts.port


def _check_host(entry: str) -> str:
    split_host(entry)
    return entry


def _split_words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _check_text(value: Any) -> Any:
    if isinstance(value, int | float):
        raise ValueError("it is not text in quotes")
    return value


def _as_path(name: str) -> str:
    """Prefix a bare relative path with "./", so that it is not mistaken for a hub id."""
    return name if name.startswith(("/", ".", "~")) else f"./{name}"


def _parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None


def _check_secret(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty")
    if value == MASK:
        raise ValueError("it is the mask that is printed in place of a key")
    return value


def int_range(minimum: int, maximum: int = 2**31 - 1) -> Any:
    return Field(ge=minimum, le=maximum)


_Number = BeforeValidator(_check_number)

Fraction = Annotated[
    float,
    Field(gt=0, le=1),
    BeforeValidator(_check_fraction),
    Expects("FRACTION", "a fraction above 0 and at most 1, such as 0.85"),
]
Gibibytes = Annotated[
    float,
    Field(gt=0, le=2**20),
    _Number,
    Expects("GIB", "a number of GiB above 0, such as 24 or 0.75"),
]
Seconds = Annotated[
    float, Field(gt=0, le=10**6), _Number, Expects("SECONDS", "seconds above 0, such as 30")
]
Size = Annotated[
    int,
    Field(lt=2**62),
    BeforeValidator(_to_bytes),
    WithJsonSchema({"type": ["string", "integer"], "examples": ["4GiB", "512 MB"]}),
    Expects("SIZE", "a size such as 4GiB, 512MB or a number of bytes"),
]
Count = Annotated[int, int_range(1), _Number, Expects("N", "a whole number of 1 or more")]
CountOrZero = Annotated[int, int_range(0), _Number, Expects("N", "a whole number of 0 or more")]
Threads = Annotated[int, int_range(1, 1024), _Number, Expects("N", "from 1 to 1024 threads")]
Window = Annotated[int, int_range(16), _Number, Expects("N", "a whole number of 16 or more")]
Port = Annotated[int, int_range(0, 65535), _Number, Expects("PORT", "a port from 0 to 65535")]
Bits = Annotated[Literal[2, 4, 8], BeforeValidator(_to_int), Expects("BITS", "2, 4 or 8")]
Switch = Annotated[bool, BeforeValidator(_normalise_word), Expects("", "true or false")]
Text = Annotated[
    str,
    Field(pattern=r"^[^\x00-\x1f]+$", coerce_numbers_to_str=True),
    Expects("TEXT", "one line of text"),
]
Secret = Annotated[
    str,
    Field(pattern=r"^[^\x00-\x1f]+$", coerce_numbers_to_str=True),
    BeforeValidator(_check_secret),
    Expects("TEXT", "one line of text, or remove the setting to have no key"),
]
_Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$"), BeforeValidator(_check_text)]
ModelName = Annotated[_Name, Expects("TEXT", "a Hugging Face id or a folder's path")]
Revision = Annotated[
    str,
    Field(pattern=r"^\w[\w.+@-]*(/\w[\w.+@-]*)*$"),  # the cache makes a path of it
    BeforeValidator(_check_text),
    Expects("REVISION", "the name of a branch or tag, or a commit's hash"),
]
Host = Annotated[_Name, Expects("TEXT", "an address or a host name, such as 127.0.0.1")]
Folder = Annotated[_Name, AfterValidator(_as_path), Expects("DIR", "a folder's path")]
File = Annotated[_Name, AfterValidator(_as_path), Expects("FILE", "a file's path")]
Texts = Annotated[
    tuple[str, ...],
    BeforeValidator(_split_words),
    Expects("A,B", "a list, or words with commas between"),
]
Hosts = Annotated[
    tuple[Annotated[str, AfterValidator(_check_host)], ...],
    BeforeValidator(_split_words),
    Expects("HOST,HOST", "host names, each with or without a port, with commas between"),
]
Split = Annotated[
    Literal["pipeline", "tensor"],
    BeforeValidator(_normalise_word),
    Expects("SPLIT", "pipeline or tensor"),
]
Transport = Annotated[
    Literal["ring", "nccl", "jaccl"],
    BeforeValidator(_normalise_word),
    Expects("NAME", "ring, nccl or jaccl"),
]
Temperature = Annotated[float, Field(ge=0, le=2), _Number, Expects("X", "a number from 0 to 2")]
Probability = Annotated[float, Field(ge=0, le=1), _Number, Expects("P", "a number from 0 to 1")]
TopK = Annotated[int, int_range(-1), _Number, Expects("N", "a whole number, or 0 for all tokens")]
Penalty = Annotated[float, Field(ge=-2, le=2), _Number, Expects("X", "a number from -2 to 2")]
PenaltyFactor = Annotated[
    float, Field(ge=0.01, le=100), _Number, Expects("X", "a number from 0.01 to 100; 1 is off")
]
Effort = Annotated[
    Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"],
    BeforeValidator(_normalise_word),
    Expects("EFFORT", "none, minimal, low, medium, high, xhigh or max"),
]
JsonObject = Annotated[
    dict[str, JsonValue],
    BeforeValidator(_parse_json),
    WithJsonSchema({"type": ["object", "string"]}),
    Expects("JSON", """a table, or a JSON object such as '{"enable_thinking": false}'"""),
]
DType = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    BeforeValidator(_normalise_word),
    Expects("DTYPE", "auto, float32, bfloat16 or float16"),
]
Task = Annotated[
    Literal["auto", "generate", "embed", "rerank"],
    BeforeValidator(_normalise_word),
    Expects("TASK", "auto, generate, embed or rerank"),
]
