"""infopt and its peers behind one interface. Each converts the model on first use and keeps the result."""

import ctypes
import subprocess
import sys
from abc import ABC, abstractmethod
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import infopt
from infopt.runtime.executor import Floats

CONTEXT = 2560


class Engine(ABC):
    name: str
    bits: int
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


class Infopt(Engine):
    def __init__(self, model_id: str, work: Path, threads: int, bits: int, passes: str, backend: str) -> None:
        self.name, self.bits = f"infopt {backend} {passes.removeprefix('quantize:')}", bits
        folder = work / f"infopt-{passes.replace(':', '-')}"
        if not folder.exists():
            infopt.optimize(model_id, passes).save(folder)
        self.size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        self.model = infopt.load(folder, threads=threads, backend=backend)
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


class LlamaCpp(Engine):
    """Through the C API, without the Python wrapper's sampling."""

    def __init__(self, model_id: str, work: Path, threads: int, bits: int, kind: str, flash: bool) -> None:
        import llama_cpp
        from gguf_export import write_gguf

        self.name, self.bits = f"llama.cpp {kind}{', flash attention' if flash else ''}", bits
        whole, file = work / "f16.gguf", work / f"{kind}.gguf"
        if not file.exists():
            if not whole.exists():
                write_gguf(model_id, whole)
            settings = llama_cpp.llama_model_quantize_default_params()
            settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
            if llama_cpp.llama_model_quantize(bytes(whole), bytes(file), ctypes.byref(settings)):
                raise RuntimeError(f"llama.cpp could not quantize to {kind}")
        self.size, self._api = file.stat().st_size, llama_cpp
        self._llama = llama_cpp.Llama(
            str(file), n_ctx=CONTEXT, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
        )
        self._batch = llama_cpp.llama_batch_init(self._llama.n_batch, 0, 1)
        self._length = self._next = 0

    def start(self, prompt: list[int]) -> None:
        self._clear()
        for start in range(0, len(prompt), self._llama.n_batch):
            self._next = int(self._feed(prompt[start : start + self._llama.n_batch], 1).argmax())

    def decode(self, count: int) -> None:
        for _ in range(count):
            self._next = int(self._feed([self._next], 1).argmax())

    def logits(self, ids: list[int], last: int) -> Floats:
        self._clear()
        return self._feed(ids, last).copy()

    def _clear(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._llama.ctx), False)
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
        if self._api.llama_decode(self._llama.ctx, batch):
            raise RuntimeError("llama_decode failed")
        self._length += len(ids)
        return np.ctypeslib.as_array(self._api.llama_get_logits(self._llama.ctx), (last, self._llama.n_vocab()))


class GenAi(Engine):
    """The builder's defaults, but with the output head on the last token only, which speeds up its prompts."""

    def __init__(self, model_id: str, work: Path, threads: int, bits: int) -> None:
        import onnxruntime_genai
        from huggingface_hub.constants import HF_HUB_CACHE

        self.name, self.bits = f"ONNX Runtime GenAI int{bits}", bits
        folder = work / f"genai-int{bits}"
        if not (folder / "genai_config.json").exists():
            builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", model_id, "-c", HF_HUB_CACHE]
            options = ["-p", f"int{bits}", "-e", "cpu", "--extra_options", "hf_token=false", "prune_lm_head=true"]
            subprocess.run([*builder, "-o", folder, *options], check=True, capture_output=True)
        self.size = (folder / "model.onnx.data").stat().st_size
        config = onnxruntime_genai.Config(str(folder))
        config.overlay(f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {threads}}}}}}}}}')
        self._model = onnxruntime_genai.Model(config)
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


class HuggingFace(Engine):
    name, bits = "Hugging Face float32", 32

    def __init__(self, model_id: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._model = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32).requires_grad_(False)
        self.size = sum(weight.nbytes for weight in self._model.parameters())

    def start(self, prompt: list[int]) -> None:
        self._last = self._model(torch.tensor([prompt]), logits_to_keep=1)

    def decode(self, count: int) -> None:
        for _ in range(count):
            self._last = self._model(self._last.logits.argmax(-1), cache=self._last.cache)

    def logits(self, ids: list[int], last: int) -> Floats:
        return self._model(torch.tensor([ids]), logits_to_keep=last).logits[0].numpy()
