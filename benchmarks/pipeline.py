"""Times embedding, T5 and Whisper against CTranslate2 and ONNX Runtime in int8, with each one's quality beside it.

    python benchmarks/pipeline.py embed ARTIFACT wikitext2-valid.txt --work DIR --onnx model_quantized.onnx
    python benchmarks/pipeline.py generate ARTIFACT wikitext2-valid.txt --work DIR
    python benchmarks/pipeline.py transcribe ARTIFACT jfk.flac --work DIR

It needs ctranslate2, faster-whisper and sentence-transformers. The engines take turns within each round.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import numpy as np
import onnxruntime
import torch
import transformers
from peers import SETTLE_SECONDS, spread

import infopt
from infopt.runtime.executor import shared_length
from infopt.runtime.speech.audio import audio_blocks

TEXTS, SOURCES, NEW = 256, 8, 64
BATCHES = (1, 4, 16, 32)
"""A peer is tried with each size, on texts that are sorted by length."""

Runs = dict[str, Callable[[], Any]]


def paragraphs(path: Path, count: int) -> list[str]:
    lines = (line.strip() for line in path.read_text("utf-8").splitlines())
    return [line for line in lines if line and not line.startswith("=")][:count]


def converted(source: str, work: Path) -> str:
    if not (folder := work / f"ct2-{Path(source).name}").exists():
        ctranslate2.converters.TransformersConverter(source).convert(str(folder), quantization="int8")
        transformers.AutoTokenizer.from_pretrained(source).backend_tokenizer.save(str(folder / "tokenizer.json"))
    return str(folder)


def timed(runs: Runs, rounds: int) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def report(title: str, work: float, seconds: dict[str, list[float]], quality: dict[str, str]) -> None:
    print(f"| Engine | {title} | infopt's lead | Quality |\n|---|---|---|---|")
    for name, own in seconds.items():
        leads = [theirs / ours for theirs, ours in zip(own, seconds["infopt"], strict=True)]
        print(f"| {name} | {work / statistics.median(own):.1f} | {spread(leads, 2)} | {quality[name]} |")


def embed(model: infopt.Model, source: str, given: argparse.Namespace) -> None:
    """Tokenizing and mean pooling are timed too."""
    from sentence_transformers import SentenceTransformer

    texts, tokenizer = paragraphs(given.data, TEXTS), transformers.AutoTokenizer.from_pretrained(source)

    def pooled(encode: Callable[[np.ndarray, np.ndarray], np.ndarray], batch: int) -> np.ndarray:
        ids = tokenizer(texts, truncation=True, max_length=model.max_context)["input_ids"]
        order, rows = np.argsort([len(each) for each in ids]), []
        for start in range(0, len(ids), batch):
            lengths = np.array([len(ids[index]) for index in order[start : start + batch]])
            mask = np.arange(lengths.max()) < lengths[:, None]
            padded = np.zeros(mask.shape, np.int64)
            padded[mask] = np.concatenate([ids[index] for index in order[start : start + batch]])
            rows.append(np.einsum("btw,bt->bw", encode(padded, mask), mask.astype(np.float32)))
        return np.concatenate(rows)[order.argsort()]

    def by_onnx(session: Any, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}
        return session.run(None, inputs)[0]

    def by_ctranslate2(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        batch = [row[own].tolist() for row, own in zip(ids, mask, strict=True)]
        return np.asarray(encoder.forward_batch(batch).last_hidden_state)

    encoder = ctranslate2.Encoder(converted(source, given.work), compute_type="int8", intra_threads=given.threads)
    peers, options = {"CTranslate2": by_ctranslate2}, onnxruntime.SessionOptions()
    options.intra_op_num_threads = given.threads
    for path in given.onnx:
        peers[f"ONNX Runtime, {path.name}"] = partial(by_onnx, onnxruntime.InferenceSession(path, options))
    runs: Runs = {"infopt": partial(model.embed, texts)}
    for name, encode in peers.items():
        tried = timed({f"{name}, batches of {n}": partial(pooled, encode, n) for n in BATCHES}, 2)
        best, size = min(zip(tried, BATCHES, strict=True), key=lambda each: min(tried[each[0]]))
        runs[best] = partial(pooled, encode, size)
    expected = SentenceTransformer(source, device="cpu").encode(texts, convert_to_tensor=True)
    cosines = {name: torch.cosine_similarity(torch.tensor(run()), expected) for name, run in runs.items()}
    quality = {name: f"cosine {own.mean():.5f}, at least {own.min():.5f}" for name, own in cosines.items()}
    report("Texts/s", len(texts), timed(runs, given.rounds), quality)


def generate(model: infopt.Model, source: str, given: argparse.Namespace) -> None:
    """Decoding is the time of `NEW` more greedy tokens than one, for one source at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    sources = [tokenizer(f"summarize: {text}", truncation=True).input_ids for text in paragraphs(given.data, SOURCES)]
    peer = ctranslate2.Translator(converted(source, given.work), compute_type="int8", intra_threads=given.threads)

    def ours(speculate: bool, count: int) -> list[list[int]]:
        model.reset()
        options = {"min_new_tokens": count, "temperature": 0, "num_beams": 1, "speculate": speculate}
        return [model.generate(ids, count, **options).token_ids for ids in sources]

    def theirs(count: int) -> list[list[int]]:
        options = {"beam_size": 1, "min_decoding_length": count, "max_decoding_length": count}
        results = (peer.translate_batch([tokenizer.convert_ids_to_tokens(ids)], **options)[0] for ids in sources)
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    engines = {"infopt": partial(ours, False), "infopt with drafts": partial(ours, True), "CTranslate2": theirs}
    reference, quality = transformers.AutoModelForSeq2SeqLM.from_pretrained(source, dtype=torch.float32), {}
    options = {"min_new_tokens": 1 + NEW, "max_new_tokens": 1 + NEW, "do_sample": False, "num_beams": 1}
    expected = [reference.generate(torch.tensor([ids]), **options)[0, 1:].tolist() for ids in sources]
    for name, run in engines.items():
        same = sum(shared_length(*pair, 1 + NEW) for pair in zip(run(1 + NEW), expected, strict=True))
        quality[name] = f"{same / len(sources):.0f} of {1 + NEW} tokens before it parts from the float model"
    runs = {f"{name} {count}": partial(run, count) for name, run in engines.items() for count in (1, 1 + NEW)}
    seconds = timed(runs, given.rounds)
    decoding = {name: np.subtract(seconds[f"{name} {1 + NEW}"], seconds[f"{name} 1"]).tolist() for name in engines}
    report("Decoded tokens/s", NEW * len(sources), decoding, quality)
    report("Source tokens/s", sum(map(len, sources)), {name: seconds[f"{name} 1"] for name in engines}, quality)


def transcribe(model: infopt.Model, source: str, given: argparse.Namespace) -> None:
    """From the file to its text, greedily, with timestamps. Both are told the language, and then both detect it."""
    from faster_whisper import WhisperModel

    peer = WhisperModel(converted(source, given.work), "cpu", compute_type="int8", cpu_threads=given.threads)
    samples = np.concatenate([*audio_blocks(given.data)])
    processor = transformers.WhisperProcessor.from_pretrained(source)
    features = processor(samples, sampling_rate=16_000, return_tensors="pt").input_features
    reference = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(source, dtype=torch.float32)
    expected = processor.batch_decode(reference.generate(features, return_timestamps=True), skip_special_tokens=True)[0]

    def ours(language: str | None) -> str:
        model.reset()
        return model.transcribe(given.data, language=language, temperature=0).text

    def theirs(language: str | None) -> str:
        segments, _ = peer.transcribe(str(given.data), language, beam_size=1, temperature=0)
        return "".join(segment.text for segment in segments)

    def words(text: str) -> list[str]:
        return "".join(each for each in text.lower() if each.isalnum() or each.isspace()).split()

    for language in (given.language, None):
        runs: Runs = {"infopt": partial(ours, language), "faster-whisper": partial(theirs, language)}
        quality = {name: "the same words" if words(run()) == words(expected) else run() for name, run in runs.items()}
        report(f"Times real time, language={language}", len(samples) / 16_000, timed(runs, given.rounds), quality)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    jobs = {job.__name__: job for job in (embed, generate, transcribe)}
    parser.add_argument("job", choices=jobs)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("data", type=Path, help="text with a paragraph on each line, or up to 30 seconds of speech")
    parser.add_argument("--work", type=Path, required=True, help="a folder for CTranslate2's models")
    parser.add_argument("--onnx", type=Path, action="append", default=[], help="an int8 export of the embedder")
    parser.add_argument("--language", default="en")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args()
    model = infopt.load(given.artifact, threads=given.threads)
    jobs[given.job](model, model.runner.artifact.manifest.source.name, given)


if __name__ == "__main__":
    main()
