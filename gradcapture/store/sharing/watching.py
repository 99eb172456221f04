"""Values that act as the ones they wrap, and note what was asked of them.

None is a subclass of what it wraps, so that not even C code gets at the value unnoticed. The one thing that they
cannot imitate is `type(x)`; `isinstance` and `match` work.
"""

from __future__ import annotations

import contextlib
import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from gradcapture.store.sharing.graph_file import GraphFile

Question = tuple[Any, ...]
"""A function of a GraphFile, then its other arguments."""

_WHICH_FILE: Question = (operator.attrgetter("path"),)
"""No other file gives the same answer."""


class ReadLog:
    """The questions that were asked about one file, with their answers."""

    def __init__(self, file: GraphFile) -> None:
        self._file = file
        self._answers: dict[Question, object] = {}
        self._is_open = False

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        before = self._is_open
        self._is_open = True
        try:
            yield
        finally:
            self._is_open = before

    def ask(self, question: Question) -> Any:
        if not self._is_open:
            raise RuntimeError("a result of Graph.derive still reads the graph, which may be another rank's")
        if question not in self._answers:
            self._answers[question] = question[0](self._file, *question[1:])
        return self._answers[question]

    def holds_for(self, file: GraphFile) -> bool:
        return all(question[0](file, *question[1:]) == answer for question, answer in self._answers.items())


class Watched:
    """Any use of it asks `question`, whose answer decides the whole value."""

    def __init__(self, value: Any, log: ReadLog, question: Question = _WHICH_FILE) -> None:
        self._value = value
        self._log = log
        self._question = question

    def _read(self) -> Any:
        self._log.ask(self._question)
        return self._value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._read(), name)

    def __copy__(self) -> Any:
        return copy.copy(self._read())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self._read(), memo)


def peek(watched: Watched) -> Any:
    """The value, with nothing noted."""
    return watched._value


def _plain(item: Any) -> Any:
    return item._read() if issubclass(type(item), Watched) else item


def _forward(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(_plain, operands))


def _forward_reflected(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda right, left: function(_plain(left), _plain(right))


for _function in (bool, int, float, str, repr, format, hash, len, iter, reversed, abs, round, divmod):
    setattr(Watched, f"__{_function.__name__}__", _forward(_function))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "invert", "index", "getitem", "contains"):
    setattr(Watched, f"__{_name}__", _forward(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor"):
    setattr(Watched, f"__{_name}__", _forward(getattr(operator, f"__{_name}__")))
    setattr(Watched, f"__r{_name}__", _forward_reflected(getattr(operator, f"__{_name}__")))


def _members(file: GraphFile, group: int) -> tuple[int, ...]:
    return file.part.groups[group]


def _size(file: GraphFile, group: int) -> int:
    return len(file.part.groups[group])


def _same_members(file: GraphFile, first: int, second: int) -> bool:
    return file.part.groups[first] == file.part.groups[second]


class WatchedGroup(Watched):
    """A group's size, and whether it is another group, are the same on ranks whose groups have other members."""

    def __init__(self, members: Any, log: ReadLog, number: int) -> None:
        super().__init__(members, log, (_members, number))
        self._number = number

    def __len__(self) -> int:
        return self._log.ask((_size, self._number))

    def __bool__(self) -> bool:
        return len(self) > 0

    def __eq__(self, other: object) -> bool:
        if type(other) is WatchedGroup and type(other._value) is type(self._value):
            return self._log.ask((_same_members, self._number, other._number))
        return self._read() == _plain(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._read())


class WatchedSequence(Watched):
    """A tuple, for `match`, which goes by a flag on the class."""


Sequence.register(WatchedSequence)
Sequence.register(WatchedGroup)


class Term(NamedTuple):
    """A value's offset, times `scale`, plus `shift`."""

    value: int
    scale: int
    shift: int


def _evaluate(file: GraphFile, term: Term) -> int:
    return file.part.offsets.get(term.value, 0) * term.scale + term.shift


def _compare(file: GraphFile, relation: Callable[[int, int], bool], left: Term, right: Term | int) -> bool:
    return relation(_evaluate(file, left), right if isinstance(right, int) else _evaluate(file, right))


def _comparison(relation: Callable[[Any, Any], bool]) -> Callable[[WatchedOffset, Any], bool]:
    def compare(left: WatchedOffset, right: Any) -> bool:
        if type(right) is WatchedOffset:
            return left._log.ask((_compare, relation, left._term, right._term))
        if type(right) is int:
            return left._log.ask((_compare, relation, left._term, right))
        return relation(left._read(), _plain(right))

    return compare


class WatchedOffset(Watched):
    """An offset, or a byte position worked out from one.

    Under FSDP each rank fills its own slice of a buffer. Overlap depends only on how such positions compare, and that
    is the same on all ranks but the first and the last. So a comparison notes its outcome, and not its operands.
    """

    def __init__(self, number: int, log: ReadLog, term: Term) -> None:
        super().__init__(number, log, (_evaluate, term))
        self._term = term

    def __add__(self, other: Any) -> Any:
        if type(other) is not int:
            return self._read() + _plain(other)
        value, scale, shift = self._term
        return WatchedOffset(self._value + other, self._log, Term(value, scale, shift + other))

    def __mul__(self, other: Any) -> Any:
        if type(other) is not int:
            return self._read() * _plain(other)
        value, scale, shift = self._term
        return WatchedOffset(self._value * other, self._log, Term(value, scale * other, shift * other))

    def __sub__(self, other: Any) -> Any:
        if type(other) is WatchedOffset and (other._term.value, other._term.scale) == self._term[:2]:
            return self._term.shift - other._term.shift  # a length, whatever the offset
        return self + -_plain(other)

    def __hash__(self) -> int:
        return hash(self._read())

    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)
