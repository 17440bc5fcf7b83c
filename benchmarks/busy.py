"""Times an artifact when idle and beside busy processes, and from the start of `infopt run` to its first token.

With --baseline, another checkout's infopt takes turns with this one, on its own copy of the artifact.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

import infopt

PROMPT, LONG_CONTEXT, SETTLING_SECONDS = 256, 2048, 4


def serve_timings(artifact: str, threads: int) -> None:
    """In a process of its own: for each line of input, tokens a second of one kind of work."""
    model = infopt.load(artifact, threads=threads)
    for line in sys.stdin:
        kind, count = json.loads(line)
        if kind != "long decode":  # That one keeps its prompt cached.
            model.reset()
        length = {"prompt": PROMPT, "decode": 32, "long decode": LONG_CONTEXT}[kind]
        stats = model.generate(range(100, 100 + length), count, temperature=0, ignore_eos=True, speculate=False).stats
        print(length / stats.prefill_seconds if kind == "prompt" else stats.steps / stats.decode_seconds, flush=True)


class Contender:
    def __init__(self, checkout: Path, artifact: Path, threads: int, stack: ExitStack) -> None:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=artifact.parent)))
        self._copy = shutil.copytree(artifact, home / "copy", ignore=shutil.ignore_patterns("weights.safetensors"))
        # One file for both, since two copies of the same weights can differ in speed by several percent.
        os.link(artifact / "weights.safetensors", self._copy / "weights.safetensors")
        self._environment, self._threads = os.environ | {"PYTHONPATH": str(checkout.resolve())}, f"--threads={threads}"
        command = [sys.executable, __file__, self._copy, self._threads, "--serve"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = stack.enter_context(subprocess.Popen(command, env=self._environment, text=True, **pipes))
        self.rate("prompt", 1)

    def rate(self, kind: str, new_tokens: int) -> float:
        print(json.dumps([kind, new_tokens]), file=self._process.stdin, flush=True)
        rate = float(self._process.stdout.readline())
        # Threads that go on spinning would slow the next one's turn.
        while any(thread.status() == psutil.STATUS_RUNNING for thread in self._threads_now()):
            time.sleep(0.02)
        return rate

    def _threads_now(self) -> list[psutil.Process]:
        return [psutil.Process(thread.id) for thread in psutil.Process(self._process.pid).threads()]

    def seconds_to_first_token(self) -> float:
        command = [sys.executable, "-P", "-m", "infopt", "run", self._copy, "Why is the sky blue?", self._threads]
        start, pipes = time.perf_counter(), {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([*command, "--max-new-tokens=2"], env=self._environment, **pipes) as process:
            assert process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
        return seconds


@contextmanager
def busy_processes(count: int):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        time.sleep(SETTLING_SECONDS * bool(count))
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def report(title: str, turns: list[list[float]]) -> None:
    """Each contender's median, and the median of the turns' ratios."""
    medians = " | ".join(f"{statistics.median(column):.2f}" for column in zip(*turns, strict=True))
    ratio = f" | {statistics.median(turn[0] / turn[1] for turn in turns):.3f}" if len(turns[0]) > 1 else ""
    print(f"| {title} | {medians}{ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path)
    parser.add_argument("--baseline", type=Path, help="another checkout")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", nargs="+", choices=["idle", "busy", "start"], default=["idle", "busy", "start"])
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        return serve_timings(arguments.artifact, arguments.threads)

    checkouts, rounds = filter(None, [Path(__file__).parents[1], arguments.baseline]), range(arguments.rounds)
    with ExitStack() as stack:
        both = [Contender(checkout, arguments.artifact, arguments.threads, stack) for checkout in checkouts]
        print("| Measure | This |" + " Baseline | Ratio |" * bool(arguments.baseline))
        for kind, count in (("decode", 33), ("prompt", 1), ("long decode", 17)) if "idle" in arguments.only else ():
            report(f"Idle {kind}, tokens/s", [[each.rate(kind, count) for each in both] for _ in rounds])
        for count in (1, 2) if "busy" in arguments.only else ():
            shares = []
            for _ in rounds[::2]:
                idle = [each.rate("decode", 33) for each in both]
                with busy_processes(count):
                    shares.append([each.rate("decode", 33) / rate for each, rate in zip(both, idle, strict=True)])
            report(f"Decode beside {count} busy, share of idle", shares)
        if "start" in arguments.only:
            report("Seconds to the first token", [[each.seconds_to_first_token() for each in both] for _ in rounds])
    return None


if __name__ == "__main__":
    main()
