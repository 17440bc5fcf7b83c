import pytest
from infopt.passes import Quantize

from infopt.compile.pipeline.recipe import read_recipe, resolve
from infopt.errors import UsageError

WANTED = [Quantize(bits=4, exclude=["head", "layers.0"])]
YAML = "# Für Tests\npasses:\n\n  - quantize:\n      bits: 4\n      exclude: [head, layers.0]\n"
JSON = '{\n\t"passes": [\n\t\t{"quantize": {"bits": 4, "exclude": ["head", "layers.0"]}}\n\t]\n}'


@pytest.mark.parametrize(
    "passes",
    [
        "quantize:bits=4:exclude=head+layers.0",
        " quantize : bits = 4 : exclude=head+layers.0 ",
        ["quantize:bits=4:exclude=head+layers.0"],
        [{"quantize": {"bits": "4", "exclude": ["head", "layers.0"]}}],
        WANTED,
    ],
)
def test_every_spelling_gives_the_same_passes(passes):
    assert resolve(passes) == WANTED


def test_stages_give_the_order():
    assert [each.name for each in resolve("fuse-norms,quantize")] == ["quantize", "fuse-norms"]
    assert resolve("none") == resolve([]) == []


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("quantise", "Did you mean 'quantize'"),
        ("quantize:bit=4", "Did you mean 'bits'"),
        ("quantize:method=rnt", "Did you mean 'rtn'"),
        ("quantize:group_size=48", "Choices: .*32"),
        ("quantize:bits", "option=value"),
        ("quantize:bits=4:bits=8", "each option once"),
        ("quantize,quantize", "given twice"),
        ("", "write 'none'"),
    ],
)
def test_mistakes_are_explained(spec, message):
    with pytest.raises(UsageError, match=message):
        resolve(spec)


@pytest.mark.parametrize("text", [YAML, JSON, YAML.replace("\n", "\r\n")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_recipes_read_however_they_were_saved(text, encoding, tmp_path):
    (tmp_path / "recipe").write_bytes(text.encode(encoding))
    assert read_recipe(tmp_path / "recipe") == (WANTED, False)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "one key, 'passes'"), (b"passes: [a: b: c", "neither YAML nor JSON.*line 1"), (b" " * 2**21, "1 MiB")],
    ids=["empty", "malformed", "huge"],
)
def test_bad_recipes_are_refused(content, message, tmp_path):
    (tmp_path / "recipe").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_recipe(tmp_path / "recipe")
