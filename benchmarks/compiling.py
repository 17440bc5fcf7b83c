"""The time and the peak private memory of `infopt compile`, from an empty cache. It needs Linux.

    python benchmarks/compiling.py HuggingFaceTB/SmolLM2-1.7B-Instruct -o DIR --passes quantize:bits=4

Private memory is `RssAnon`. It leaves out mapped files, which the kernel can drop and read again.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLE_SECONDS = 0.05


def measure_compile(*arguments: object) -> None:
    command, peak, start = [sys.executable, "-m", "infopt", "compile", *map(str, arguments)], 0, time.perf_counter()
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as cache:  # /tmp is often in memory.
        process = subprocess.Popen(command, env=os.environ | {"INFOPT_CACHE": cache})
        while process.poll() is None:
            if found := re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                peak = max(peak, 1024 * int(found[1]))
            time.sleep(SAMPLE_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    print(f"{(time.perf_counter() - start) / 60:.1f} min, and a peak of {peak / 1e9:.2f} GB of private memory")


if __name__ == "__main__":
    measure_compile(*sys.argv[1:])
