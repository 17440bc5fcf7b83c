"""Runs rows through a model's scheduler, and writes a line for each as it finishes."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from infopt.runtime.model import Model
from infopt.runtime.scheduler import MAX_RUNNING
from infopt.serve.api.protocol import ApiError, Body, Json
from infopt.serve.api.replies import Reply, joined, token_fields, usage_fields
from infopt.serve.api.work import Delta, Work
from infopt.serve.bulk.rows import Row, Settings, body_of, extras, is_openai

_UNSAFE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


@dataclass(frozen=True)
class _Task:
    row: Row
    fields: Json
    body: Body
    work: Work


def answer(model: Model, rows: Iterable[Row], settings: Settings) -> Iterator[str]:
    """It must be the model's only user. Rows are tokenized only as the scheduler gets short of them."""
    scheduler, coming, tasks = model._scheduler, iter(rows), list[_Task]()
    while True:
        while len(scheduler.waiting) < MAX_RUNNING and len(tasks) < 4 * MAX_RUNNING and (row := next(coming, None)):
            fields: Json = {}
            try:
                body = body_of(fields := row.fields(), settings.as_chat)
                work = Work(model, body.job(settings.defaults(fields)), group="bulk")
                tasks.append(_Task(row, fields, body, work))
            except Exception as error:
                yield _line(row, fields, _failure(error, fields))
                continue
            for request in tasks[-1].work.requests:
                scheduler.submit(request)
        if not tasks:
            return
        scheduler.step()
        for task in [task for task in tasks if task.work.is_done]:
            tasks.remove(task)
            for request in task.work.requests:
                scheduler.release(request)
            yield _line(task.row, task.fields, _outcome(task, settings))


def _outcome(task: _Task, settings: Settings) -> Json:
    try:
        update = task.work.update()
    except Exception as error:
        return _failure(error, task.fields)
    if is_openai(task.fields):
        body = Reply(task.body, settings.model_name).whole([update])
        return {
            "id": body["id"],
            "response": {"status_code": 200, "request_id": body["id"], "body": body},
            "error": None,
        }
    choices = list(map(_choice, joined([update])))
    is_one = len(choices) == 1 and task.fields.get("n") is None
    return (choices[0] if is_one else {"choices": choices}) | {"usage": usage_fields(update.usage)}


def _choice(delta: Delta) -> Json:
    logprobs = {} if delta.tokens is None else {"logprobs": token_fields(delta.tokens)}
    return {"text": delta.text, "finish_reason": delta.finish_reason, **logprobs}


def _failure(error: Exception, fields: Json) -> Json:
    return ({"response": None} if is_openai(fields) else {}) | ApiError.of(error).body


def _line(row: Row, fields: Json, outcome: Json) -> str:
    own = {name: fields[name] for name in ("id", "custom_id") if name in fields}
    extra = {"extra": found} if (found := extras(fields)) else {}
    line = json.dumps({"line": row.line, **own, **outcome, **extra, "key": row.key}, ensure_ascii=False)
    # Half a surrogate pair cannot be written as it is, and some readers end a line at the others.
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", line)
