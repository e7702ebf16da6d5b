import pickle

import pytest

from layersim.spec.errors import LayersimError
from layersim.spec.request.presets import Preset, load_preset, preset_names, write_preset


def test_shipped_presets():
    assert [load_preset(name.upper()).name for name in preset_names()] == preset_names()
    assert load_preset("torch").backends == {}
    vllm = load_preset("vllm")
    assert vllm.backends["gdn"] == ("flashinfer",)
    assert pickle.loads(pickle.dumps(vllm)) == vllm


def test_an_unknown_preset_lists_the_choices():
    with pytest.raises(LayersimError, match=r"did you mean vllm\?.*fastest"):
        load_preset("vlm")


def test_letter_case_does_not_matter(tmp_path):
    (tmp_path / "p.yaml").write_text("Backends:\n  GDN: FLA\n  norm: [vLLM, compile]\n")
    assert load_preset(tmp_path / "p.yaml") == Preset("p", {"gdn": ("fla",), "norm": ("vllm", "compile")})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backends: {gdn: 'my.module:scan'}", "a preset never imports"),
        ("backends: {gdn: [fla, 'my.module:scan']}", "a preset never imports"),
        ("backends: {gdn: []}", "backends.gdn: must not be empty"),
        ("backends:\n  gdn:", "must be text, not an empty value"),
        ("backends:\n  gdn: fla, vllm", "or a list such as"),
        ("backends: {gdn: fla, GDN: vllm}", "duplicate key 'GDN'"),
        ("backend: {gdn: fla}", "did you mean backends"),
        ("schema: 2\nbackends: {}", "schema: this version of layersim reads schema 1"),
    ],
)
def test_a_bad_preset_is_refused(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(LayersimError, match=rf"p\.yaml: .*{message}"):
        load_preset(tmp_path / "p.yaml")


def test_a_written_preset_is_read_back_and_survives_a_failed_write(tmp_path):
    path = tmp_path / "best.yaml"
    write_preset(path, {"gdn": "fla"}, "122B: tuned # on an H200")
    with pytest.raises(LayersimError, match="never imports"):
        write_preset(path, {"gdn": "my.module:scan"}, "")
    for unwritable in (tmp_path / "absent" / "best.yaml", tmp_path):
        with pytest.raises(LayersimError, match="cannot write"):
            write_preset(unwritable, {"gdn": "fla"}, "")
    assert load_preset(path) == Preset("best", {"gdn": ("fla",)})
    assert list(tmp_path.iterdir()) == [path]
