"""infopt and its peers behind one interface. Each converts the model on first use and keeps the result."""

import hashlib
import json
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

import infopt
from infopt.runtime.executor import Floats

CONTEXT = 2560


@dataclass(frozen=True)
class Setup:
    model_id: str
    work: Path
    threads: int
    calibration: Path | None = None

    def calibrated(self, name: str) -> Path:
        """Where to keep a file that depends on the calibration text."""
        digest = hashlib.sha256(self.calibration.read_bytes()).hexdigest()[:8] + "-" if self.calibration else ""
        return self.work / f"{digest}{name}"


class PromptLookup(NamedTuple):
    """A peer's prompt lookup: after a match of `match` tokens, it drafts up to `drafts`."""

    match: int
    drafts: int


def make_engine(name: str, setup: Setup) -> "EngineAdapter":
    """tvm/SPEC, ort/SPEC, export/SPEC (in GenAI), llama.cpp/TYPE[:flash], gguf/TYPE or genai/PRECISION[:lookup].

    gguf/TYPE is infopt on the integers of llama.cpp's own file.
    """
    family, _, variant = name.partition("/")
    match family:
        case "tvm" | "ort":
            return Infopt(setup, family, variant)
        case "gguf":
            file = gguf_file(setup, variant)
            return Infopt(Setup(str(file), file.with_suffix(""), setup.threads), "tvm", "none")
        case "llama.cpp":
            return LlamaCpp(setup, variant.removesuffix(":flash"), variant.endswith(":flash"))
        case "genai":
            return GenAi(built_by_genai(setup, variant.removesuffix(":lookup"), variant.endswith(":lookup")), setup)
        case "export":
            artifact = compiled(setup, variant)
            infopt.export(artifact, folder := artifact.with_name(f"{artifact.name}-genai"))
            return GenAi(folder, setup)
    raise ValueError(f"{name} is not one of {make_engine.__doc__}")


def compiled(setup: Setup, passes: str) -> Path:
    folder = setup.calibrated(f"infopt-{passes.replace(':', '-')}")
    if not folder.exists():
        infopt.optimize(setup.model_id, passes, calibration=setup.calibration).save(folder)
    return folder


def gguf_file(setup: Setup, kind: str) -> Path:
    from gguf_export import write_gguf

    if (file := setup.calibrated(f"{kind}.gguf")).exists():
        return file
    whole, matrix = setup.work / "f16.gguf", setup.calibrated("imatrix.gguf")
    if not whole.exists():
        write_gguf(setup.model_id, whole)
    if setup.calibration and not matrix.exists():
        options = ["-f", setup.calibration, "-c", "512", "-t", str(setup.threads), "--no-ppl", "-o", matrix]
        subprocess.run(["llama-imatrix", "-m", whole, *options], check=True, capture_output=True)
    options = ["--imatrix", matrix] if setup.calibration else []
    subprocess.run(["llama-quantize", *options, whole, file, kind], check=True, capture_output=True)
    return file


def built_by_genai(setup: Setup, precision: str, every_token: bool) -> Path:
    """Its builder's defaults put the output head on every token, as its lookup needs. On the last alone is faster."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = setup.work / f"genai-{precision}{'-lookup' * every_token}"
    if not (folder / "genai_config.json").exists():
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", setup.model_id, "-c", HF_HUB_CACHE]
        extras = ["--extra_options", "hf_token=false", f"prune_lm_head={str(not every_token).lower()}"]
        subprocess.run([*builder, "-o", folder, "-p", precision, "-e", "cpu", *extras], check=True, capture_output=True)
    return folder


class EngineAdapter(ABC):
    size: int
    """Bytes of weights on disk."""

    @abstractmethod
    def start(self, prompt: list[int]) -> None:
        """Read a prompt into an empty cache and choose the first token."""

    @abstractmethod
    def decode(self, count: int) -> None:
        """Go on greedily for `count` steps."""

    @abstractmethod
    def logits(self, ids: list[int], last: int) -> Floats:
        """The logits after each of the `last` tokens."""


class Infopt(EngineAdapter):
    def __init__(self, setup: Setup, backend: str, passes: str) -> None:
        folder = compiled(setup, passes)
        self.size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        self.model = infopt.load(folder, threads=setup.threads, backend=backend)
        self._tokens: list[int] = []

    def start(self, prompt: list[int]) -> None:
        self.model.reset()
        self._tokens = list(prompt)
        self.decode(1)

    def decode(self, count: int) -> None:
        """Through `generate`, so sampling and detokenizing are timed too. All but the last token are cached."""
        options = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "speculate": False}
        self._tokens += self.model.generate(self._tokens, count, **options).token_ids

    def logits(self, ids: list[int], last: int) -> Floats:
        return self.model.logits(ids, last)


class LlamaCpp(EngineAdapter):
    """Through the C API, without the Python wrapper's sampling. Calibration text gives it an importance matrix."""

    def __init__(self, setup: Setup, kind: str, flash: bool) -> None:
        import llama_cpp

        file, threads = gguf_file(setup, kind), setup.threads
        self.size, self.api = file.stat().st_size, llama_cpp
        self.llama = llama_cpp.Llama(
            str(file), n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
        )
        self._batch = llama_cpp.llama_batch_init(self.llama.n_batch, 0, 1)
        self._length = self._next = 0

    def start(self, prompt: list[int]) -> None:
        self._clear()
        for start in range(0, len(prompt), self.llama.n_batch):
            self._next = int(self._feed(prompt[start : start + self.llama.n_batch], 1).argmax())

    def decode(self, count: int) -> None:
        for _ in range(count):
            self._next = int(self._feed([self._next], 1).argmax())

    def logits(self, ids: list[int], last: int) -> Floats:
        self._clear()
        return self._feed(ids, last).copy()

    def answer(self, prompt: list[int], limit: int, lookups: list[PromptLookup | None]) -> list[tuple[int, float]]:
        """For each setting, the tokens decoded after the first, and their seconds."""
        self.start(prompt)
        return [self._go_on([*prompt, self._next], len(prompt) + limit, lookup) for lookup in lookups]

    def _go_on(self, tokens: list[int], end: int, lookup: PromptLookup | None) -> tuple[int, float]:
        start, known, eos = time.perf_counter(), len(tokens), self.llama.token_eos()
        while len(tokens) < end and tokens[-1] != eos:
            self._truncate(len(tokens) - 1)
            drafts = _look_up(tokens, lookup) if lookup else []
            choices = self._feed([tokens[-1], *drafts], 1 + len(drafts)).argmax(1).tolist()
            for choice, draft in zip(choices, [*drafts, None], strict=True):
                tokens.append(choice)
                if choice != draft or choice == eos:
                    break
        return len(tokens) - known, time.perf_counter() - start

    def _truncate(self, length: int) -> None:
        if length < self._length:
            self.api.llama_memory_seq_rm(self.api.llama_get_memory(self.llama.ctx), 0, length, -1)
            self._length = length

    def _clear(self) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(self.llama.ctx), False)
        self._length = 0

    def _feed(self, ids: list[int], last: int) -> Floats:
        batch = self._batch
        batch.n_tokens = len(ids)
        for index, token in enumerate(ids):
            batch.token[index], batch.pos[index], batch.logits[index] = (
                token,
                self._length + index,
                index >= len(ids) - last,
            )
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
        if self.api.llama_decode(self.llama.ctx, batch):
            raise RuntimeError("llama_decode failed")
        self._length += len(ids)
        return np.ctypeslib.as_array(self.api.llama_get_logits(self.llama.ctx), (last, self.llama.n_vocab()))


class BatchedLlamaCpp:
    """Several sequences in one context, each decoded greedily."""

    def __init__(self, engine: LlamaCpp, sequences: int, length: int, flash: bool, unified: bool) -> None:
        self._engine, self.api = engine, engine.api
        settings = self.api.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.kv_unified = sequences * length, sequences, unified
        settings.n_threads = settings.n_threads_batch = engine.llama.n_threads
        settings.flash_attn_type = int(flash)
        self._context = self.api.llama_init_from_model(engine.llama.model, settings)
        self._batch = self.api.llama_batch_init(sequences * length, 0, 1)

    def generate(self, prompts: list[list[int]], count: int, cached: bool) -> None:
        """With `cached`, the last call had the same prompts, and only their last tokens are read again."""
        starts = [len(prompt) - 1 if cached else 0 for prompt in prompts]
        for sequence, start in enumerate(starts):
            self.api.llama_memory_seq_rm(self.api.llama_get_memory(self._context), sequence, start, -1)
        chosen = self._feed(starts, [prompt[start:] for prompt, start in zip(prompts, starts, strict=True)])
        for step in range(count - 1):
            chosen = self._feed([len(prompt) + step for prompt in prompts], [[token] for token in chosen])

    def _feed(self, starts: list[int], runs: list[list[int]]) -> list[int]:
        batch, index = self._batch, 0
        for sequence, (start, run) in enumerate(zip(starts, runs, strict=True)):
            for position, token in enumerate(run, start):
                batch.token[index], batch.pos[index], batch.logits[index] = token, position, False
                batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
                index += 1
            batch.logits[index - 1] = True
        batch.n_tokens = index
        if self.api.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        shape = (len(runs), self._engine.llama.n_vocab())
        return np.ctypeslib.as_array(self.api.llama_get_logits(self._context), shape).argmax(1).tolist()


def _look_up(tokens: list[int], lookup: PromptLookup) -> list[int]:
    """llama.cpp's n-gram drafters are not in its C API. This one takes the latest match, in negligible time."""
    text = "".join(map(chr, tokens))
    start = text.rfind(text[-lookup.match :], 0, -1)
    return tokens[start + lookup.match :][: lookup.drafts] if start >= 0 else []


class GenAi(EngineAdapter):
    def __init__(self, folder: Path, setup: Setup) -> None:
        import onnxruntime_genai

        self.size = (folder / "model.onnx.data").stat().st_size
        config = onnxruntime_genai.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": setup.threads}}}}))
        self.api, self._model = onnxruntime_genai, onnxruntime_genai.Model(config)
        settings = onnxruntime_genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=CONTEXT, min_length=CONTEXT, do_sample=False)
        self._generator = onnxruntime_genai.Generator(self._model, settings)

    def start(self, prompt: list[int]) -> None:
        self._generator.rewind_to(0)
        self._generator.append_tokens(np.array(prompt, np.int32))
        self._generator.generate_next_token()

    def decode(self, count: int) -> None:
        for _ in range(count):
            self._generator.generate_next_token()

    def logits(self, ids: list[int], last: int) -> Floats:
        self._generator.rewind_to(0)
        rows = []
        for tokens in (ids[: -last + 1], *([token] for token in ids[-last + 1 :])):
            self._generator.append_tokens(np.array(tokens, np.int32))
            rows.append(self._generator.get_logits().reshape(-1).copy())
        return np.stack(rows)

    def answer(self, prompt: list[int], limit: int, lookups: list[PromptLookup | None]) -> list[tuple[int, float]]:
        """For each setting, the tokens decoded after the first, and their seconds."""
        results = []
        for lookup in lookups:
            settings = self.api.GeneratorParams(self._model)
            settings.set_search_options(max_length=len(prompt) + limit, do_sample=False)
            if lookup:  # Its n-grams include the token that they draft.
                settings.set_speculative_options(ngram_size=lookup.match + 1, max_draft_tokens=lookup.drafts)
            generator = self.api.Generator(self._model, settings)
            generator.append_tokens(np.array(prompt, np.int32))
            generator.generate_next_token()
            start, count = time.perf_counter(), 0
            while not generator.is_done():
                generator.generate_next_token()
                count += 1
            results.append((count, time.perf_counter() - start))
        return results
