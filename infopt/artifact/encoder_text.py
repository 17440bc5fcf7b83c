"""What an encoder's own library does to a text, besides tokenizing it."""

from pydantic import BaseModel


class EncoderText(BaseModel, frozen=True):
    prompts: dict[str, str] = {}
    """By name, what may be put before each text."""
    default_prompt: str | None = None
    """The name of the one that is, unless another is asked for."""
    pools_prompt: bool = True
    cuts_start: bool = False
    """Whether a text past the limit loses its start instead of its end."""
