"""Checks a JSON Schema, and rewrites it for llguidance, which would pass over a keyword that it does not know."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Self
from urllib.parse import quote, unquote

from infopt.errors import UsageError, unknown

Schema = Any
"""An object, or true or false."""

MAX_CHARACTERS, MAX_DEPTH = 2**18, 24
"""Of one schema: its JSON, and how deeply schemas lie within each other."""
MAX_MULTIPLE = 10_000
"""Of the digits of all `multipleOf` values together. Compiling takes time in proportion."""

_HOLD_ONE = {"items", "additionalItems", "additionalProperties"}
_HOLD_A_LIST = {"anyOf", "oneOf", "allOf", "prefixItems"}
_HOLD_A_MAP = {"properties", "patternProperties", "$defs", "definitions"}
_ENFORCED = {
    *("type", "enum", "const", "$ref", "required", "minProperties", "maxProperties", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("multipleOf", *_HOLD_ONE, *_HOLD_A_LIST, *_HOLD_A_MAP),
}
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly", "$comment"),
    *("$schema", "$id", "id", "contentMediaType", "contentEncoding", "discriminator", "nullable", "optional"),
    *("markdownDescription", "enumDescriptions", "propertyOrdering"),
}
"""These, and any that start with "x-", rule out no value."""
_UNSUPPORTED = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$anchor", "$dynamicRef", "$dynamicAnchor", "$recursiveRef", "$recursiveAnchor", "contentSchema"),
}
_WITHOUT_EFFECT: dict[str, list[Any]] = {"uniqueItems": [False], "propertyNames": [{"type": "string"}, {}, True]}
_FREE_FORMATS = ("binary", "password", "path", "file-path", "directory-path")
"""Any string is one of these."""
_LARGEST = 2**53 - 1
"""llguidance holds numbers as floats."""
_DEFINITIONS = {"$defs", "definitions"}


def checked_schema(schema: Any, what: str) -> Schema:
    """A copy without annotations. Where an object lists its properties and is silent on others, it has no others."""
    try:
        text = json.dumps(schema, allow_nan=False, ensure_ascii=False, default=dict)
        text.encode()
    except (TypeError, ValueError, RecursionError):
        raise UsageError(f"{what} is not made of JSON's types and valid Unicode, or is nested too deeply.") from None
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"{what} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    try:
        root = _cleaned(json.loads(text), "#", 0)
        objects = list(_objects(root))
        _check_multiples([each["multipleOf"] for each in objects if "multipleOf" in each])
        known = {id(each) for each in (*objects, True, False)}
        for reference in (each["$ref"] for each in objects if "$ref" in each):
            if id(_target(reference, root)) not in known:
                raise UsageError(f"The '$ref' to {reference[:200]!r} points at no schema.")
    except RecursionError:
        raise UsageError(f"{what} is nested too deeply.") from None
    except UsageError as error:
        raise UsageError(f"{what} cannot be used. {error}") from None
    is_simple = not any(map(_is_intersection, objects))  # In those, one part may list what another leaves out.
    for each in objects:
        if "oneOf" in each and "anyOf" not in each:
            _discriminate(each, root)
    if is_simple and not any("oneOf" in each for each in objects):
        for each in objects:
            if _lists_its_properties(each):
                each.setdefault("additionalProperties", False)
    return root


def _cleaned(schema: Any, place: str, depth: int) -> Schema:
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise UsageError(f"At {place}, a schema must be an object, true or false.")
    if depth > MAX_DEPTH:
        raise UsageError(f"At {place}, it is nested more than {MAX_DEPTH} deep.")
    if schema.get("not") in ({}, True):
        return False
    kept = {}
    for keyword, value in schema.items():
        if keyword in _ENFORCED:
            kept[keyword] = value
        elif keyword in _ANNOTATIONS or keyword.startswith("x-") or value in _WITHOUT_EFFECT.get(keyword, ()):
            continue
        elif keyword in _UNSUPPORTED:
            raise UsageError(f"The keyword '{keyword}' at {place} is not supported.")
        else:
            raise unknown("keyword", keyword[:100], _ENFORCED, f" at {place}")
    _check_shapes(kept, place)
    if kept.get("format") in _FREE_FORMATS:
        del kept["format"]
    if isinstance(kept.get("$ref"), str):
        kept["$ref"] = quote(unquote(kept["$ref"]), "#/$~")
    for keyword, sign in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        if type(kept.get(keyword)) in (int, float) and sign * kept[keyword] > _LARGEST:
            kept[keyword] = sign * _LARGEST
    if schema.get("nullable") is True and isinstance(kept.get("type"), str):  # As in OpenAPI 3.0.
        kept["type"] = [kept["type"], "null"]
    return _with_subschemas(kept, lambda each, step: _cleaned(each, f"{place}/{step[:100]}", depth + 1))


def _check_shapes(schema: dict[str, Any], place: str) -> None:
    """Those that infopt itself relies on. llguidance checks the rest."""
    for keyword, value in schema.items():
        if keyword in _HOLD_A_MAP and not isinstance(value, dict):
            raise UsageError(f"'{keyword}' at {place} must be an object.")
        if keyword in (*_HOLD_A_LIST, "enum") and not (isinstance(value, list) and value):
            raise UsageError(f"'{keyword}' at {place} must be a list that is not empty.")
        if keyword == "required" and not (isinstance(value, list) and all(isinstance(each, str) for each in value)):
            raise UsageError(f"'required' at {place} must be a list of names.")
        if keyword.endswith(("Length", "Items")) and keyword[0] == "m" and not (type(value) is int and value >= 0):
            raise UsageError(f"'{keyword}' at {place} must be a whole number, 0 or more.")
        if keyword in ("enum", "const") and _has_huge_integer(value):
            raise UsageError(f"'{keyword}' at {place} has a whole number past 2^53, which would be rounded.")
        if keyword == "multipleOf" and not (type(value) in (int, float) and value > 0):
            raise UsageError(f"'multipleOf' at {place} must be a number above 0.")


def _has_huge_integer(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return (type(value) is int and abs(value) > _LARGEST) or any(map(_has_huge_integer, items))


def _check_multiples(multiples: list[float]) -> None:
    digits = (int("".join(map(str, Decimal(str(each)).as_tuple().digits))) for each in multiples)
    if math.lcm(*digits) > MAX_MULTIPLE:
        raise UsageError(f"The digits of its 'multipleOf' values have no common multiple up to {MAX_MULTIPLE:,}.")


def _with_subschemas(schema: dict[str, Any], change: Callable[[Schema, str], Schema]) -> dict[str, Any]:
    changed = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLD_A_MAP:
            changed[keyword] = {name: change(each, f"{keyword}/{name}") for name, each in value.items()}
        elif keyword in _HOLD_A_LIST or (keyword == "items" and isinstance(value, list)):
            changed[keyword] = [change(each, f"{keyword}/{number}") for number, each in enumerate(value)]
        elif keyword in _HOLD_ONE:
            changed[keyword] = change(value, keyword)
    return changed


def _objects(schema: Schema) -> Iterator[dict[str, Any]]:
    """It and all its subschemas, other than true and false."""
    pending = [schema]
    while pending:
        if isinstance(each := pending.pop(), dict):
            yield each
            _with_subschemas(each, lambda inner, _: pending.append(inner))


def _is_intersection(schema: dict[str, Any]) -> bool:
    parts = schema.keys() & {"properties", "patternProperties", "anyOf", "oneOf", "allOf", "$ref"}
    is_narrowed = parts - {"properties", "patternProperties"} and schema.keys() & {"required", "minProperties"}
    return len(parts) > 1 or len(schema.get("allOf", ())) > 1 or bool(is_narrowed)


def _discriminate(schema: dict[str, Any], root: Schema) -> None:
    """Make `oneOf` an `anyOf` if a property tells its branches apart, which llguidance misses behind a `$ref`."""
    branches = [resolved(each, root) for each in schema["oneOf"]]
    for name in branches[0].get("properties", ()):
        tags = [resolved(each.get("properties", {}).get(name, True), root) for each in branches]
        listed = [tag.get("enum", [tag["const"]] if "const" in tag else [None]) for tag in tags]
        values = [value for each in listed for value in each]
        if all(type(value) in (str, int) for value in values) and len(set(values)) == len(values):
            schema["anyOf"] = schema.pop("oneOf")
            if not all(each.get("type") == "object" and name in each.get("required", ()) for each in branches):
                schema["required"] = list(dict.fromkeys([*schema.get("required", ()), name]))
                schema.setdefault("type", "object")
            return


def _lists_its_properties(schema: dict[str, Any]) -> bool:
    listed = schema.get("properties")
    return bool(listed and listed.keys() >= {*schema.get("required", ())} and "minProperties" not in schema)


def _target(reference: Any, root: Schema) -> Schema:
    if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
        raise UsageError("A '$ref' must point within the schema, like '#/$defs/name'. Nothing is ever fetched.")
    steps = [unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:]]
    try:
        return functools.reduce(lambda at, step: at[int(step) if isinstance(at, list) else step], steps, root)
    except (LookupError, TypeError, ValueError):
        return None


def resolved(schema: Schema, root: Schema) -> Mapping[str, Any]:
    """What a lone `$ref` points at, without definitions."""
    for _ in range(MAX_DEPTH):
        schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
        schema = {keyword: value for keyword, value in schema.items() if keyword not in _DEFINITIONS}
        if schema.keys() != {"$ref"}:
            break
        schema = _target(schema["$ref"], root)
    return schema


def properties(schema: Schema, root: Schema) -> dict[str, Schema]:
    """An object's listed or required properties that can have a value."""
    schema = resolved(schema, root)
    listed, others = schema.get("properties", {}), schema.get("additionalProperties", True)
    found = listed | {name: others for name in schema.get("required", ()) if name not in listed}
    return {name: each for name, each in found.items() if each is not False or name in schema.get("required", ())}


def has_open_objects(schema: Schema) -> bool:
    """Whether one may have properties besides those that it lists."""
    listing = (each for each in _objects(schema) if each.keys() & {"properties", "patternProperties"})
    return any(each.get("additionalProperties") is not False for each in listing)


def standing_alone(schema: Schema, root: Schema) -> dict[str, Any]:
    """A part of `root` as a schema of its own, which carries `root` with it if it refers to that."""

    def moved(each: Schema, _: str = "") -> Schema:
        if not isinstance(each, dict):
            return each
        return _with_subschemas(each, moved) | ({"$ref": f"#/$defs/root{each['$ref'][1:]}"} if "$ref" in each else {})

    if not any("$ref" in each for each in _objects(schema)):
        return {"allOf": [schema]}
    return {"allOf": [moved(schema)], "$defs": {"root": moved(root)}}


@dataclass(frozen=True)
class PlainString:
    """A string that a format with tags can write as it is.

    Under other limits, such as a `pattern`, it is written as JSON, since only then can llguidance hold it to them.
    """

    choices: list[str] | None
    least: int
    most: int | None
    is_nullable: bool

    @classmethod
    def of(cls, schema: Schema, root: Schema) -> Self | None:
        schema, is_nullable = resolved(schema, root), False
        if schema.keys() == {"anyOf"} and len(branches := schema["anyOf"]) == 2 and {"type": "null"} in branches:
            schema, is_nullable = resolved(branches[branches[0] == {"type": "null"}], root), True
        kinds = schema.get("type", "string" if schema.keys() & {"enum", "const"} else None)
        if kinds not in ("string", ["string"], ["string", "null"], ["null", "string"]):
            return None
        if (limits := schema.keys() - {"type"}) <= {"minLength", "maxLength"}:
            return cls(None, schema.get("minLength", 0), schema.get("maxLength"), is_nullable or "null" in kinds)
        choices = schema.get("enum", [schema.get("const")])
        is_listed = limits in ({"enum"}, {"const"}) and all(isinstance(each, str) for each in choices)
        return cls(choices, 0, None, is_nullable) if is_listed else None
