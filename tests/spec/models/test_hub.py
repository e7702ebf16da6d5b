"""Models from the Hugging Face Hub, against a local server that speaks its protocol."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from layersim import LayersimError
from layersim.spec.models import hub
from layersim.spec.models.catalog import load_model
from layersim.spec.models.huggingface.quantization import QUANTIZATION_FILES

COMMIT = "c" * 40
LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "vocab_size": 1024,
    "auto_map": {"AutoConfig": "code.Config"},
}
REPOSITORIES = {
    "acme/Plain": {"config.json": LLAMA, "code.py": "", "model.safetensors": ""},
    "acme/Fp8": {"config.json": LLAMA, "hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}},
    "acme/Gated": {"config.json": LLAMA},
    "acme/Mirrored": {"config.json": LLAMA},
    "acme/Gguf": {},
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repository, _, rest = self.path[1:].partition("/resolve/")
        name, files = rest.partition("/")[2], REPOSITORIES.get(repository)
        self.server.asked.append(name)
        body = json.dumps((files or {}).get(name)).encode()
        if repository == "acme/Mirrored" and name not in files:
            status, code = 404, ""
        elif repository == "acme/Busy":
            status, code = 503, ""
        elif files is None:
            status, code = 401, "RepoNotFound"
        elif repository == "acme/Gated" and self.headers["authorization"] != "Bearer made-up":
            status, code = 401, "GatedRepo"
        else:
            status, code = (200, "") if name in files else (404, "EntryNotFound")
        self.send_response(status)
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *unused):
        pass


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.delenv("HF_TOKEN", raising=False)
    hub.fetch_config.cache_clear()
    yield tmp_path / "cache"
    hub.fetch_config.cache_clear()


@pytest.fixture
def server(own_cache, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as found:
        found.asked, url = [], f"http://127.0.0.1:{found.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=found.serve_forever, args=(0.01,), daemon=True).start()
        yield found
        found.shutdown()


def stop(server):
    server.shutdown()
    server.server_close()
    hub.fetch_config.cache_clear()


def test_only_the_config_files_are_fetched(server):
    config = load_model("acme/Plain")
    assert (config.name, config.layers, config.dtype) == ("Plain", 3, "bf16")
    assert set(filter(None, server.asked)) == {"config.json", *QUANTIZATION_FILES}


def test_a_file_beside_the_config_sets_the_dtype(server):
    assert load_model("acme/Fp8").dtype == "fp8-tensor"


def test_a_mirrors_plain_404_means_that_a_file_is_absent(server):
    assert not load_model("acme/Mirrored").notes


def test_the_token_opens_a_gated_repository(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    assert load_model("acme/Gated").layers == 3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acme/Gated", "is gated .* `hf auth login`"),
        ("acme/Absent", "is not a file or folder here, and the Hugging Face Hub has no such repository"),
        ("acme/Gguf", "has no config.json"),
        ("acme/Busy", "HTTP 503"),
        ("acme/a--b", "not a valid name"),
    ],
)
def test_a_refusal_says_why(server, name, message):
    with pytest.raises(LayersimError, match=message):
        load_model(name)


def test_without_the_hub_the_cache_answers_and_the_rest_fails_at_once(server):
    online = load_model("acme/Fp8")
    stop(server)
    assert load_model("acme/Fp8") == online
    started = time.monotonic()
    with pytest.raises(LayersimError, match="cannot be reached"):
        load_model("acme/Plain")
    assert time.monotonic() - started < 5


def test_offline_mode_makes_no_request(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LayersimError, match="HF_HUB_OFFLINE"):
        load_model("acme/Plain")
    assert not server.asked


def test_a_cache_that_may_lack_the_quantisation_file_is_noted(server, own_cache):
    load_model("acme/Fp8")
    next(own_cache.rglob("snapshots/*/hf_quant_config.json")).unlink()
    stop(server)
    assert "hf_quant_config.json; if it is quantised" in load_model("acme/Fp8").notes[-1]


def test_a_local_path_wins_and_a_mistyped_one_stays_local(server):
    Path("acme/Fp8").mkdir(parents=True)
    Path("acme/Fp8/config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 5}))
    assert load_model("acme/Fp8").layers == 5
    for mistyped in ("acme/Plain", "./other/Plain", "other/config.json", "a/b/c", Path("other/Plain")):
        with pytest.raises(LayersimError, match="no such file or folder"):
            load_model(mistyped)
    assert not server.asked
    assert load_model("hf://acme/Plain").layers == 3


def test_a_real_repository(own_cache):
    try:
        hub.fetch_config("HuggingFaceTB/SmolLM2-135M-Instruct")
    except LayersimError as error:
        pytest.skip(str(error))
    config = load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (config.name, config.hidden, config.layers) == ("SmolLM2-135M-Instruct", 576, 30)
