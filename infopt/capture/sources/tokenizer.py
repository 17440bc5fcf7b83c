"""Reads a source's tokenizer and chat template."""

import contextlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, ProcessorMixin
from transformers.utils import cached_file

from infopt.artifact.text_files import TextFiles
from infopt.capture.sources.checkpoint import folder_or_hub_id
from infopt.errors import UsageError, first_line
from infopt.runtime.decoding.text import Tokenizer

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
_PROCESSOR_TEMPLATE_FILES = ("processor_config.json", "chat_template.json")
"""In the order that a processor prefers them. A tokenizer reads neither, but does read chat_template.jinja."""


def text_files(tokenizer: Any, trust_remote_code: bool, revision: str | None = None) -> TextFiles:
    """From a tokenizer, a processor, or where to load a tokenizer. A processor's chat template comes first."""
    if tokenizer is None:
        return TextFiles()
    template = None
    if isinstance(tokenizer, str | Path):
        name = folder_or_hub_id(tokenizer)
        tokenizer = load_tokenizer(name, trust_remote_code, revision)
        if not tokenizer.chat_template or any(optional_file(name, file, revision) for file in _PROCESSOR_FILES):
            template = _processor_template(name, revision)
    elif isinstance(tokenizer, ProcessorMixin):
        tokenizer, template = getattr(tokenizer, "tokenizer", tokenizer), tokenizer.chat_template
    if getattr(tokenizer, "backend_tokenizer", None) is None:
        raise UsageError(f"{type(tokenizer).__name__} is not a transformers tokenizer that has a tokenizer.json.")
    template = template or tokenizer.chat_template
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    files = TextFiles(tokenizer.backend_tokenizer.to_str(), _one_template(template), special)
    if files.chat_template is not None:
        with contextlib.suppress(UsageError):  # A template that does not compile is reported when a chat needs it.
            declared = getattr(tokenizer, "response_template", None)
            files = replace(files, reply_format=Tokenizer(files).derive_format(declared))
    return files


def load_tokenizer(name: str, trust_remote_code: bool, revision: str | None) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:  # Tokenizer files fail to parse in many ways.
        raise UsageError(f"Cannot load the tokenizer of {name}: {first_line(error)}") from error


def _one_template(template: Any) -> str | None:
    """Of several, transformers takes "tool_use" for a chat with tools. Jinja drops a template's last line break."""
    if not isinstance(template, dict):
        return template
    if not template.keys() >= {"default", "tool_use"}:
        return template.get("default")
    with_tools, without = (template[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools +%}" + with_tools + "{%+ else +%}" + without + "{%+ endif %}"


def own_tokenizer(name: str) -> str | None:
    """Where to load it from. Given a folder with no tokenizer files, transformers would make up an empty one."""
    is_bare = not name or (Path(name).is_dir() and not any((Path(name) / file).is_file() for file in _TOKENIZER_FILES))
    return None if is_bare else name


def _processor_template(name: str, revision: str | None) -> Any:
    for file in _PROCESSOR_TEMPLATE_FILES:
        if path := optional_file(name, file, revision):
            try:
                template = json.loads(Path(path).read_bytes()).get("chat_template")
            except (OSError, ValueError, AttributeError) as error:
                raise UsageError(f"Cannot read the {file} of {name}: {first_line(error)}") from error
            if template:
                return template
    return None


def optional_file(name: str, file: str, revision: str | None) -> str | None:
    try:
        return cached_file(name, file, revision=revision)
    except OSError:  # It has no such file.
        return None
