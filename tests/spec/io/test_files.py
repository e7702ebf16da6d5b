import pytest

from layersim.spec.errors import LayersimError
from layersim.spec.io.files import read_json, read_yaml, shipped
from layersim.spec.models.catalog import load_model

TINY = (shipped("model_configs") / "tiny.yaml").read_text()
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encoding_and_line_ends_do_not_matter(tmp_path, encoding, newline):
    path = tmp_path / "m.yaml"
    path.write_text("# modèle\n" + TINY, encoding=encoding, newline=newline)
    assert load_model(path) == load_model("tiny")
    path.write_text('{\n"a": "è"}', encoding=encoding, newline=newline)
    assert read_json(path) == {"a": "è"}


@pytest.mark.parametrize("read", [read_yaml, read_json])
def test_bytes_that_are_not_text_are_refused(tmp_path, read):
    (tmp_path / "m").write_text('{"a": "è"}', encoding="cp1252")
    with pytest.raises(LayersimError, match="m: it is not UTF-8 text at position 7; save it as UTF-8"):
        read(tmp_path / "m")


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("vocab: 1024", "vocab: 1k"),
        ("vocab: 1024", "vocab: 1,024"),
        ("vocab: 1024", "vocab: 1_024"),
        ("vocab: 1024", "vocab: 01024"),
        ("vocab: 1024", "Vocab: '1024'"),
        ("vocab: 1024", "vocab: 1024.0"),
        ("1.0e-6", "1e-6"),
        ("1.0e+7", "10,000,000"),
        ("type: gdn", "Type: GDN"),
        ("[gdn, moe]", "[GDN, MoE]"),
        ("  moe:", "  MoE:"),
        ("  ", "\u00a0\u00a0"),
        ("    key_dim: 32", "    <<: {key_dim: 32, value_dim: 1}"),
    ],
)
def test_other_spellings_give_the_same_model(tmp_path, clean, typed):
    assert clean in TINY
    (tmp_path / "m.yaml").write_text(TINY.replace(clean, typed), encoding="utf-8")
    assert load_model(tmp_path / "m.yaml") == load_model("tiny")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TINY + "hidden: 64\n", "duplicate key 'hidden', first on line 3"),
        (TINY.replace("hidden:", "hiden:"), "unknown key 'hiden' (did you mean hidden?)"),
        (TINY.replace("vocab: 1024", "vocab: 32.000"), "vocab: 32.000 is ambiguous"),
        (TINY.replace("vocab: 1024", "vocab: 1:30"), "vocab: '1:30' is not a whole number"),
        (TINY.replace("vocab: 1024", "vocab: " + "9" * 5000), "too long for a number"),
        ("mlp: {width: 8,192}", "8,192 is ambiguous; write 8192"),
        ("mlp: {width: 128,256}", "128,256 is ambiguous; write 128256"),
        ("projector: [64, 4,096]", "4,096 is ambiguous; write 4096, or 4, 096"),
        ("norm:\n\teps: 1", "line 2: YAML does not allow a tab"),
        (BOMB, "aliases expand to more than"),
        ("a: &a [*a]", "an alias holds itself"),
        ("[" * 2000, "nested too deeply"),
        ("a: !!python/name:os.getcwd", "could not determine a constructor"),
        ("a: !!bool maybe", "not valid YAML"),
        ("- 1", "must be keys with values"),
        ("\n", "the file is empty"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, text, message):
    (tmp_path / "m.yaml").write_text(text)
    with pytest.raises(LayersimError, match=r"m\.yaml: ") as error:
        load_model(tmp_path / "m.yaml")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"), [('{"a": 1, "a": 2}', "duplicate key 'a'"), ('{"a": 1,\n"b" 2}', "line 2")]
)
def test_bad_json_is_refused(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(LayersimError, match=message):
        read_json(tmp_path / "c.json")


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(LayersimError, match="cannot read it"):
        read_yaml(tmp_path / "absent.yaml")
