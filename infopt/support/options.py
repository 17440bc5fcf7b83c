"""Typed, frozen options whose mistakes are reported as one plain sentence."""

import reprlib
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, ValidationError
from pydantic.fields import FieldInfo

from infopt.errors import UsageError, unknown

T = TypeVar("T")

Many = Annotated[
    tuple[T, ...], FailFast(), BeforeValidator(lambda given: [given] if isinstance(given, str | int) else given)
]
"""A list, for which a single item may stand."""


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    def __init__(self, **given: Any) -> None:
        fields = self.fields_by_name()
        for name, value in given.items():
            if name not in fields:
                raise unknown("option", name, fields, f" for {self.subject()}")
            if get_origin(fields[name].annotation) is Literal:
                choices = {str(choice): choice for choice in get_args(fields[name].annotation)}
                if (spelled := str(value).removesuffix(".0")) not in choices:
                    raise unknown("value", str(value), choices, f" for '{name}' of {self.subject()}")
                given[name] = choices[spelled]
        try:
            super().__init__(**given)
        except ValidationError as error:
            fault = error.errors()[0]
            reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            name = str(fault["loc"][0]) if fault["loc"] else "options"
            shown = f"{name}={reprlib.repr(given[name])}" if name in given else name
            raise UsageError(f"Bad {shown} for {self.subject()}: {reason}.") from None

    @classmethod
    def fields_by_name(cls) -> dict[str, FieldInfo]:
        """By the names that callers use. One that pydantic's own methods have taken is an alias."""
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def subject(cls) -> str:
        """What these are the options of, for messages."""
        return cls.__name__
