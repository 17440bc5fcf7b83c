"""Compiles a large grammar in a process of its own first. llguidance bounds neither its time nor its recursion.

Run as a script, it is that process. It then imports nothing of infopt's, so that it starts quickly.
"""

import functools
import os
import re
import subprocess
import sys
import threading
import time

import llguidance

MAX_SECONDS = 2
"""Of CPU time."""
_SURELY_SAFE_CHARACTERS = 4096
_STACK_BYTES = 2**22
"""Half of what a thread usually has."""
_TOO_SLOW, _LONGEST_WAIT_SECONDS = 3, 30


def fault_of(source: str) -> str | None:
    """Why it must not be compiled here. Any ordinary mistake in it is left for that to find."""
    return _tried(source) if len(source) > _SURELY_SAFE_CHARACTERS else None


@functools.lru_cache(32)
def _tried(source: str) -> str | None:
    command, search = [sys.executable, "-P", __file__], {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        ended = subprocess.run(
            command, input=source.encode(), env=os.environ | search, capture_output=True, timeout=_LONGEST_WAIT_SECONDS
        )
    except subprocess.TimeoutExpired:
        ended = subprocess.CompletedProcess(command, _TOO_SLOW)
    if ended.returncode == _TOO_SLOW:
        return f"it takes over {MAX_SECONDS} s to compile"
    return "its rules or references lead too deep to compile" if ended.returncode else None


def _compile(source: str) -> None:
    """A matcher does more of the work than a check, but stops at any token that this small tokenizer lacks."""
    llguidance.LLMatcher.validate_grammar(source)
    llguidance.LLMatcher(llguidance.LLTokenizer("byte"), re.sub(r"<\[\d+\]>", "<[0]>", source), log_level=0)


def _main() -> None:
    threading.stack_size(_STACK_BYTES)
    compiling = threading.Thread(target=_compile, args=[sys.stdin.buffer.read().decode()])
    compiling.start()
    while compiling.is_alive():
        if time.process_time() > MAX_SECONDS:
            os._exit(_TOO_SLOW)
        compiling.join(0.05)


if __name__ == "__main__":
    _main()
