"""Datasets from a hub that fails: a server on loopback that speaks as much of its API as `datasets` uses."""

import io
import json
import os
import random
import re
import subprocess
import sys
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlparse

import pyarrow.parquet
import tenacity

from data_pipeline import retries
from data_pipeline.prepare.preparation import Preparation


def parquet(texts):
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), buffer := io.BytesIO(), row_group_size=50)
    return buffer.getvalue()


SHA, TEXTS = "a" * 40, [f"row {n} of the model" for n in range(400)]
FILES = {
    "lines": {
        f"train-{n}.jsonl": "".join(json.dumps({"text": t}) + "\n" for t in TEXTS[n::2]).encode() for n in (0, 1)
    },
    "table": {f"train-{n}.parquet": parquet(TEXTS[n::2]) for n in (0, 1)},
}


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path, asked = unquote(urlparse(self.path).path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        name, rest = re.search(r"/us/(\w+)(.*)", path).groups() if "/us/" in path else ("", "")
        files, status, is_file = FILES.get(name, {}), 200, "/resolve/" in path
        entries = [{"type": "file", "path": each, "size": len(files[each]), "oid": SHA} for each in files]
        if is_file:
            body = files.get(rest.rpartition("/")[2])
        elif "/paths-info/" in rest:
            body = json.dumps([each for each in entries if each["path"] in parse_qs(asked.decode())["paths"]]).encode()
        elif rest.startswith("/tree/"):
            body = json.dumps(entries).encode() if rest.strip("/").count("/") == 1 else None
        else:
            body = json.dumps(
                {"id": f"us/{name}", "sha": SHA, "siblings": [{"rfilename": each} for each in files]}
            ).encode()
        if body is None:
            status, body = 404, b""
        elif span := re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            status, body = 206, body[int(span[1]) : int(span[2] or len(body)) + 1]
        fault = self.server.fault(is_file and bool(body) and self.command == "GET")
        if fault == "dropped":
            return
        self.send_response(429 if fault == "busy" else status)
        headers = {"X-Repo-Commit": SHA, "ETag": SHA} | (
            {"X-Error-Code": "EntryNotFound"} if status == 404 and not fault else {}
        )
        for key, value in (headers | ({} if fault == "cut unseen" else {"Content-Length": len(body)})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: body.rfind(b"\n", 0, len(body) // 2) + 1] if "cut" in fault else body)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


def prepare_all(folder, tokenizer_dir):
    """In a process of its own, since the libraries read HF_ENDPOINT as they load. Only the pauses are shortened."""
    import datasets

    retries.BACK_OFF, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = tenacity.wait_none(), False
    for key in [key for key in vars(datasets.config) if key.endswith("RETRY_INTERVAL")]:
        setattr(datasets.config, key, 0)
    for turn in (1, 2):
        for name in FILES:
            Preparation([f"hf:us/{name}"], tokenizer_dir, 16, Path(folder, f"{name}-{turn}"), workers=1).run()
        Path(folder, "failing").touch()


def test_429s_cut_replies_and_dropped_connections_change_no_byte(tmp_path, tokenizer_dir):
    server, draw, faults = ThreadingHTTPServer(("127.0.0.1", 0), Hub), random.Random(0), Counter()
    calls = Counter()

    def fault(is_download):
        """None while a reference is made. Then some of the other requests fail, and most downloads."""
        calls[is_download] += 1
        kinds = ["busy", "cut", "dropped", "cut unseen", ""] if is_download else ["busy", "dropped", *[""] * 18]
        kind = (kinds[calls[True] % 5] if is_download else draw.choice(kinds)) * (tmp_path / "failing").exists()
        faults[kind] += 1
        return kind

    server.fault = fault
    threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
    script = f"import test_hub; test_hub.prepare_all({str(tmp_path)!r}, {str(tokenizer_dir)!r})"
    ours = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    try:
        subprocess.run(
            [sys.executable, "-c", script], env=ours | settings | {"PYTHONPATH": str(Path(__file__).parent)}, check=True
        )
    finally:
        server.shutdown()
    for name in FILES:
        whole, tried = (
            {str(f.relative_to(out)): f.read_bytes() for f in out.rglob("*.*")}
            for out in sorted(tmp_path.glob(f"{name}-*"))
        )
        assert whole == tried and SHA in whole["origin.json"].decode()
        assert sum(each["documents"] for each in json.loads(whole["manifest.json"])["splits"].values()) == len(TEXTS)
    assert len(faults) == 5
