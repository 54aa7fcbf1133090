"""Offsets into arrays, as sums of bounded variables.

A reshape, transpose or broadcast divides an offset and takes remainders. The bounds let most of
that cancel, which shows when all the threads of a block need the same element.
"""

from math import gcd
from typing import NamedTuple


class Code(NamedTuple):
    """An expression in a generated kernel."""

    text: str
    lanes: int = 0  # how many different values a block's threads hold; 0 if they all hold one
    phase: int = 0  # 0 needs weights alone, 1 the kernel's inputs, and each barrier adds one


def combine(template: str, *parts: Code) -> Code:
    lanes = phase = 0
    for part in parts:
        lanes, phase = max(lanes, part.lanes), max(phase, part.phase)
    return Code(template.format(*[part.text for part in parts]), lanes, phase)


class _Term(NamedTuple):
    variable: Code
    size: int  # the variable is below this
    factor: int


class Index:
    """An unsigned sum, whose terms are never negative."""

    __slots__ = ("offset", "terms")

    def __init__(self, offset: int = 0, terms: tuple[_Term, ...] = ()) -> None:
        self.offset, self.terms = offset, terms

    @classmethod
    def below(cls, size: int, variable: Code) -> "Index":
        return cls(0, (_Term(variable, size, 1),) if size > 1 else ())

    @property
    def key(self) -> tuple[int, tuple[_Term, ...]]:
        return self.offset, self.terms

    @property
    def most(self) -> int:
        return self.offset + sum((size - 1) * factor for _, size, factor in self.terms)

    @property
    def code(self) -> Code:
        parts = ["{}" if factor == 1 else f"{{}} * {factor}u" for _, _, factor in self.terms]
        parts += [f"{self.offset}u"] if self.offset or not parts else []
        return combine(f"({' + '.join(parts)})", *(term.variable for term in self.terms))

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return Index(self.offset + other, self.terms)
        return Index(self.offset + other.offset, tuple(sorted(self.terms + other.terms)))

    def __mul__(self, times: int) -> "Index":
        if times < 2:
            return self if times else Index()
        terms = tuple(_Term(code, size, factor * times) for code, size, factor in self.terms)
        return Index(self.offset * times, terms)

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        if divisor == 1:
            return self, Index()
        whole, rest = self._split(divisor)
        if rest.most < divisor:
            return whole, rest
        # With low < unit, (high * unit + low) / divisor does not depend on low.
        for unit in sorted({gcd(term.factor, divisor) for term in rest.terms} - {1}, reverse=True):
            high, low = rest._split(unit)
            if low.most < unit:
                quotient, remainder = divmod(high, divisor // unit)
                return whole + quotient, remainder * unit + low
        code = rest.code
        quotient = Index.below(rest.most // divisor + 1, combine(f"({{}} / {divisor}u)", code))
        return whole + quotient, Index.below(divisor, combine(f"({{}} % {divisor}u)", code))

    def _split(self, unit: int) -> tuple["Index", "Index"]:
        """`high` and `low` such that this is `high * unit + low`."""
        high = tuple(_Term(c, size, f // unit) for c, size, f in self.terms if f % unit == 0)
        low = tuple(term for term in self.terms if term.factor % unit)
        return Index(self.offset // unit, high), Index(self.offset % unit, low)
