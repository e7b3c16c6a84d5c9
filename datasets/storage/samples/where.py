"""Reads a dataset yaml's `where`, such as `similarity >= 0.3 and language in [en, de]`. It runs no code."""

import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from metaloom.errors import InputError

MAX_DEPTH = 32

_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[<>=!]=|[^\s<>=!()\[\],'"]+|\S""")
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]{0,30})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None}
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_SIGNS = "<>=!()[],'\""

Fields = Mapping[str, Any]
_Test = Callable[[Fields], bool | None]
"""None where a field is missing or cannot be compared. As in SQL, `not` leaves that None."""


class Where:
    def __init__(self, text: str, place: str) -> None:
        self.names: list[str] = []
        self.found: set[str] = set()
        """The names that some sample has had a value for."""
        self.undecided: Counter[str] = Counter()
        """How often each name's value was missing, or could not be compared."""
        self._place, self._tokens, self._depth = place, _TOKEN.findall(text)[::-1], 0
        self._test = self._either()
        if self._tokens:
            raise self._expected("'and' or 'or'")

    def keeps(self, fields: Fields) -> bool:
        return bool(self._test(fields))

    def _either(self) -> _Test:
        return self._chain("or", lambda: self._chain("and", self._single, False), True)

    def _chain(self, word: str, read: Callable[[], _Test], decisive: bool) -> _Test:
        tests = [read()]
        while self._take(word):
            tests.append(read())

        def test(fields: Fields) -> bool | None:
            results = [each(fields) for each in tests]  # all of them, so that a misspelt name shows
            return decisive if decisive in results else None if None in results else not decisive

        return test if len(tests) > 1 else tests[0]

    def _single(self) -> _Test:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise InputError(f"{self._place}: nesting is deeper than the limit of {MAX_DEPTH} levels.")
        if self._take("not"):
            test = _negated(self._single())
        elif self._take("("):
            test = self._either()
            self._need(")")
        else:
            test = self._comparison()
        self._depth -= 1
        return test

    def _comparison(self) -> _Test:
        name = self._word("a field's name").strip("'\"")
        self.names.append(name)
        if sign := self._take("in", "not"):
            if sign == "not":
                self._need("in")
            test = self._one_of(name, self._values())
        elif sign := self._take("==", "=", "!="):
            test = self._one_of(name, [self._value()])
        elif sign := self._take(*_ORDERINGS):
            bound, compare = self._value(), _ORDERINGS[sign]
            test = self._on(name, lambda value: _ordered(value, bound, compare))
        else:
            test = self._on(name, lambda value: bool(value) if isinstance(value, int) else None)
        return _negated(test) if sign in ("not", "!=") else test

    def _one_of(self, name: str, wanted: list[Any]) -> _Test:
        values = {_composed(value) if isinstance(value, str) else value for value in wanted}
        texts = {str(value).lower() for value in wanted if not isinstance(value, str)}

        def test(value: Any) -> bool | None:
            if isinstance(value, list):
                return any(map(test, value))
            if isinstance(value, str):  # a label or a key is text even where it looks like a number
                return _composed(value) in values or value.lower() in texts
            return None if isinstance(value, dict) else value in values or str(value) in values

        return self._on(name, test, True if None in values else None)

    def _on(self, name: str, test: Callable[[Any], bool | None], if_missing: bool | None = None) -> _Test:
        def on_field(fields: Fields) -> bool | None:
            if (value := _looked_up(fields, name)) is not None:
                self.found.add(name)
            if (result := if_missing if value is None else test(value)) is None:
                self.undecided[name] += 1
            return result

        return on_field

    def _values(self) -> list[Any]:
        self._need("[")
        values = [self._value()]
        while self._take(","):
            values.append(self._value())
        self._need("]")
        return values

    def _value(self) -> Any:
        word = self._word("a value")
        if _NUMBER.fullmatch(word):
            return int(word) if word.lstrip("+-").isdigit() else float(word)
        return word[1:-1] if word[0] in "'\"" else _WORDS.get(word.lower(), word)

    def _word(self, what: str) -> str:
        if not self._tokens or not self._tokens[-1][:1].strip(_SIGNS) + self._tokens[-1][1:].strip("="):
            raise self._expected(what)
        return str(self._tokens.pop())

    def _take(self, *words: str) -> str:
        is_next = self._tokens and self._tokens[-1].lower() in words
        return str(self._tokens.pop().lower()) if is_next else ""

    def _need(self, word: str) -> None:
        if not self._take(word):
            raise self._expected(f"'{word}'")

    def _expected(self, what: str) -> InputError:
        spot = f"before '{self._tokens[-1][:40]}'" if self._tokens else "at the end"
        return InputError(
            f"{self._place}: expected {what} {spot}. Write it like 'score >= 0.3 and language in [en, de]'."
        )


def _composed(text: str) -> str:
    """macOS decomposes the accents in file names, and so in keys and labels."""
    return unicodedata.normalize("NFC", text)


def _negated(test: _Test) -> _Test:
    return lambda fields: None if (result := test(fields)) is None else not result


def _looked_up(fields: Fields, name: str) -> Any:
    """`a.b` is the field of that name, or else `b` inside `a`."""
    if name in fields:
        return fields[name]
    outer, _, inner = name.partition(".")
    return _looked_up(fields[outer], inner) if inner and isinstance(fields.get(outer), dict) else None


def _ordered(value: Any, bound: Any, compare: Callable[[Any, Any], bool]) -> bool | None:
    with suppress(TypeError, ValueError):
        return compare(
            float(value) if isinstance(value, str) and not isinstance(bound, str) else value, bound
        )
    return None
