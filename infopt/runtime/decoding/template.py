"""Renders a chat template as transformers does, within limits of time and size.

A template comes with the model, and Jinja's sandbox bounds neither its loops nor what it builds. So each loop, each
piece of output and each expression that builds a value reports to a meter, and a call whose result could be far larger
than its arguments is checked before it is made.
"""

import contextlib
import functools
import json
import re
import string
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes

from infopt.errors import UsageError

MAX_SOURCE = 2**18
"""Characters."""
MAX_SECONDS, SECONDS_PER_MESSAGE = 2.0, 0.001
"""Of the rendering thread's CPU time, so that a busy machine refuses nothing."""
MAX_GROWTH, MAX_ADDED = 4, 2**20
"""Any value, and the prompt, may have so many times the messages' characters, and so many more."""
_MOST_IN_ALL = 32
"""All that is output or that calls return may add up to this many of the largest values."""
_MOST_BITS = 2**12

_TAKE_A_SIZE = {"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes", "round"}
_REPEAT_AN_ARGUMENT = {"indent", "wordwrap", "expandtabs", "translate", "tojson", "urlize"}


class ChatTemplate:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE:
            raise UsageError(f"The model's chat template has {len(source):,} characters. The limit is {MAX_SOURCE:,}.")
        self.source, sandbox = source, _Sandbox()
        self._template = _metered(  # Compiling evaluates constant expressions.
            _Meter([]), lambda: sandbox.from_string(_AddMeter().visit(sandbox.parse(source))), "cannot be compiled"
        )

    def render(self, messages: Sequence[Any], **variables: Any) -> str:
        render = functools.partial(self._template.render, messages=messages, **variables)
        return _metered(_Meter([*messages, *variables.values()]), lambda: _built(render()), "refused these messages")


class _OverLimit(UsageError):
    pass


class _Meter:
    def __init__(self, messages: Sequence[Any]) -> None:
        self._known: dict[int, int] = {}
        """The messages' sizes by identity, since a template may list them again and again."""
        self._known = {id(message): self.size(message, 2**62) for message in messages}
        self.most = MAX_ADDED + MAX_GROWTH * sum(self._known[id(message)] for message in messages)
        self._total, self._seconds = 0, MAX_SECONDS + SECONDS_PER_MESSAGE * len(messages)
        self._deadline, self._cpu_deadline = time.monotonic() + self._seconds, time.thread_time() + self._seconds

    def check(self, size: int = 0) -> None:
        if size > self.most:
            self._refuse_size()
        if time.monotonic() > self._deadline and time.thread_time() > self._cpu_deadline:  # The first is quicker.
            raise _OverLimit(f"The model's chat template was stopped after running for {self._seconds:.0f} s.")

    def spend(self, size: int) -> None:
        self._total += size
        if self._total > _MOST_IN_ALL * self.most:
            self._refuse_size()

    def size(self, value: Any, most: int | None = None) -> int:
        """About as many characters as it would print as. Counting stops once that is past the limit."""
        total, pending, most = 0, [value], most or self.most
        while pending and total <= most:
            each = pending.pop()
            if isinstance(each, str | bytes | range):
                total += len(each) + 1
            elif id(each) in self._known:
                total += self._known[id(each)]
            elif isinstance(each, Collection):
                pending += each.items() if isinstance(each, dict) else each
                total += len(each) + 1
            else:
                total += each.bit_length() // 3 if isinstance(each, int) else 1
        return total

    def _refuse_size(self) -> NoReturn:
        raise _OverLimit(f"The model's chat template was stopped, since it builds more than {self.most:,} characters.")


_meter: ContextVar[_Meter] = ContextVar("meter")


def _metered(meter: _Meter, action: Callable[[], Any], failure: str) -> Any:
    earlier = _meter.set(meter)
    try:
        return action()
    except _OverLimit:
        raise
    except Exception as error:  # A template is a program, and can fail as any can.
        raise UsageError(f"The model's chat template {failure}: {str(error)[:500]}") from None
    finally:
        _meter.reset(earlier)


def _built(value: Any) -> Any:
    meter = _meter.get()
    meter.check(meter.size(value))
    return value


def _kept(value: Any) -> Any:
    """For values that can pile up unseen: in the output, or in what a filter maps."""
    _meter.get().spend(len(value) if isinstance(value, str | bytes) else 0)
    return _built(value)


def _printed(value: Any) -> str:
    return _kept(str(value))


def _looped(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _meter.get().check()
        yield item


class _AddMeter(jinja2.visitor.NodeTransformer):
    """Meters what the sandbox has no hook for."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _through(_looped, node.iter)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        node.nodes = [_through(_printed, self.visit(child)) for child in node.nodes]
        return node

    def visit_AssignBlock(self, node: nodes.AssignBlock) -> nodes.Node:
        self.generic_visit(node)
        node.filter = nodes.Filter(node.filter, _built.__name__, [], [], None, None, lineno=node.lineno)
        return node

    def _visit_builder(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        return node if getattr(node, "ctx", "load") != "load" else _through(_built, node)

    visit_Concat = visit_List = visit_Tuple = visit_Dict = _visit_builder


def _through(function: Callable[..., Any], node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, function.__name__, [], [], None, None, lineno=node.lineno, environment=node.environment)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        extensions = [jinja2.ext.loopcontrols, _GenerationTag]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
        self.filters = {name: _checked(name, each) for name, each in (self.filters | {"tojson": _to_json}).items()}
        self.filters |= {each.__name__: each for each in (_built, _printed, _looped)}
        self.globals |= {"raise_exception": _refuse, "strftime_now": _now, "namespace": _Namespace}
        self.globals |= {"dict": _Dict(), "tools": None, "documents": None}
        del self.globals["lipsum"]

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps `str.format`.
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            if method.__name__ == "join":
                arguments = tuple(map(list, arguments))
            _foresee(method.__name__, subject, arguments, options)
        return _kept(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        meter, counts = _meter.get(), [each for each in (left, right) if isinstance(each, int)]
        if len(counts) == 2:
            if left.bit_length() * (right if operator == "**" else 1) > _MOST_BITS:
                raise _OverLimit(f"The model's chat template was stopped at a number of over {_MOST_BITS} bits.")
        elif operator == "*" and counts:
            meter.check(counts[0] * (meter.size(right if isinstance(left, int) else left) - 1))
        elif operator == "%" and isinstance(left, str | bytes):
            _foresee("format", left, [right], {})
        return _built(super().call_binop(context, operator, left, right))


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Some filters are given Jinja's context first.

    @functools.wraps(function)
    def checked(*given: Any, **options: Any) -> Any:
        subject, *arguments = given[first:]
        if isinstance(subject, Iterator):
            subject = _built(list(_looped(subject))) if name in ("join", "sum") else _looped(subject)
        _foresee(name, subject, arguments, options)
        return _kept(function(*given[:first], subject, *arguments, **options))

    return checked


def _foresee(name: str, subject: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Refuse a filter or a method before it builds too much.

    An estimate that may be far too high is held to the total for all values. The result is measured afterwards.
    """
    meter, given = _meter.get(), [*arguments, *(value for key, value in options.items() if key[:1] != "_")]
    count = max((abs(each) for each in given if isinstance(each, int)), default=0)
    if name in _TAKE_A_SIZE:
        meter.check(count)
    elif name in _REPEAT_AN_ARGUMENT:
        meter.check(meter.size(subject) * max(count, meter.size(given)) // _MOST_IN_ALL)
    elif name == "replace" and given:
        old = options.get("old", given[0])
        places = subject.count(old) if isinstance(subject, bytes) else str(subject).count(str(old))
        meter.check(places * (meter.size(given) - meter.size(old)) // _MOST_IN_ALL)
    elif name == "join" and given:
        meter.check(len(subject) * len(given[0]))
    elif name in ("format", "format_map"):
        meter.check(len(re.findall("[{%]", str(subject))) * meter.size(given) // _MOST_IN_ALL)
        for width in _field_widths(str(subject)):
            meter.check(int(width) * len(subject) if width.isdecimal() else meter.most + 1)


def _field_widths(form: str) -> list[str]:
    """Widths and precisions in either style of format string. One that an argument gives is "*" or "{"."""
    specs = re.findall(r"%(?:\([^)]*\))?([-#+ \d.*]*)", form)
    with contextlib.suppress(ValueError):  # It may be of the other style.
        for _, _, spec, _ in string.Formatter().parse(form):
            specs.append(spec or "")
    return re.findall(r"\d+|[*{]", " ".join(specs))


class _Dict:
    """Given the class itself, a template could reach the methods that change a dict."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **items: Any) -> dict[Any, Any]:
        return dict(*pairs, **items)


class _Namespace(jinja2.utils.Namespace):
    def __init__(self, /, *pairs: Any, **items: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **items).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):  # Python and Jinja look such names up, and call what they find.
            raise jinja2.sandbox.SecurityError(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        return "<Namespace>"  # It can change after it was measured.


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _now(form: str) -> str:
    return datetime.now().strftime(form)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
