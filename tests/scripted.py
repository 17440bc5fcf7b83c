"""A model that says what a test tells it to, in any of the formats that real ones write tool calls in."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
from tokenizers import AddedToken

from infopt.capture.sources.tokenizer import text_files
from infopt.ir.signature import MAIN
from infopt.runtime.decoding.replies.markers import MARKER
from infopt.runtime.engine import Engine
from infopt.runtime.executor import Executor, Result
from infopt.runtime.model import Model
from infopt.runtime.speculation.lookup import Lookup
from infopt.runtime.speculation.recycling import Recycling
from tests.tiny import tiny_tokenizer


def template(text="{{ m.content }}", calls="", reasoning="", prompt=""):
    """A short model-written template with a family's way of writing a reply. `calls` can loop over `calls`."""
    return (
        "{% if tools %}<|turn|>tools: {{ tools | tojson }}</s>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}:{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        "{% set calls = m.tool_calls or [] %}{% set thought = m.reasoning_content %}"
        f"{{% if thought %}}{reasoning}{{% endif %}}{{% if m.content %}}{text}{{% endif %}}"
        f"{{% if calls %}}{calls}{{% endif %}}"
        "{% endif %}</s>{% endfor %}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant:{prompt}{{% endif %}}"
    )


def each(call, between=""):
    separator = f"{{{{ {between!r} if not loop.first }}}}"
    return f"{{% for call in calls %}}{{% set f = call.function %}}{separator}{call}{{% endfor %}}"


ARGUMENTS, THINK = "{{ f.arguments | tojson }}", "<think>\n{{ thought }}\n</think>\n\n"
AS_JSON = '{"name": "{{ f.name }}", "arguments": ' + ARGUMENTS + "}"
ONLY_ONE = "{{ raise_exception('One call at a time.') if calls | length > 1 }}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k, x in v | dictsort %}{{ "," if not loop.first }}{{ k }}:{{ value(x) }}{% endfor %}{{ "}" }}'
    '{% elif v is iterable %}[{% for x in v %}{{ "," if not loop.first }}{{ value(x) }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
PARAMETERS = (
    "{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n"
    "{% endfor %}"
)
TEMPLATES = {
    "hermes": template(calls=each(f"<tool_call>\n{AS_JSON}\n</tool_call>", "\n"), reasoning=THINK),
    "qwen-xml": template(
        calls=each(f"<tool_call>\n<function={{{{ f.name }}}}>\n{PARAMETERS}</function>\n</tool_call>", "\n"),
        reasoning=THINK,
        prompt="<think>\n{{ '\n</think>\n\n' if enable_thinking is false }}",
    ),
    "llama": template(calls=ONLY_ONE + each(AS_JSON.replace('"arguments"', '"parameters"'))),
    "mistral": template(
        calls=each(
            "{{ raise_exception('Ids have 9 characters.') if call.id | length != 9 }}"
            f"[TOOL_CALLS]{{{{ f.name }}}}[CALL_ID]{{{{ call.id }}}}[ARGS]{ARGUMENTS}"
        )
    ),
    "mistral-list": template(calls="[TOOL_CALLS][" + each(AS_JSON[:-1] + ', "id": "{{ call.id }}"}', ", ") + "]"),
    "gemma": GEMMA_VALUE
    + template(
        calls=each("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        reasoning="<|channel>thought\n{{ thought }}\n<channel|>",
    ),
    "harmony": template(
        text="<|channel|>final<|message|>{{ m.content }}",
        calls=ONLY_ONE + each(f" to=functions.{{{{ f.name }}}}<|channel|>commentary json<|message|>{ARGUMENTS}"),
        reasoning="<|channel|>analysis<|message|>{{ thought }}<|end|><|start|>assistant",
    ),
    "python": template(
        calls="<|tool_call_start|>["
        + each(
            "{{ f.name }}({% for k, v in f.arguments.items() %}{{ ', ' if not loop.first }}{{ k }}={{ v | tojson }}"
            "{% endfor %})",
            ", ",
        )
        + "]<|tool_call_end|>"
    ),
}


@cache
def tokenizer_for(source, markers_are_tokens=True):
    """Those with a bar or in capitals are special, as in real tokenizers. A tag with `=` is never one token."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = source
    markers = {*MARKER.findall(source), *["<|constrain|>"] * ("<|channel|>" in source)}
    markers = sorted(x for x in markers if "=" not in x and "{" not in x and (markers_are_tokens or x == "<|turn|>"))
    tokenizer.add_tokens([AddedToken(x, special="|" in x or x.isupper(), normalized=False) for x in markers])
    return tokenizer


class Scripted(Executor):
    """Each prompt is answered with the next of `replies`. Past that, the logits are noise that favours punctuation."""

    def __init__(self, signature, tokenizer):
        super().__init__(signature, 4)
        self.replies, self.prompts, self.steps, self._tokenizer = [], [], 0, tokenizer
        self._scripts, self._tokens = {}, {}
        self._leaning = np.zeros(signature.vocabulary, np.float32)
        self._leaning[[*tokenizer.encode('"}],', add_special_tokens=False), tokenizer.eos_token_id]] = 2
        self._leaning[list(tokenizer.added_tokens_decoder)] = 2

    def _run(self, graph, placements, top_k):
        self.steps, rows = self.steps + 1, []
        for placed in placements:
            tokens = self._tokens[placed.slot] = [*self._tokens.get(placed.slot, [])[: placed.cached], *placed.tokens]
            if placed.prompt and placed.wanted:
                self.prompts.append(self._tokenizer.decode(tokens))
                reply = self.replies.pop(0) + self._tokenizer.eos_token if self.replies else ""
                ids = self._tokenizer.encode(reply, add_special_tokens=False)
                self._scripts[placed.slot] = dict(enumerate(ids, len(tokens) - 1))
            for index in placed.wanted:
                position = placed.positions[index]
                noise = np.random.default_rng([position, placed.tokens[index]]).random(len(self._leaning), np.float32)
                rows.append(logits := 3 * noise + self._leaning)
                if position in self._scripts[placed.slot]:
                    logits[self._scripts[placed.slot][position]] = 50
        logits = np.array(rows, np.float32).reshape(-1, len(self._leaning))
        hidden = np.zeros((len(rows), 1), np.float32)
        if not top_k:
            return Result(hidden, logits)
        ids = np.argsort(-logits, kind="stable")[:, :top_k]
        return Result(hidden, np.take_along_axis(logits, ids, 1), ids)

    def _copy(self, source, target, length):
        self._tokens[target] = self._tokens[source][:length]

    def _move(self, slot, sources, targets):
        for source, target in zip(sources, targets, strict=True):
            self._tokens[slot][target] = self._tokens[slot][source]

    def _truncate(self, slot, length):
        pass

    _read = None


def scripted_model(signature, tokenizer, **changes):
    """`signature` is any dense model's. `changes` are to the text files."""
    graphs = {MAIN: replace(signature.graphs[MAIN], logits=len(tokenizer))}
    signature = replace(signature, vocabulary=len(tokenizer), max_context=2**14, graphs=graphs)
    artifact = SimpleNamespace(
        text_files=replace(text_files(tokenizer, False), **changes),
        manifest=SimpleNamespace(signature=signature, generation={"max_new_tokens": 600}),
    )
    build = SimpleNamespace(backend=SimpleNamespace(name="scripted", device="cpu"))
    return Model(Engine(artifact, build, Scripted(signature, tokenizer), [Lookup(), Recycling()]), 1)


def tool(name, /, **properties):
    """The first property is required."""
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": f"Does {name}.", "parameters": parameters}}


def hermes_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


WEATHER = tool("weather", city={"type": "string", "description": "Where."}, days={"type": "integer", "description": ""})
QUESTION = [{"role": "user", "content": "Well?"}]
