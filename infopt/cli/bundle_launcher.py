"""Runs one of infopt's commands on the model in this folder, as in `python FOLDER run "Hello"`."""

import json
import sys
from pathlib import Path

from infopt.cli import main

COMMANDS = ("run", "chat", "embed", "rerank", "transcribe", "serve", "batch", "bench", "inspect")


def launch(folder: Path, words: list[str]) -> None:
    if not words or words[0] not in COMMANDS:
        print(f"Usage: python {folder} COMMAND [--help] ...\nCommands: {', '.join(COMMANDS)}", file=sys.stderr)
        sys.exit(0 if words == ["--help"] else 2)
    record, (command, *rest) = json.loads((folder / "bundle.json").read_bytes()), words
    defaults = [] if command == "inspect" else [f"--device={record['device']}"]
    defaults += [f"--name={record['name']}"] if command == "serve" else []
    sys.argv[1:] = [command, str(folder / "model"), *defaults, *rest]
    main()


if __name__ == "__main__":
    launch(Path(__file__).resolve().parent, sys.argv[1:])
