import tracemalloc

import pytest

from infopt.errors import UsageError
from infopt.runtime.decoding import template
from infopt.runtime.decoding.template import ChatTemplate
from tests.tiny import tiny_tokenizer

CHAT = [{"role": "user", "content": "Hi <b>\n there", "extra": {"b": [1, 2.5], "a": "é"}}]


def doubling(start, step):
    return f"{{% set n = namespace(x={start}) %}}{{% for _ in range(99) %}}{step}{{% endfor %}}{{{{ n.x }}}}"


@pytest.mark.parametrize(
    "source",
    [
        "{% for key, value in messages[0].extra | dictsort %}{{ loop.revindex }}{{ key }}{{ value }}{% endfor %}",
        "{{ messages | tojson(indent=2) }}{{ messages[0].extra | tojson(sort_keys=true, ensure_ascii=true) }}",
        "{% macro f(x) %}{{ x }}{% if x %}{{ f(x - 1) }}{% endif %}{% endmacro %}{{ f(3) * 2 }}{{ 2 ** 5 % 7 }}",
        "{% set a, b = 1, 2 %}{% set c | upper %}x{{ a }}{% endset %}{% set d %}y{% endset %}{{ c ~ b ~ d ~ none }}",
        "{{ '%s %03d' % ('a', 7) }}{{ '{} {:>4} {{}}'.format(1700000000, 'b') }}{{ '%s' | format(3) }}",
        "{{ messages | map(attribute='role') | map('center', 8) | join(', ') }}{{ '-'.join('ab' | map('upper')) }}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}{{ missing }}",
        "{% for x in range(9) if x is odd %}{% if x > 5 %}{% break %}{% endif %}{{ x }}{% else %}-{% endfor %}",
        "{{ messages[0].content | indent(2) | replace('<b>', 5) | e }}{{ messages[0].content.replace(' ', '')[::-1] }}",
        "{{ dict.fromkeys('ab', 1) }}{{ dict(c=1) }}{{ namespace({'a': 1}, b=2).b }}",
        "{{ messages | selectattr('role', 'eq', 'user') | list | length }}{{ (messages | reverse | first).role }}",
    ],
)
def test_templates_render_as_in_transformers(source):
    expected = tiny_tokenizer().apply_chat_template(CHAT, chat_template=source, tokenize=False)
    assert ChatTemplate(source).render(CHAT) == expected


def test_a_long_chat_may_be_gathered_message_by_message():
    source = (
        "{% set n = namespace(all=[], text='') %}{% for m in messages %}{% set n.all = n.all + [m] %}"
        "{% set n.text = n.text ~ m.content %}{% endfor %}{{ n.text }}"
    )
    assert len(ChatTemplate(source).render([{"role": "user", "content": "x" * 4000} for _ in range(500)])) == 2 * 10**6


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% set _ = f(n - 1) and f(n - 1) %}{% endif %}x{% endmacro %}{{ f(60) }}",
        "{% for a in range(99999) %}{{ 'x' * 999999 }}{% endfor %}",
        "{% set x %}{% for a in range(99999) %}{{ 'x' * 999999 }}{% endfor %}{% endset %}",
        "{{ 'x' * 10**10 }}",
        "{{ 10**10 * [1] }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'x' | center(10000000000) }}",
        "{{ 'x'.zfill(10**10) }}",
        "{{ '%9999999999s' % 1 }}",
        "{{ '%*s' | format(10**10, 1) }}",
        "{{ '{:9999999999}'.format(1) }}",
        "{{ '{:{}}'.format(1, 10**10) }}",
        "{{ ('{0}' * 99999).format('x' * 99999) }}",
        "{{ ('x' * 99999).replace('x', 'x' * 99999) }}",
        "{{ ('x' * 99999) | replace(old='', new='x' * 99999) }}",
        "{{ ('x' * 99999).join('x' * 99999) }}",
        "{{ range(99999) | map('string') | join('x' * 99999) }}",
        "{{ range(99999) | map('center', 999999) | list }}",
        "{{ ('x\n' * 99999) | indent(99999) }}",
        "{{ [1] | batch(10**10, 0) | list }}",
        "{{ messages | tojson(indent=10**10) }}",
        "{{ {}.fromkeys(range(99999), 'x' * 99999) }}",
        doubling("'x'", "{% set n.x = n.x + n.x %}"),
        doubling("'x'", "{% set n.x = n.x ~ n.x %}"),
        doubling("'x'", "{% set n.x %}{{ n.x }}{{ n.x }}{% endset %}"),
        doubling("1", "{% set n.x = [n.x, n.x] %}"),
        doubling("1", "{% set n.x = dict(a=n.x, b=n.x) %}"),
        doubling("3", "{% set n.x = n.x * n.x %}"),
    ],
)
def test_a_template_that_runs_on_or_builds_too_much_is_stopped(source, monkeypatch):
    monkeypatch.setattr(template, "MAX_SECONDS", 0.3)
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="was stopped"):
            ChatTemplate(source).render(CHAT)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("x" * 2**19, "limit is 262,144"),
        ("{% for %}", "cannot be compiled"),
        ("{{ " + "(" * 5000, "cannot be compiled"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ range(10**9) }}", "Range too big"),
        ("{{ 1 / 0 }}", "division"),
        ("{{ namespace(__html__=1) }}", "unsafe"),
        ("{{ dict['x'].update(messages[0], a=1) }}", "no attribute"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_template_is_explained(source, cause):
    with pytest.raises(UsageError, match=cause):
        ChatTemplate(source).render(CHAT)
