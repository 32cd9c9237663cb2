"""Downloading references, from a server on loopback that holds synthetic files."""

import hashlib
import io
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from epiduck.common.messages import EpiduckError
from epiduck.ingest import references

MODEL = b'# centroid.A: 0.5 -1\n# centroid.B: 2 0.25\n"probe","EntrezGene.ID"\n"G1","1"\n"G2","2"\n'


@pytest.fixture
def server(tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            self.send_response(503 if served.requests <= served.failure_count else served.status)
            self.send_header("Content-Type", served.kind)
            self.send_header("Content-Length", str(len(served.body) + served.missing))
            self.end_headers()
            self.wfile.write(served.body)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("EPIDUCK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(references, "RETRY_COUNT", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.status, served.kind, served.body, served.missing = 0, 200, "text/csv", MODEL, 0
        served.failure_count = 0
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


CENTROIDS = replace(references.REFERENCES["pam50"], sha256=hashlib.sha256(MODEL).hexdigest())


def test_a_download_is_verified_and_cached(server, tmp_path):
    for _ in range(2):
        assert references.fetch_reference(CENTROIDS, server.url).read_text() == "gene,A,B\nG1,0.5,2\nG2,-1,0.25\n"
    assert server.requests == 1
    (tmp_path / "cache/references/pam50_model.csv").write_text("damaged")
    assert "G1" in references.fetch_reference(CENTROIDS, server.url).read_text()
    assert server.requests == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"body": b"other"}, "SHA-256"),
        ({"missing": 9}, "truncated|IncompleteRead"),
        ({"status": 404}, "404"),
        ({"kind": "text/html", "body": b"<html></html>"}, "SHA-256"),
    ],
)
def test_a_bad_download_is_rejected_and_not_kept(server, tmp_path, fault, message):
    vars(server).update(fault)
    with pytest.raises(EpiduckError, match=message):
        references.fetch_reference(CENTROIDS, server.url)
    assert not list((tmp_path / "cache/references").iterdir())


MANIFEST = b"probe_id,chrom,pos\ncg1,1,100\n"


@pytest.mark.parametrize("name", ["450k", "epic"])
@pytest.mark.parametrize("body", [b"<html><body>Sign in</body></html>\n", b"Service unavailable\nTry later\n", b""])
def test_an_error_page_is_not_cached_as_a_manifest(server, tmp_path, name, body):
    server.body = body
    with pytest.raises(EpiduckError, match="the response is not Illumina's"):
        references.fetch_reference(references.REFERENCES[name], server.url)
    assert not list((tmp_path / "cache/references").iterdir())


def test_an_unparsed_cache_entry_is_replaced_after_a_retry(server, tmp_path, monkeypatch):
    monkeypatch.setattr(references, "RETRY_COUNT", 1)
    manifest = references.REFERENCES["450k"]
    cached = tmp_path / "cache/references" / manifest.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    cached.write_text("Service unavailable")
    server.body, server.failure_count = MANIFEST, 1
    for _ in range(2):
        assert references.fetch_reference(manifest, server.url).read_bytes() == MANIFEST
    assert server.requests == 2


def test_a_directory_is_a_mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("EPIDUCK_CACHE", str(tmp_path / "cache"))
    with pytest.raises(EpiduckError, match="No such file"):
        references.fetch_reference(CENTROIDS, str(tmp_path))
    (tmp_path / "pam50_model.csv").write_bytes(MODEL)
    assert references.fetch_reference(CENTROIDS, str(tmp_path)).read_text().startswith("gene,A,B")


@pytest.mark.slow
def test_one_command_shows_the_terms_and_ingests(server, store, command):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as zipped:
        zipped.writestr("notes.csv", "x\n")
        zipped.writestr("folder/manifest.csv", "probe_id,chrom,pos\ncg1,1,100\n")
    server.body = archive.getvalue()
    assert "Terms: Illumina's" in command("reference", "epic", store.root, "--mirror", server.url).stderr
    assert store.sql("SELECT probe_id, chrom, pos FROM probes").fetchall() == [("cg1", "chr1", 100)]
