"""Checks TVM's CUDA kernels against the ops' definitions, and times them and the CPU's. It takes under ten minutes.

Each part is a process of its own, so a kernel that crashes or hangs costs only its own result.
"""

import argparse
import os
import shutil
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
_PARTS = ["kernels", "memcheck", "racecheck", "cuda", "tune", "cpu"]
_SANITIZERS = ("memcheck", "racecheck")


def run_part(words: tuple[str, Path], environment: dict[str, str], deadline: float) -> bool:
    """Print its report, and say whether it passed."""
    (part, folder), start = words, time.monotonic()
    command = [sys.executable, "-u", "-P", "-m", "check.parts", "kernels" if part in _SANITIZERS else part, str(folder)]
    if part in _SANITIZERS:
        command = ["compute-sanitizer", "--tool", part, "--error-exitcode", "1", "--print-limit", "5", *command]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(command, env=environment, timeout=max(deadline - start, 0), **pipes)
        output, verdict = done.stdout, f"FAILED with status {done.returncode}" if done.returncode else "passed"
    except subprocess.TimeoutExpired as late:
        output, verdict = late.stdout or b"", "FAILED, out of time"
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
            elif part in ("kernels", *_SANITIZERS):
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
