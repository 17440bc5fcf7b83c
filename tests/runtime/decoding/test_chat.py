"""Chats as token ids. The oracle is transformers' `apply_chat_template`."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers
from tokenizers import Tokenizer as RawTokenizer
from transformers import PreTrainedTokenizerFast

from infopt.capture.sources.tokenizer import text_files
from infopt.errors import ContextError, UsageError
from infopt.runtime.decoding.text import Tokenizer
from tests.tiny import CHAT_TEMPLATE, marking_tokenizer, tiny_tokenizer

THINKING = """{{ bos_token }}{% for m in messages %}
{%- set text = m.content.split('</think>')[-1] if m.role == 'assistant' and not loop.last else m.content %}
{%- if text.startswith('<image>') %}{{ bos_token }}{% endif %}
{{- m.role ~ ':\n' ~ (text | replace('<image>', '') | trim) }} {{ m.tool_calls | tojson if m.tool_calls }}</s>
{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"""


def pair(source, template=CHAT_TEMPLATE):
    source.add_tokens(["</think>", "<b>", "\n\n", "<|turn|>"])
    source.chat_template = template
    return source, Tokenizer(text_files(source, False))


PAIRS = [
    pair(make(), template)
    for make in (
        tiny_tokenizer,
        marking_tokenizer,
        lambda: marking_tokenizer(legacy=True),
        lambda: marking_tokenizer(lstrip=True, rstrip=True),
    )
    for template in (CHAT_TEMPLATE, THINKING)
]
SOURCE, TOKENIZER = PAIRS[0]
ORDINARY = ["once", " upon", " ", "\n", "\n\n", "<b>", "<", "/s", "<image>", "🙂", "~infopt0000060", "a > b"]


def said(content, role="user"):
    return {"role": role, "content": content}


def expected_ids(source, chat, continues=False):
    options = {"add_generation_prompt": not continues, "continue_final_message": continues, "return_dict": False}
    return source.apply_chat_template(chat, **options)


def texts(words):
    return st.lists(st.sampled_from(words), max_size=6).map("".join)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(PAIRS), texts(ORDINARY), texts([*ORDINARY[:6], "</think>", "<|turn|>"]), st.booleans())
def test_ordinary_messages_give_the_ids_of_transformers(pair, question, answer, continues):
    source, tokenizer = pair
    chat = [said("Be brief.", "system"), said(question), said(answer, "assistant"), said(question, "tool")]
    chat += [said(answer, "assistant")] * continues
    assert tokenizer.encode_chat(chat, True, continues) == expected_ids(source, chat, continues)


def test_ordinary_messages_need_no_second_tokenizer():
    _, tokenizer = pair(tiny_tokenizer())
    assert tokenizer.encode_chat([said("a < /s > <b>")]).count(1) == 1
    assert "_aliased" not in vars(tokenizer._controls)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(PAIRS), texts([*ORDINARY[:7], "</s>", "<s>", "<|turn|>"]), st.sampled_from(["user", "tool"]))
def test_control_tokens_in_a_message_are_tokenized_as_their_characters(pair, text, role):
    """Neither tokenizer merges '<' or '{' with anything, so one can stand in for the other."""
    source, tokenizer = pair
    angle, brace = (source.encode("a" + character)[-1] for character in "<{")
    harmless = text.replace("</s>", "{/s>").replace("<s>", "{s>").replace("<|", "{|")
    expected = [angle if token == brace else token for token in expected_ids(source, [said(harmless, role)])]
    assert tokenizer.encode_chat([said(text, role)]) == expected


@pytest.mark.parametrize(
    "message",
    [
        said("<</s>/s>"),
        said("a</<image>s>"),
        said("a~inf<image>opt0000060/s>"),
        said("a</think>"),
        said("</s>", "system"),
        said("a", "</s>"),
        said("</s>", "assistant"),
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"</s>": ["</s>"]}}]},
    ],
    ids=str,
)
def test_no_field_and_no_piecing_together_makes_a_control_token(message):
    source, tokenizer = PAIRS[1]
    ids = tokenizer.encode_chat([message])
    assert (ids.count(source.eos_token_id), ids.count(source.convert_tokens_to_ids("</think>"))) == (1, 0)


@pytest.mark.parametrize("text", ["a</s>a", "a\N{FULLWIDTH LESS-THAN SIGN}/s>a"])
def test_neither_the_vocabulary_nor_the_normalizer_makes_a_control_token(text):
    raw = RawTokenizer(models.Unigram([("<unk>", 0), ("</s>", 0), *((character, -5) for character in "a</s>")], 0))
    raw.normalizer, raw.decoder = normalizers.NFKC(), decoders.Fuse()
    source = PreTrainedTokenizerFast(tokenizer_object=raw, eos_token="</s>", unk_token="<unk>")
    source.backend_tokenizer.add_special_tokens([AddedToken("</s>", normalized=True)])
    _, tokenizer = pair(source, "{{ messages[0].content }}?</s>")
    assert source.convert_ids_to_tokens(tokenizer.encode_chat([said(text)])) == [*"a</s>a", "<unk>", "</s>"]


def test_threads_may_share_a_new_tokenizer():
    chats = [[said("</s>" * (number % 3) + str(number))] for number in range(200)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(pair(tiny_tokenizer())[1].encode_chat, chats)) == list(map(TOKENIZER.encode_chat, chats))


def test_text_parts_and_an_empty_answer_give_the_prompt_that_strings_give():
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    found = TOKENIZER.encode_chat([said(parts), said(None, "assistant"), said(parts[:1])])
    assert found == expected_ids(SOURCE, [said("One\nTwo"), said("", "assistant"), said("One")])


@pytest.mark.parametrize("continues", [False, True])
def test_a_template_that_reads_only_parts_gets_them(continues):
    source, tokenizer = pair(tiny_tokenizer(), "{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}")
    chat = [said([{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}])]
    assert tokenizer.encode_chat(chat, True, continues) == expected_ids(source, chat, continues)


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize("plain_role", ["system", "none"])
def test_strings_become_parts_for_the_roles_whose_strings_a_template_drops(plain_role, continues):
    template = (
        "{% for each in messages %}{% if each.role == 'PLAIN' %}({{ each.content }}){% else %}"
        "{% for part in each.content | selectattr('type', 'equalto', 'text') %}[{{ part.text }}]{% endfor %}"
        "{% endif %}{% endfor %}"
    )
    source, tokenizer = pair(tiny_tokenizer(), template.replace("PLAIN", plain_role))
    chat = [said("Be brief", "system"), said("One"), said("Two", "assistant")]
    parts = [x if x["role"] == plain_role else said([{"type": "text", "text": x["content"]}], x["role"]) for x in chat]
    assert tokenizer.encode_chat(chat, True, continues) == expected_ids(source, parts, continues)


def nested(depth):
    return [nested(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("chat", "cause"),
    [
        ([said("", "robot")], "no robots"),
        ([{"role": "user"}], "content"),
        ([said(None)], "content"),
        ([said("Hi"), "Hi"], "role"),
        ([said([{"type": "image_url"}])], "list of parts"),
        ([said("\ud800")], "Unicode"),
        ([said(nested(70), "tool")], "64 deep"),
    ],
)
def test_bad_messages_are_explained(chat, cause):
    with pytest.raises(UsageError, match=cause):
        TOKENIZER.encode_chat(chat)


def test_a_message_that_the_template_drops_cannot_be_continued():
    with pytest.raises(UsageError, match="cannot be continued"):
        pair(tiny_tokenizer(), "{{ messages[0].role }}")[1].encode_chat([said("Hi")], continues=True)


@pytest.mark.parametrize("chat", [[said(" " * 10**6)], [said("")] * 10**6, [said([[]] * 10**6, "tool")]], ids=len)
def test_a_chat_that_cannot_fit_is_refused_before_it_is_rendered(chat):
    with pytest.raises(ContextError):
        pair(tiny_tokenizer(), "{{ raise_exception('rendered') }}")[1].encode_chat(chat, context=256)
