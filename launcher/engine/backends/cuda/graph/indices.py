"""Symbolic array indices, as sums of bounded variables.

A reshape, transpose or broadcast divides an index and takes remainders. With the bounds, most of
that arithmetic cancels, which reveals when all the threads of a block need the same element.
"""

from math import gcd
from typing import NamedTuple


class Code(NamedTuple):
    """A C++ expression in a generated kernel."""

    text: str
    lanes: int = 0  # how many different values a block's threads hold; 0 if they all hold one
    phase: int = 0  # 0 if it needs only weights, 1 if the kernel's inputs, and +1 for each barrier


def combine(template: str, *parts: Code) -> Code:
    """Fill `template` with the parts. The result has their most lanes and their latest phase."""
    lanes = phase = 0
    for part in parts:
        lanes = max(lanes, part.lanes)
        phase = max(phase, part.phase)
    return Code(template.format(*[part.text for part in parts]), lanes, phase)


class _Term(NamedTuple):
    """`variable * factor`."""

    variable: Code
    size: int  # the variable's exclusive upper bound
    factor: int


class Index:
    """A flat index: a constant `offset` plus terms that are never negative."""

    __slots__ = ("offset", "terms")

    def __init__(self, offset: int = 0, terms: tuple[_Term, ...] = ()) -> None:
        self.offset = offset
        self.terms = terms

    @classmethod
    def below(cls, size: int, variable: Code) -> "Index":
        """Return the index that is `variable`, which must be less than `size`."""
        return cls(0, (_Term(variable, size, 1),) if size > 1 else ())

    @property
    def key(self) -> tuple[int, tuple[_Term, ...]]:
        """A hashable form of the index."""
        return self.offset, self.terms

    @property
    def max_value(self) -> int:
        return self.offset + sum((size - 1) * factor for _, size, factor in self.terms)

    @property
    def code(self) -> Code:
        """The index as a C++ expression."""
        parts = ["{}" if factor == 1 else f"{{}} * {factor}u" for _, _, factor in self.terms]
        if self.offset or not parts:
            parts.append(f"{self.offset}u")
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
        """Divide by a constant, cancelling as much as the bounds allow."""
        if divisor == 1:
            return self, Index()
        exact_quotient, rest = self._split(divisor)
        if rest.max_value < divisor:
            return exact_quotient, rest
        # With low < unit, (high * unit + low) / divisor does not depend on low.
        for unit in sorted({gcd(term.factor, divisor) for term in rest.terms} - {1}, reverse=True):
            high, low = rest._split(unit)
            if low.max_value < unit:
                quotient, remainder = divmod(high, divisor // unit)
                return exact_quotient + quotient, remainder * unit + low
        # Nothing more cancels, so the kernel has to divide.
        code = rest.code
        quotient = Index.below(rest.max_value // divisor + 1, combine(f"({{}} / {divisor}u)", code))
        return exact_quotient + quotient, Index.below(
            divisor, combine(f"({{}} % {divisor}u)", code)
        )

    def _split(self, unit: int) -> tuple["Index", "Index"]:
        """Return `high` and `low` such that this index is `high * unit + low`."""
        high = tuple(
            _Term(code, size, factor // unit)
            for code, size, factor in self.terms
            if factor % unit == 0
        )
        low = tuple(term for term in self.terms if term.factor % unit)
        return Index(self.offset // unit, high), Index(self.offset % unit, low)
