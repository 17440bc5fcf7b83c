"""A GGUF file's tokenizer, chat template and stop tokens."""

import logging
from typing import Any

from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import convert_gguf_tokenizer, get_gguf_tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

from infopt.errors import UsageError, first_line

_log = logging.getLogger("infopt")

# What llama.cpp does for each name of a pre-tokenizer, where transformers does not.
_SINGLE_DIGITS = {"codeshell", "command-r", "exaone", "minerva", "refact", "smollm", "starcoder"}
_WHOLE_WORDS = {"falcon3", "llama-bpe", "llama-v3", "llama3", "pixtral", "tekken"}
"""A word that is a token is not built from merges."""
_AS_GPT2 = {"gpt-2", "granite-docling", "mpt", "olmo"}

_ENDINGS = {"<end_of_turn>", "<|end_of_text|>", "<|end|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"}
"""A file has room for only some of its model's stop tokens, so llama.cpp also knows them by their text."""
_CONTROL = 3


def read_tokenizer(metadata: dict[str, Any], path: str) -> Any:
    """None if the file has no vocabulary. `path` is that of its first part."""
    if "tokenizer.ggml.tokens" not in metadata:
        return None
    rule = metadata.get("tokenizer.ggml.pre")
    try:
        architecture, vocabulary, settings = get_gguf_tokenizer(path)
        backend, _ = convert_gguf_tokenizer(architecture, vocabulary)
        if metadata["tokenizer.ggml.model"] == "gpt2":
            _split_as(rule, backend)
        settings = {"add_bos_token": rule in _WHOLE_WORDS} | settings
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    except Exception as error:  # Tokenizers fail to build in many ways.
        raise UsageError(f"Cannot load the tokenizer of {path}: {first_line(error)}") from error
    if tokenizer.chat_template and (with_tools := metadata.get("tokenizer.chat_template.tool_use")):
        tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": with_tools}
    return tokenizer


def _split_as(rule: str | None, backend: Any) -> None:
    backend.model.ignore_merges = rule in _WHOLE_WORDS
    if rule in _SINGLE_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif rule not in {*_AS_GPT2, *GGUF_PRE_TOKENIZER_SPLITS}:
        _log.warning("The pre-tokenizer %r is unknown, so text is split as for GPT-2. Answers may be worse.", rule)


def stop_tokens(metadata: dict[str, Any]) -> list[int]:
    named = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens = zip(metadata.get("tokenizer.ggml.tokens", ()), metadata.get("tokenizer.ggml.token_type", ()), strict=False)
    known = [number for number, (text, kind) in enumerate(tokens) if text in _ENDINGS and kind == _CONTROL]
    return list(dict.fromkeys(token for token in (*named, *known) if token is not None))
