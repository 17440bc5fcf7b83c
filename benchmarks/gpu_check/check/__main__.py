"""Checks TVM's CUDA kernels against the ops' definitions, and times them and the CPU's. It takes under ten minutes.

Each part is a process of its own, so a kernel that crashes or hangs costs only its own result.
"""

import argparse
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

BUNDLE = Path(__file__).resolve().parents[1]
_CASES_AT_ONCE = 16
_PARTS = ["kernels", "cuda", "tune", "memcheck", "racecheck", "cpu"]
_SANITIZERS = ("memcheck", "racecheck")
_BY_CASE, _CASE_SECONDS = ("kernels", *_SANITIZERS), 90


def run_part(words: tuple[str, Path], environment: dict[str, str], deadline: float) -> bool:
    """Print its report, and say whether it passed."""
    (part, folder), start = words, time.monotonic()
    command = [sys.executable, "-u", "-P", "-m", "check.parts", "kernels" if part in _SANITIZERS else part, str(folder)]
    if part in _SANITIZERS:
        command = ["compute-sanitizer", "--tool", part, "--error-exitcode", "1", "--print-limit", "5", *command]
    seconds = max(min(deadline - start, _CASE_SECONDS if part in _BY_CASE else math.inf), 0)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, process_group=0, **pipes) as process:
        try:
            output = process.communicate(timeout=seconds)[0]
            verdict = f"FAILED with status {process.returncode}" if process.returncode else "passed"
        except BaseException as error:
            os.killpg(process.pid, signal.SIGKILL)  # With a sanitizer's child.
            if not isinstance(error, subprocess.TimeoutExpired):
                raise
            output, verdict = process.communicate()[0], "FAILED, out of time"
    title = f"## {part}, {folder.name}: {verdict} ({time.monotonic() - start:.0f} s)"
    print(f"{title}\n{output.decode(errors='replace')}", flush=True)
    return verdict == "passed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--minutes", type=float, default=9.5, help="what has not ended by then fails")
    arguments = parser.parse_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    with tempfile.TemporaryDirectory() as packages:
        for wheel in BUNDLE.glob("wheels/*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(BUNDLE), packages])}
        run, results = partial(run_part, environment=environment, deadline=deadline), []
        cases = [BUNDLE / "model", *sorted(BUNDLE.glob("cases/*"))]
        for part in arguments.only:
            if part in _SANITIZERS and not shutil.which("compute-sanitizer"):
                print(f"## {part}: skipped, since compute-sanitizer is not installed")
            elif part in _BY_CASE:
                with ThreadPoolExecutor(min(_CASES_AT_ONCE, os.cpu_count() or 1)) as pool:
                    together = partial(run, environment=environment | {"OMP_NUM_THREADS": "1"})
                    results += pool.map(together, [(part, folder) for folder in cases])
            elif part == "tune":
                for archive in BUNDLE.glob("sweep.tar.xz"):
                    shutil.unpack_archive(archive, packages)
                    results.append(run((part, Path(packages, "sweep"))))
            else:
                builds = BUNDLE.glob(f"shapes/*/{'tvm-cuda' if part == 'cuda' else 'tvm-x86*'}")
                results += [run((part, shape)) for shape in sorted({build.parent for build in builds})]
    print(f"{sum(results)} passed, {results.count(False)} failed")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
