"""Measures a model's speed on this machine, and the memory bandwidth that bounds it."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from infopt.errors import UsageError
from infopt.runtime.executor import Span
from infopt.runtime.model import Model
from infopt.runtime.state.static import Conditioned, SourceSequence
from infopt.support.progress import Progress

STEP_SIZES = (1, 2, 3, 4, 6, 8, 16)
_SHORT_CONTEXT = 64
"""Tokens in the cache when decoding and steps are timed."""
_STEPS_PER_ROUND = 8
_BANDWIDTH_BYTES = 2**29
"""Well past any last-level cache."""


@dataclass(frozen=True)
class Speed:
    """Medians over the rounds."""

    backend: str
    device: str
    kernels: str
    threads: int
    prompt_tokens: int
    prompt_tokens_per_second: float
    decode_tokens_per_second: float
    decode_gigabytes_per_second: float
    """Of weights."""
    memory_gigabytes_per_second: float | None
    """Measured on the CPU only."""
    step_milliseconds: dict[int, float]
    """By the number of tokens in a step, with the best token found after each, as in verifying a draft."""


def bench(model: Model, prompt_tokens: int, new_tokens: int, rounds: int, progress: Progress) -> Speed:
    """Every round takes each measurement once, so that a machine's drift touches them all alike."""
    if min(prompt_tokens, new_tokens - 1, rounds) < 1:
        raise UsageError("A benchmark needs at least 1 prompt token, 2 new tokens and 1 round.")
    prompt = _some_tokens(model, min(prompt_tokens, model.max_context - 1))
    if (encoder := model.engine.executor.signature.encoder) and encoder.frame_width:  # Speech comes in whole windows.
        prompt = Conditioned([0], SourceSequence(np.zeros((encoder.max_context, encoder.frame_width), np.float32)))
    probe, samples = BandwidthProbe(model.threads) if model.device == "cpu" else None, []
    for _ in progress.track(range(rounds + 1), "Timing"):
        model.reset()
        prefill = model.generate(prompt, 1, temperature=0, num_beams=1).stats
        start = prompt[: _short_context(model)]
        decode = model.generate(start, new_tokens, temperature=0, ignore_eos=True, speculate=False, num_beams=1).stats
        rates = (prefill.prompt_tokens / prefill.prefill_seconds, decode.steps / (decode.decode_seconds or np.inf))
        samples.append((*rates, step_seconds(model), probe and probe.gigabytes_per_second()))
    prefills, decodes, steps, bandwidths = zip(*samples[1:], strict=True)  # The first round warms up.
    return Speed(
        backend=model.backend,
        device=model.device,
        kernels=model.engine.build.backend.kernels(model.engine.build.folder),
        threads=model.threads,
        prompt_tokens=prefill.prompt_tokens,
        prompt_tokens_per_second=statistics.median(prefills),
        decode_tokens_per_second=statistics.median(decodes),
        decode_gigabytes_per_second=statistics.median(decodes) * bytes_read(model) / 1e9,
        memory_gigabytes_per_second=statistics.median(bandwidths) if probe else None,
        step_milliseconds={size: 1e3 * statistics.median(each[size] for each in steps) for size in steps[0]},
    )


def step_seconds(model: Model, sizes: tuple[int, ...] = STEP_SIZES) -> dict[int, float]:
    """The median time of a step of each size."""
    executor, context = model.engine.executor, _short_context(model)
    times: dict[int, list[float]] = {size: [] for size in sizes if context + size <= model.max_context}
    with model.engine.spare_slot() as slot:
        executor.step([Span(slot, _some_tokens(model, context))])
        for _ in range(_STEPS_PER_ROUND):
            for size, samples in times.items():
                span, start = Span(slot, _some_tokens(model, size), range(size), drafts=size), time.perf_counter()
                executor.step([span], top_k=1)
                samples.append(time.perf_counter() - start)
                executor.keep(slot, range(context))
    return {size: statistics.median(samples) for size, samples in times.items()}


def bytes_read(model: Model) -> float:
    """For a token. What `sparsify` skips is taken at the share that it found in calibration."""
    report = model.engine.artifact.manifest.report
    skipped: Any = next((each.record["weights_skipped"] for each in report.passes if each.name == "sparsify"), 0)
    sparse = sum(size for name, size in report.bytes_by_format.items() if name.endswith("input-major"))
    return report.bytes_per_step - (skipped * sparse if model.backend == "tvm" else 0)


def _short_context(model: Model) -> int:
    return min(_SHORT_CONTEXT, model.max_context // 2)


def _some_tokens(model: Model, count: int) -> list[int]:
    return np.random.default_rng(count).integers(model.engine.executor.signature.vocabulary, size=count).tolist()


class BandwidthProbe:
    """Threads that each read their part of a large array once."""

    def __init__(self, threads: int) -> None:
        self._parts = np.array_split(np.ones(_BANDWIDTH_BYTES // 4, np.int32), threads)

    def gigabytes_per_second(self) -> float:
        """The best of a few passes, taken once the model's idle threads have stopped spinning."""
        time.sleep(0.5)
        times = []
        with ThreadPoolExecutor(len(self._parts)) as pool:
            for _ in range(5):
                start = time.perf_counter()
                list(pool.map(np.max, self._parts))
                times.append(time.perf_counter() - start)
        return _BANDWIDTH_BYTES / min(times) / 1e9
