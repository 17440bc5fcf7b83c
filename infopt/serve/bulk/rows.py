"""Reads a job's input. A row is validated only when it is run, so that an invalid one gets an error row."""

import heapq
import json
import logging
import re
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from infopt.errors import UsageError
from infopt.serve.api.completions import SEARCH_FIELDS, ChatBody, CompletionBody
from infopt.serve.api.protocol import ApiError, Body, Json, parse_json, whole
from infopt.serve.api.routes import ROUTES
from infopt.support import plugins
from infopt.support.files import decode, plain, read_bytes
from infopt.support.hashing import content_key

_log = logging.getLogger("infopt")

MAX_FILE_BYTES = 256 * 2**20
MAX_ROW_CHARACTERS = 16 * 2**20
_DEFAULT_TOKENS = 128
"""For plain rows. Those of the Batch API have the server's defaults."""
_KNOWN = {"id", "custom_id", "max_new_tokens", *ChatBody.field_names(), *CompletionBody.field_names()}
_STRUCTURED = {"schema", "tools", "response_format", "logit_bias", "chat_template_kwargs"}
"""A string in one of these is a column of the user's own, such as a database's schema, and is not an option."""
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class JobSettings:
    """Everything besides the row that determines its output."""

    model_name: str
    model_digest: str
    flags: Json
    """The options of `generate` that the command was given."""
    as_chat: bool

    def defaults(self, fields: Json) -> Json:
        """For the options that a row leaves out."""
        return self.flags if is_openai(fields) else {"max_new_tokens": _DEFAULT_TOKENS} | self.flags

    def salt(self, fields: Json) -> str:
        """Part of the row's key. Changing this text would stop existing output files from resuming."""
        defaults = dict(sorted(self.defaults(fields).items()))
        return f"Settings(model_digest={self.model_digest!r}, defaults={defaults!r}, as_chat={self.as_chat})"


@dataclass(frozen=True)
class Row:
    line: int
    key: str
    """A hash of the row and the settings."""
    text: str
    former_key: str | None = None
    """Its key in older output files, where Batch API rows had the defaults of plain rows."""

    def fields(self) -> Json:
        if len(self.text) > MAX_ROW_CHARACTERS:
            raise ApiError(413, f"This row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")
        if _UNDECODED.search(self.text):
            raise ApiError(400, "This line is not UTF-8, as the rest of the file is.", "invalid_json")
        found = parse_json(self.text)
        if not isinstance(found, dict | str):
            raise ApiError(400, "A row must be a JSON object with 'prompt' or 'messages', or a string.")
        return found if isinstance(found, dict) else {"prompt": found}


def is_openai(fields: Json) -> bool:
    """Whether the row is in the format of OpenAI's Batch API."""
    return {"url", "body"} <= fields.keys() and not {"prompt", "messages"} & fields.keys()


def extras(fields: Json) -> Json:
    return {} if is_openai(fields) else {name: value for name, value in fields.items() if not _is_option(name, fields)}


def _is_option(name: str, fields: Json) -> bool:
    if name in SEARCH_FIELDS:  # Many files have columns of their own with these names, above all "answer".
        return isinstance(strategy := fields.get("strategy"), str) and strategy in plugins.installed("strategy")
    return name in _KNOWN and not (name in _STRUCTURED and isinstance(fields[name], str))


def body_of(fields: Json, as_chat: bool) -> Body:
    if is_openai(fields):
        if (route := ROUTES.get(str(fields["url"]))) is None:
            raise ApiError(400, f"The url must be one of {', '.join(ROUTES)}.", "invalid_url", "url")
        return route.body.parse(fields["body"])
    given = {
        name: value
        for name, value in fields.items()
        if _is_option(name, fields) and name not in ("id", "custom_id") and value is not None
    }
    if "max_new_tokens" in given:
        given["max_tokens"] = given.pop("max_new_tokens")
    if ("prompt" in given) == ("messages" in given):
        raise ApiError(400, "A row needs either 'prompt' or 'messages'.", "invalid_value", "prompt")
    if as_chat and "prompt" in given:
        if not (isinstance(given["prompt"], str) and given["prompt"].strip()):
            raise ApiError(400, "With --chat, 'prompt' must be a text that is not blank.", "invalid_value", "prompt")
        given["messages"] = [{"role": "user", "content": given.pop("prompt")}]
    if "messages" in given and type(count := whole(given.get("logprobs"))) is int:
        given |= {"logprobs": True, "top_logprobs": count}
    return (ChatBody if "messages" in given else CompletionBody).parse(given)


def read_lines(path: Path, encoding: str | None) -> dict[int, str]:
    """By number, the lines that are not blank, or the items of a JSON array."""
    lines = (text := _read_text(path, encoding)).split("\n")
    if text.lstrip().startswith("["):
        try:
            lines = list(map(json.dumps, json.loads(text)))
        except (ValueError, RecursionError) as error:
            if not text.lstrip().partition("\n")[0].rstrip().endswith("]"):  # Or else it is just a bad first row.
                raise UsageError(f"{path} starts as a JSON array, and is not a valid one: {error}.") from None
    rows = {number: row for number, line in enumerate(lines, 1) if (row := line.strip().lstrip("\ufeff"))}
    if not rows:
        raise UsageError(f"{path} has no rows.")
    return rows


def keyed_row(line: int, text: str, settings: JobSettings) -> Row:
    """The key is the same however the row was spaced and escaped."""
    found, canonical = None, ascii(text)
    if len(text) <= MAX_ROW_CHARACTERS:
        with suppress(ValueError, RecursionError):
            canonical = json.dumps(found := json.loads(text), sort_keys=True)
    salts = settings.salt(found if isinstance(found, dict) else {}), settings.salt({})
    key, *former = (content_key([salt, canonical])[:16] for salt in dict.fromkeys(salts))
    return Row(line, key, text, *former)


def by_prefix(rows: list[Row]) -> list[Row]:
    """In the order of their prompts, so that those with a common prefix run while it is cached."""
    unknown: set[str] = set()

    def prompt(row: Row) -> str:
        try:
            unknown.update(extras(fields := row.fields()))
        except ApiError:
            return ""
        body: Any = fields["body"] if is_openai(fields) and isinstance(fields["body"], dict) else fields
        return json.dumps(body.get("messages") or body.get("prompt"), sort_keys=True)

    ordered = sorted(rows, key=prompt)
    if unknown:
        names = ", ".join(map(reprlib.repr, heapq.nsmallest(10, unknown)))
        _log.warning("These fields are not options, and are copied to 'extra': %s.", names)
    return ordered


def _read_text(path: Path, encoding: str | None) -> str:
    """A few damaged lines in a UTF-8 file are not taken to mean that all of it has another encoding."""
    data = read_bytes(path, "input", MAX_FILE_BYTES)
    text = data.decode(errors="surrogateescape")
    decoded, in_ascii = (len(data.decode(encoding, errors="ignore")) for encoding in ("utf-8", "ascii"))
    if encoding or b"\0" in data[:64] or len(text) - decoded > decoded - in_ascii:
        return decode(data, f"input {path}", MAX_FILE_BYTES, encoding)
    return plain(text)
