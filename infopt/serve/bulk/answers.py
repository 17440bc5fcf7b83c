"""Runs rows through an engine, and writes a line for each as it finishes."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from infopt.runtime.engine import Engine
from infopt.runtime.scheduler import MAX_RUNNING
from infopt.serve.api.completion_reply import joined, other_parts, token_fields, usage_fields
from infopt.serve.api.protocol import ApiError, Body, Json
from infopt.serve.api.request_group import Delta, RequestGroup
from infopt.serve.api.routes import ROUTES
from infopt.serve.bulk.rows import JobSettings, Row, body_of, extras, is_openai

_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class _Task:
    row: Row
    fields: Json
    body: Body
    group: RequestGroup


def answer(engine: Engine, rows: Iterable[Row], settings: JobSettings) -> Iterator[str]:
    """It must be the engine's only user. Rows are tokenized only as its queue runs low."""
    coming, tasks = iter(rows), list[_Task]()
    while True:
        while _has_room(engine, tasks) and (row := next(coming, None)):
            fields: Json = {}
            try:
                body = body_of(fields := row.fields(), settings.as_chat)
                group = RequestGroup(engine, body.params(settings.defaults(fields)), group="bulk")
                tasks.append(_Task(row, fields, body, group))
            except Exception as error:
                yield _line(row, fields, _failure(error, fields))
                continue
            group.submit()
        if not tasks:
            return
        engine.step()
        for task in tasks:
            task.group.advance()
        for task in [task for task in tasks if task.group.is_done]:
            tasks.remove(task)
            task.group.cancel()
            yield _line(task.row, task.fields, _outcome(task, settings))


def _has_room(engine: Engine, tasks: list[_Task]) -> bool:
    return len(tasks) < 4 * MAX_RUNNING and engine.statistics().waiting < MAX_RUNNING


def _outcome(task: _Task, settings: JobSettings) -> Json:
    try:
        update = task.group.update()
    except Exception as error:
        return _failure(error, task.fields)
    if is_openai(task.fields):
        body = ROUTES[task.fields["url"]].reply(task.body, settings.model_name).whole([update])
        return {
            "id": body["id"],
            "response": {"status_code": 200, "request_id": body["id"], "body": body},
            "error": None,
        }
    choices = list(map(_choice, joined([update])))
    is_one = len(choices) == 1 and (task.fields.get("n") is None or "candidates" in choices[0])
    return (choices[0] if is_one else {"choices": choices}) | {"usage": usage_fields(update.usage)}


def _choice(delta: Delta) -> Json:
    logprobs = {} if delta.tokens is None else {"logprobs": token_fields(delta.tokens)}
    return {
        "text": delta.text,
        **other_parts(delta),
        "finish_reason": delta.finish_reason,
        **logprobs,
        **delta.extensions,
    }


def _failure(error: Exception, fields: Json) -> Json:
    return ({"response": None} if is_openai(fields) else {}) | ApiError.of(error).body


def _line(row: Row, fields: Json, outcome: Json) -> str:
    own = {name: fields[name] for name in ("id", "custom_id") if name in fields}
    extra = {"extra": found} if (found := extras(fields)) else {}
    line = json.dumps({"line": row.line, **own, **outcome, **extra, "key": row.key}, ensure_ascii=False)
    # Half a surrogate pair cannot be written as it is, and some readers end a line at the others.
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line)
