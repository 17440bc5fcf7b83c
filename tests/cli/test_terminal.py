"""`chat` at a keyboard, whose keys come through prompt-toolkit's own pipe. The oracle is `generate`."""

import signal

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

from infopt.cli.chat import Conversation
from infopt.cli.terminal import converse

LEFT, ALT_ENTER, CTRL_C, CTRL_D = "\x1b[D", "\x1b\r", "\x03", "\x04"


def type_into(take, keys):
    with create_pipe_input() as keyboard, create_app_session(input=keyboard):
        keyboard.send_text(keys + CTRL_D)
        converse(take)


@pytest.mark.parametrize(
    ("keys", "messages"),
    [
        (f"ac{LEFT}b\r", ["abc"]),
        ("\x1b[200~One.\r\n\r\nTwo.\x1b[201~\r", ["One.\n\nTwo."]),
        (f"a{ALT_ENTER}b\r", ["a\nb"]),
        (f"never mind{CTRL_C}Hi\r", ["Hi"]),
        ("/help\r/hlep\r/etc/hosts is what?\r/reset\r", ["/etc/hosts is what?", "/reset"]),
    ],
)
def test_keys_make_messages(keys, messages, capsys):
    taken = []
    type_into(lambda text: taken.append(text) or True, keys)
    assert taken == messages
    said = capsys.readouterr().err
    assert ("Alt-Enter" in said) == ("no command /hlep" in said) == ("/help\r" in keys)


def test_ctrl_c_stops_the_answer_and_the_chat_goes_on(model, capsys, monkeypatch):
    def interrupt_once(request):
        monkeypatch.undo()
        for piece in pieces(request):
            yield piece
            signal.raise_signal(signal.SIGINT)

    pieces, handler = model.engine.stream_reply, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(model.engine, "stream_reply", interrupt_once)
    type_into(Conversation(model, None, {"max_new_tokens": 20, "speculate": False}).take, "Hello\rAgain\r")
    printed = capsys.readouterr()
    chat = [{"role": "user", "content": "Hello"}]
    start = next(model.stream(chat, 20, speculate=False))
    chat += [{"role": "assistant", "content": start}, {"role": "user", "content": "Again"}]
    assert printed.out == f"{start}{model.generate(chat, 20).text}\n" and "[Stopped.]" in printed.err
    assert signal.getsignal(signal.SIGINT) is handler
