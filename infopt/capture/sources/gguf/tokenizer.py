"""A GGUF file's tokenizer, chat template and stop tokens."""

import json
import logging
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, decoders, pre_tokenizers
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

_ENDINGS = {"<end_of_turn>", "<eos>", "<|end_of_text|>", "<|end|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>"}
_ENDINGS |= {"<|im_end|>", "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>"}
"""A file names only some of its model's stop tokens, and may give them the wrong type. So they go by their text."""
_NEVER_STRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
"""Phi-3's other markers take in the white space after them."""


def read_tokenizer(metadata: dict[str, Any], path: str) -> Any:
    """None if the file has no vocabulary. `path` is that of its first part."""
    if "tokenizer.ggml.tokens" not in metadata:
        return None
    rule = metadata.get("tokenizer.ggml.pre")
    try:
        architecture, vocabulary, settings = get_gguf_tokenizer(path)
        description = json.loads(convert_gguf_tokenizer(architecture, vocabulary)[0].to_str())
        is_byte_level = vocabulary["tokenizer_type"] == "gpt2"
        _mark_tokens(description, vocabulary, strips=architecture == "phi3" and not is_byte_level)
        backend = Tokenizer.from_str(json.dumps(description))
        if is_byte_level:
            _split_as(rule, backend)
        elif vocabulary.get("add_prefix_space") is False and isinstance(
            backend.pre_tokenizer, pre_tokenizers.Metaspace
        ):
            backend.pre_tokenizer.prepend_scheme = "never"
            backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        settings = {"add_bos_token": rule in _WHOLE_WORDS} | settings
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **settings)
    except Exception as error:  # Tokenizers fail to build in many ways.
        raise UsageError(f"Cannot load the tokenizer of {path}: {first_line(error)}") from error
    if tokenizer.chat_template and (with_tools := metadata.get("tokenizer.chat_template.tool_use")):
        tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": with_tools}
    return tokenizer


def _mark_tokens(description: dict[str, Any], vocabulary: dict[str, Any], strips: bool) -> None:
    """Make the added tokens just the file's. transformers respells some that are not ASCII, and adds its own."""
    ids, merged = description["model"]["vocab"], {"".join(pair) for pair in description["model"]["merges"]}
    spellings, description["added_tokens"] = {number: text for text, number in ids.items()}, []
    for number, (text, kind) in enumerate(zip(vocabulary["tokens"], vocabulary.get("token_type", ()), strict=False)):
        is_special = kind == TokenType.CONTROL or text in _ENDINGS
        if not (is_special or kind == TokenType.USER_DEFINED) or number not in spellings:
            continue
        if not text.isspace() and spellings[number] not in merged:
            ids[text] = ids.pop(spellings[number])
        if ids.get(text) == number:
            rules = dict.fromkeys(["single_word", "lstrip", "normalized"], False)
            rules |= {"special": is_special, "rstrip": strips and text not in _NEVER_STRIPPED}
            description["added_tokens"].append({"id": number, "content": text, **rules})


def _split_as(rule: str | None, backend: Any) -> None:
    backend.model.ignore_merges = rule in _WHOLE_WORDS
    if rule in _SINGLE_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
    elif rule not in {*_AS_GPT2, *GGUF_PRE_TOKENIZER_SPLITS}:
        _log.warning("The pre-tokenizer %r is unknown, so text is split as for GPT-2. Answers may be worse.", rule)


def stop_tokens(metadata: dict[str, Any]) -> list[int]:
    named = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    known = [number for number, text in enumerate(metadata.get("tokenizer.ggml.tokens", ())) if text in _ENDINGS]
    return list(dict.fromkeys(token for token in (*named, *known) if token is not None))
