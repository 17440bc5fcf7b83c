"""The keyboard side of `chat`: line editing, history, pasting, help and Ctrl-C."""

import re
import signal
import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

_HELP = """\
/reset      Forget the conversation so far
/exit       Leave. So does Ctrl-D
/help       Show this
Enter       Send the message. Pasted paragraphs wait for it, and go as one message
Alt-Enter   Start a new line
Up, Down    Bring back earlier messages. Ctrl-R searches them
Ctrl-C      Stop the answer, or clear what you have typed"""
_COMMAND = re.compile(r"/[\w?]*")


def converse(take: Callable[[str], bool]) -> None:
    """Hands each message to `take`, until that returns False or the user leaves."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    session = PromptSession[str]("> ", key_bindings=keys, output=create_output(sys.stderr, always_prefer_tty=True))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    _say("Type a message. /help lists the commands, and Ctrl-D leaves.")
    try:
        while _take_turn(session, take):
            pass
    finally:
        signal.signal(signal.SIGINT, previous)


def _take_turn(session: PromptSession[str], take: Callable[[str], bool]) -> bool:
    text = None
    try:
        text = session.prompt().strip()
        if text in ("/reset", "/exit") or not _COMMAND.fullmatch(text):
            return take(text)
        _say(_HELP if text in ("/help", "/?") else f"There is no command {text}. /help lists them.")
    except KeyboardInterrupt:
        _say("[Ctrl-D or /exit leaves.]" if text is None else "\n[Stopped.]")
    except EOFError:
        return False
    return True


def _say(text: str) -> None:
    print(text, file=sys.stderr)
