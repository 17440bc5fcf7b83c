"""The text that passes learn from: the user's, or else what the model itself writes, so that nothing is downloaded."""

import json
import logging
import random
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

from infopt.artifact.text_files import TextFiles
from infopt.calibration.context import Context
from infopt.calibration.encoder_decoders import outputs, transcribed, within_memory
from infopt.calibration.encoder_texts import groups, paragraphs, random_ids
from infopt.calibration.samples import MAX_SAMPLES, Conversation, Sample, as_prompts, as_samples, read_rows
from infopt.calibration.tool_chats import tool_chats
from infopt.errors import UsageError
from infopt.ir import Program, QuantizedWeight
from infopt.ir.analysis import signature
from infopt.ir.outline import Outline
from infopt.ir.signature import Signature
from infopt.runtime.decoding.bans import NO_BANS
from infopt.runtime.decoding.text import Tokenizer
from infopt.runtime.encoding.inputs import EncoderInputs, Input
from infopt.runtime.model import Model
from infopt.runtime.speech.audio import recordings
from infopt.support import plugins
from infopt.support.hashing import content_key

_log = logging.getLogger("infopt")

MAX_TOKENS = 16_384
SEQUENCE_TOKENS = 512
_WRITTEN_TOKENS = 256
"""The most that the model writes after each bundled prompt."""
_SMALL_MODEL = 1e9
"""A dense model with more weights writes less, down to half. That saves minutes, and rounds a few percent worse."""
_PROMPT_TOKENS, _CHARACTERS_PER_TOKEN = 24, 4
"""Typical figures."""
_BATCH = 16
HELD_OUT_TOKENS, _HELD_OUT_LENGTH = 6144, 256
_ENOUGH_SPARE, _LEAST_SPARE = 2048, 256
_HELD_OUT_TEXTS = 100
_MOST_SOURCES, _MOST_WINDOWS = 160, 20
"""For an encoder-decoder: of text, and of speech."""
_FEW_TOKENS, _FEW_DISTINCT = 2048, 100
_MOST_CHARACTERS = 2**21
"""Of one sample. The rest is not tokenized."""


class Calibration:
    """The user's data is read at once, so that a bad file is reported before any work.

    If it `holds_out`, up to a fifth of the data is kept from the passes where too little would be left over.
    """

    def __init__(self, source: Any, holds_out: bool = False, encoding: str | None = None) -> None:
        self._recordings = recordings(source) if isinstance(source, str | Path) else []
        self._rows = [] if source is None or self._recordings else read_rows(source, encoding)
        self._with_outputs: list[list[int]] = []
        self.holds_out = holds_out and source is not None
        self.is_unused = source is not None

    @property
    def approximate_tokens(self) -> int | None:
        """Of the user's data, without a tokenizer. None if the model is to write its own."""
        samples = as_samples(self._rows)
        counts = (len(x) if isinstance(x[0], int) else len(str(x)) // _CHARACTERS_PER_TOKEN for x in samples)
        return min(sum(counts), MAX_TOKENS) if samples else None

    def sequences(self, text: TextFiles, context: Context, backend: str) -> list[list[int]]:
        """Of the user's data, at most `MAX_TOKENS` in all. Where there is more, the seed chooses."""
        if context.original.encoder:
            return self._for_encoder_decoder(text, context)[0]
        if context.original.is_encoder:
            return self._for_encoder(text, context.original, context.seed)
        if not self._rows:
            tokenizer, sizes = Tokenizer(text) if text.tokenizer else None, signature(context.original)
            starts, chats = bundled_starts(tokenizer, sizes, context.seed), _tool_prompts(tokenizer, sizes)
            count = _written_length(Outline.of(context.original))
            return _written_by_model(starts, chats, context, backend, context.seed, count)
        return self.at_hand(text, context.original, context.seed)

    def held_out(self, text: TextFiles, context: Context, backend: str) -> list[list[int]]:
        """More of the same kind, which no pass sees. If the user's data has none to spare, the model writes it."""
        if context.original.encoder:
            return self._for_encoder_decoder(text, context)[1]
        spare = self._divided(text, context.original, context.seed)[1] if self._rows else []
        if sum(map(len, spare)) >= (_LEAST_SPARE if self.holds_out else _ENOUGH_SPARE):
            offsets = range(0, SEQUENCE_TOKENS, _HELD_OUT_LENGTH)  # Pieces of many texts give the steadiest figure.
            pieces = [piece[start : start + _HELD_OUT_LENGTH] for start in offsets for piece in spare if piece[start:]]
            return _take(pieces, HELD_OUT_TOKENS)[0]
        if self._rows:
            _log.warning(
                "The calibration data has none to spare, so quality is measured on text that the model writes."
            )
        seed = context.seed + 2**31
        starts = bundled_starts(Tokenizer(text) if text.tokenizer else None, signature(context.original), seed)
        return _written_by_model(starts, [], context, backend, seed, _WRITTEN_TOKENS // 2)

    def at_hand(self, text: TextFiles, program: Program, seed: int) -> list[list[int]]:
        """The user's sequences or else, so that nothing has to be written, the bundled prompts."""
        if not self._rows:
            tokenizer, sizes = Tokenizer(text) if text.tokenizer else None, signature(program)
            starts = bundled_starts(tokenizer, sizes, seed) + _tool_prompts(tokenizer, sizes)
            return starts if tokenizer else [*starts, [token for (token,) in starts[: sizes.max_context]]]
        chosen = self._divided(text, program, seed)[0]
        tokens = [token for piece in chosen for token in piece]
        if len(tokens) < _FEW_TOKENS or len(set(tokens)) < _FEW_DISTINCT:
            _log.warning(
                "The calibration data has only %d tokens, %d of them distinct. More, or none at all, will do better.",
                *(len(tokens), len(set(tokens))),
            )
        return chosen

    def check(self, program: Program) -> None:
        if self._recordings if program.task != "transcribe" else self._rows:
            wanted = "a recording, or a folder of them" if program.task == "transcribe" else "text"
            raise UsageError(f"The calibration data for this model must be {wanted}.")

    def encoder_texts(self) -> tuple[list[Input], list[Input]]:
        """The user's texts for an encoder's passes, and those that are held out."""
        self.is_unused, given = False, paragraphs(as_samples(self._rows))
        kept = min(len(given) // 5, _HELD_OUT_TEXTS) if self.holds_out else 0
        return given[kept:], given[:kept]

    def _for_encoder(self, text: TextFiles, program: Program, seed: int) -> list[list[int]]:
        if not (given := self.encoder_texts()[0]):
            _log.warning("An encoder writes no text, so this learns from a few short ones. --calibration does better.")
            lines = [line.removeprefix("> ") for line in bundled_lines(__package__, "prompts.txt")]
            given = [*lines] if text.tokenizer else random_ids(signature(program), seed)
        chosen = random.Random(seed).sample(given, min(len(given), MAX_SAMPLES))
        grouped = groups(chosen, EncoderInputs(text, signature(program)), program.task)
        return _take([each.ids[:SEQUENCE_TOKENS] for group in grouped for each in group], MAX_TOKENS)[0]

    def _for_encoder_decoder(self, text: TextFiles, context: Context) -> tuple[list[list[int]], list[list[int]]]:
        """The sequences for the passes, and the fifth of them that is held out."""
        self.is_unused = False
        if not self._with_outputs:
            if context.original.task == "transcribe" and not self._recordings:
                raise UsageError(
                    "Calibrating or measuring a model for speech needs audio. Give --calibration a recording or a "
                    "folder of them, ten minutes in all. quantize:bits=8 and method=rtn need none."
                )
            model = quick_model(context)
            with context.progress.working("Writing calibration text"):
                if self._recordings:
                    written = transcribed(model, self._recordings, _MOST_WINDOWS)
                else:
                    written = outputs(model, self._sources(text, context), context.seed)
            self._with_outputs = within_memory(model, written)
        if len(self._with_outputs) < 2:
            raise UsageError("The calibration data must have two or more texts, or over 30 seconds of speech.")
        kept = max(len(self._with_outputs) // 5, 1)
        return self._with_outputs[kept:], self._with_outputs[:kept]

    def _sources(self, text: TextFiles, context: Context) -> list[Input]:
        sizes = signature(context.original.halves[0])
        if not (given := paragraphs(as_samples(self._rows))):
            lines = [line.removeprefix("> ") for line in bundled_lines(__package__, "prompts.txt")]
            given = [*lines] if text.tokenizer else random_ids(sizes, context.seed)
        chosen = random.Random(context.seed).sample(given, min(len(given), _MOST_SOURCES))
        return [*_take([each.ids for each in EncoderInputs(text, sizes).texts(chosen)], MAX_TOKENS)[0]]

    def _divided(self, text: TextFiles, program: Program, seed: int) -> tuple[list[list[int]], list[list[int]]]:
        """The user's sequences for the passes, and the rest."""
        self.is_unused = False
        tokenizer, sizes = Tokenizer(text) if text.tokenizer else None, signature(program)
        encoded = [_encode(sample, tokenizer, sizes.vocabulary) for sample in as_samples(self._rows)]
        opening = tokenizer.encode("") if tokenizer else []  # The BOS, if the model starts its texts with one.
        length = min(SEQUENCE_TOKENS, sizes.max_context) - len(opening)
        pieces = [
            (opening if start else []) + ids[start : start + length]
            for ids in encoded
            for start in range(0, len(ids), length)
        ]
        if not pieces:
            raise UsageError("The tokenizer finds no tokens in the calibration data.")
        random.Random(seed).shuffle(pieces)
        total = sum(map(len, pieces))
        kept = min(total // 5, _ENOUGH_SPARE) if self.holds_out and total // 5 >= _LEAST_SPARE else 0
        return _take(pieces, min(MAX_TOKENS, total - kept))

    def prompts(self, text: TextFiles, program: Program) -> list[list[int]]:
        """A text is a user's message, if the model chats."""
        self.is_unused, samples = False, as_prompts(self._rows)
        tokenizer, vocabulary = Tokenizer(text) if text.tokenizer else None, signature(program).vocabulary
        chats = tokenizer is not None and tokenizer.has_chat_template
        encoded = (_encode(_as_prompt(sample, chats), tokenizer, vocabulary, reply=True) for sample in samples)
        return [ids for ids in encoded if ids]


def written_tokens(model: Outline) -> int:
    """About how many the model's own calibration text has."""
    return len(bundled_lines(__package__, "prompts.txt")) * (_PROMPT_TOKENS + _written_length(model))


def _written_length(model: Outline) -> int:
    """Each routed expert sees few of the tokens, so a model that has them writes the most."""
    share = _SMALL_MODEL / sum(model.weights.values()) if model.routed == 1 else 1
    return round(_WRITTEN_TOKENS * min(max(share, 0.5), 1))


def _take(pieces: list[list[int]], room: int) -> tuple[list[list[int]], list[list[int]]]:
    """The first `room` tokens, and the rest."""
    taken, rest = [], []
    for piece in pieces:
        taken += [piece[:room]] if room else []
        rest += [piece[room:]] if len(piece) > room else []
        room = max(room - len(piece), 0)
    return taken, rest


def _as_prompt(sample: Sample, chats: bool) -> Sample:
    if isinstance(sample, str):
        return Conversation([{"role": "user", "content": sample[:_MOST_CHARACTERS]}]) if chats else sample
    return sample.as_prompt() if isinstance(sample, Conversation) else sample


def _encode(sample: Sample, tokenizer: Tokenizer | None, vocabulary: int, reply: bool = False) -> list[int]:
    items: Any = sample
    if isinstance(items[0], int):
        ids = items
    elif tokenizer is None:
        raise UsageError("Calibration text needs a tokenizer, and this model has none. Give token ids instead.")
    elif isinstance(sample, str):
        ids = tokenizer.encode(sample[:_MOST_CHARACTERS])
    elif tokenizer.has_chat_template:
        ids = tokenizer.encode_chat(items, reply, variables=items.variables)
    else:
        ids = tokenizer.encode("\n".join(message["content"] for message in items))
    if not all(0 <= token < vocabulary for token in ids):
        raise UsageError(f"The calibration data has token ids outside the model's 0 to {vocabulary - 1}.")
    return ids


def _written_by_model(
    starts: list[list[int]], chats: list[list[int]], context: Context, backend: str, seed: int, count: int
) -> list[list[int]]:
    """From a quick 8-bit build, a sample of `count` tokens after each start, and a reply to each chat."""
    batches = [(starts[at : at + _BATCH], count, True) for at in range(0, len(starts), _BATCH)]
    batches += [(chats[at : at + _BATCH], count // 2, False) for at in range(0, len(chats), _BATCH)]
    key = content_key(["calibration", context.original.digest(), json.dumps([batches, seed, backend])])

    def write_batch(model: Model, batch: list[list[int]], most: int, ignore_eos: bool, done: int) -> bytes:
        sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
        own = {"seed": seed + done, "ignore_eos": ignore_eos, "speculate": False}
        results = model.generate_batch(batch, most, **own, **sampling, **NO_BANS, num_beams=1)
        model.reset()
        return json.dumps([start + result.token_ids for start, result in zip(batch, results, strict=True)]).encode()

    def write() -> bytes:
        model, written = quick_model(context), list[list[int]]()
        for batch in context.progress.track(batches, "Writing calibration text"):
            work = partial(write_batch, model, *batch, len(written))
            written += json.loads(context.cache.remember(content_key([key, str(len(written))]), work))
        return json.dumps(written).encode()

    return json.loads(context.cache.remember(key, write))


def quick_model(context: Context) -> Model:
    """The original, at 8 bits unless it is quantized already."""
    program = context.original.copy()
    if not any(isinstance(weight, QuantizedWeight) for weight in program.weights.values()):
        plugins.load("pass", "quantize")(bits=8, method="rtn").run(program, context)
    with context.progress.working("Building an 8-bit model to write text"):
        return context.compile(program)


def bundled_starts(tokenizer: Tokenizer | None, sizes: Signature, seed: int) -> list[list[int]]:
    """The bundled prompts or, with no tokenizer, as many random ids."""
    lines, generator = bundled_lines(__package__, "prompts.txt"), random.Random(seed)
    if tokenizer is None:
        return [[generator.randrange(sizes.vocabulary)] for _ in lines]
    return [_encode_prompt(line, tokenizer)[: sizes.max_context // 2] for line in lines]


def _tool_prompts(tokenizer: Tokenizer | None, sizes: Signature) -> list[list[int]]:
    """Those that leave room for a reply."""
    prompts = (_encode(chat, tokenizer, sizes.vocabulary, reply=True) for chat in tool_chats(tokenizer))
    return [prompt for prompt in prompts if len(prompt) <= sizes.max_context // 2]


def bundled_lines(package: str, name: str) -> list[str]:
    lines = resources.files(package).joinpath(name).read_text("utf-8").splitlines()
    return [line.replace("\\n", "\n") for line in lines if not line.startswith("# ")]


def _encode_prompt(line: str, tokenizer: Tokenizer) -> list[int]:
    if line.startswith("> ") and tokenizer.has_chat_template:
        return tokenizer.encode_chat([{"role": "user", "content": line[2:]}])
    return tokenizer.encode(line.removeprefix("> "))
