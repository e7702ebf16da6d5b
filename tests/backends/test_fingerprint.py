import json
from dataclasses import replace
from pathlib import Path

from layersim.backends import find_backend
from layersim.backends.fingerprint import fingerprint
from layersim.estimate import store_format

STORE = Path(__file__).parents[1] / "data" / "formats" / "store-schema-1.json"


def test_a_librarys_adapter_is_known_by_its_revision_and_not_by_its_source():
    backend = find_backend("gdn", "fla")
    assert fingerprint(replace(backend, run=print)) == fingerprint(backend)
    assert fingerprint(replace(backend, revision=backend.revision + 1)) != fingerprint(backend)


def test_a_store_that_holds_digests_of_adapters_is_read_as_their_revisions():
    data = json.loads(STORE.read_text())
    kinds = [("vllm", "0123abcd"), ("vllm", "0123abcd.1"), ("triton", "0123abcd"), ("", "0123abcd")]
    for entry, (library, code) in zip(data["series"], kinds, strict=False):
        entry[2], entry[4] = library, code
    found = {(s.series.library, s.series.code) for p in store_format.loads(json.dumps(data))[1] for s in p.samples}
    assert found >= {("vllm", "r0"), ("vllm", "r1"), ("triton", "0123abcd"), ("", "0123abcd")}
