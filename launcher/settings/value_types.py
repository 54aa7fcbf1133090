"""The kinds of value that a setting can take, each with the words that describe a valid one."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from launcher.settings.masking import MASK
from launcher.settings.sizes import parse_size


@dataclass(frozen=True)
class Expects:
    metavar: str
    fix: str


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it is not a number")
    if isinstance(value, str) and re.search(r"\d,\d", value):
        raise ValueError("it has a comma; write decimals with a point, and thousands plain")
    return value


def _fraction(value: Any) -> Any:
    text = str(_number(value)).strip().removesuffix("%").strip()
    if re.fullmatch(r"\d+(\.\d*)?", text) and 2 <= float(text) <= 100:
        raise ValueError(f"it looks like a percentage; {text}% is {float(text) / 100:.2f}")
    return value


def _size(value: Any) -> int:
    return parse_size(str(_number(value)))


def _word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _bits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def _words(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _quoted(value: Any) -> Any:
    if isinstance(value, int | float):
        raise ValueError("it is not text in quotes")
    return value


def _path(name: str) -> str:
    return name if name.startswith(("/", ".", "~")) else f"./{name}"  # so that it is no hub id


def _secret(value: Any) -> Any:
    if isinstance(value, str) and not value.strip():
        raise ValueError("it is empty")
    if value == MASK:
        raise ValueError("it is the mask that is printed in place of a key")
    return value


def whole(least: int, most: int = 2**31 - 1) -> Any:
    return Field(ge=least, le=most)


_Number = BeforeValidator(_number)

Fraction = Annotated[
    float,
    Field(gt=0, le=1),
    BeforeValidator(_fraction),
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
    BeforeValidator(_size),
    WithJsonSchema({"type": ["string", "integer"], "examples": ["4GiB", "512 MB"]}),
    Expects("SIZE", "a size such as 4GiB, 512MB or a number of bytes"),
]
Count = Annotated[int, whole(1), _Number, Expects("N", "a whole number of 1 or more")]
CountOrZero = Annotated[int, whole(0), _Number, Expects("N", "a whole number of 0 or more")]
Window = Annotated[int, whole(16), _Number, Expects("N", "a whole number of 16 or more")]
Port = Annotated[int, whole(0, 65535), _Number, Expects("PORT", "a port from 0 to 65535")]
Bits = Annotated[Literal[2, 4, 8], BeforeValidator(_bits), Expects("BITS", "2, 4 or 8")]
Switch = Annotated[bool, BeforeValidator(_word), Expects("", "true or false")]
Text = Annotated[
    str,
    Field(pattern=r"^[^\x00-\x1f]+$", coerce_numbers_to_str=True),
    Expects("TEXT", "one line of text"),
]
Secret = Annotated[
    str,
    Field(pattern=r"^[^\x00-\x1f]+$", coerce_numbers_to_str=True),
    BeforeValidator(_secret),
    Expects("TEXT", "one line of text, or remove the setting to have no key"),
]
_Name = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$"), BeforeValidator(_quoted)]
ModelName = Annotated[_Name, Expects("TEXT", "a Hugging Face id or a folder's path")]
Host = Annotated[_Name, Expects("TEXT", "an address or a host name, such as 127.0.0.1")]
Folder = Annotated[_Name, AfterValidator(_path), Expects("DIR", "a folder's path")]
Texts = Annotated[
    tuple[str, ...], BeforeValidator(_words), Expects("A,B", "a list, or words with commas between")
]
Split = Annotated[
    Literal["pipeline", "tensor"], BeforeValidator(_word), Expects("SPLIT", "pipeline or tensor")
]
Transport = Annotated[
    Literal["ring", "nccl", "jaccl"], BeforeValidator(_word), Expects("NAME", "ring, nccl or jaccl")
]
DType = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    BeforeValidator(_word),
    Expects("DTYPE", "auto, float32, bfloat16 or float16"),
]
