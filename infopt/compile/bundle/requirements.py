"""The packages that a bundle needs: those that running and serving import."""

import re
from importlib import metadata

TO_RUN = (
    *("charset-normalizer", "filelock", "jinja2", "llguidance", "numpy", "platformdirs", "prompt-toolkit", "psutil"),
    *("google-re2", "pydantic", "pyyaml", "rich", "safetensors", "tokenizers", "typer"),
)
_TO_SERVE = ("fastapi", "prometheus-client", "uvicorn")
_FOR_SPEECH = ("av", "python-multipart")


def requirements(hears_speech: bool) -> list[str]:
    return list(map(pinned, sorted(TO_RUN + _TO_SERVE + (_FOR_SPEECH if hears_speech else ()))))


def pinned(name: str) -> str:
    """To the version that is installed, or else to the range that infopt accepts."""
    try:
        return f"{name}=={metadata.version(name)}"
    except metadata.PackageNotFoundError:
        declared = (line.partition(";")[0].strip() for line in metadata.requires("infopt") or ())
        return next(line for line in declared if re.match(rf"{name}[<>=]", line))
