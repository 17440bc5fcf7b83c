"""Compares the cost model's predicted decode speed with `generate`'s, for each uniform width.

    python benchmarks/forecast.py HuggingFaceTB/SmolLM2-360M-Instruct --work DIR

Each round is a dry run and then a timing, since a shared machine's speed drifts by more than the error to be measured.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from engines import Infopt, Setup
from peers import SHORT, rate, spread

NEW = 128


def predictions(setup: Setup) -> dict[str, float]:
    """By recipes that round to the nearest code, which take no calibration and run as fast."""
    words = ["compile", setup.model_id, "--passes", "auto", "--dry-run", "--json", "--threads", str(setup.threads)]
    found = json.loads(subprocess.run([sys.executable, "-m", "infopt", *words], check=True, capture_output=True).stdout)
    return {each["passes"].replace("gptq", "rtn"): each["predicted_tokens_per_second"] for each in found}


def measurement(engine: Infopt) -> float:
    engine.start(list(range(SHORT)))
    return rate(NEW, engine.decode, NEW)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--work", type=Path, required=True, help="a folder in which models are kept")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    (work := arguments.work / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
    setup = Setup(arguments.model, work, arguments.threads)
    engines = {passes: Infopt(setup, "tvm", passes) for passes in predictions(setup)}
    errors = defaultdict(list)
    for _ in range(arguments.rounds):
        for passes, predicted in predictions(setup).items():
            errors[passes].append(100 * (predicted / measurement(engines[passes]) - 1))
    print(*(f"{passes}: {spread(own)} percent too high" for passes, own in errors.items()), sep="\n")
    sizes = [abs(error) for own in errors.values() for error in own]
    print(f"Median error {statistics.median(sizes):.0f}%, largest {max(sizes):.0f}%")


if __name__ == "__main__":
    main()
