"""Inputs on web servers: ranges, redirects, and URLs that hold credentials."""

import functools
import http.server
import threading

import numpy as np
import pytest
import zarr

from poolq_shared.status import StatusCode
from tests import s3
from tests.marks import MAX2, SMALL, assert_max2, npy, plain
from tests.processes import cli


@pytest.fixture
def site(tmp_path):
    """Python's own server, which knows no ranges, with the redirects in `.moved`."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            if self.path not in server.moved:
                return super().do_GET()
            self.send_response(302)
            self.send_header("Location", server.moved[self.path])
            return self.end_headers()

    (root := tmp_path / "site").mkdir()
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=root)
    ) as server:
        server.root, server.moved, server.asked = root, {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_files_and_zarr_folders_are_read_from_a_plain_server(site, tmp_path):
    np.save(site.root / "a b.npy", plain())
    zarr.create_array(site.root / "x.zarr", data=plain(1), chunks=(4, 4))
    command = (
        "run",
        f"{site.url}/a%20b.npy",
        f"{site.url}/x.zarr/",
        "-o",
        tmp_path,
        "--mode=max",
        "--kernel=2",
    )
    assert cli(*command).stdout == "2 of 2 jobs OK\n"
    assert_max2([np.load(tmp_path / "a b.npy")], [plain()])
    zarr.open_array(site.root / "x.zarr")[...] = plain(2)  # Only its chunks change.
    assert cli(*command, "--direct").stdout == "2 of 2 jobs OK (1 up to date)\n"
    assert_max2([zarr.open_array(tmp_path / "x.zarr")[...]], [plain(2)])


def test_a_worker_follows_no_redirect_out_of_what_it_allows(fleet, site):
    for folder in ("open", "closed"):
        (site.root / folder).mkdir()
        np.save(site.root / folder / "x.npy", plain())
    flags = ("--nireq", 1, "--allow", f"{site.url}/open", "--lease", 60)
    fleet.start(*flags).kill()  # It stays listed.
    site.moved["/open/a.npy"] = site.moved["/open/b.npy"] = "/open/x.npy"
    inside, turned = (fleet.client.submit(f"{site.url}/open/{name}.npy", MAX2) for name in "ab")
    site.moved["/open/b.npy"] = "/open/../closed/x.npy"
    fleet.start(*flags)
    assert inside.outcome(60).profile["load"].exec_type == "file"
    assert turned.wait(60) == StatusCode.OUT_OF_BOUNDS
    assert "/closed/x.npy" not in site.asked
    streamed = fleet.client.submit(f"{site.url}/open/b.npy", MAX2).outcome(60)
    assert streamed.profile["load"].exec_type == "redis"
    assert_max2([inside.result(), streamed.output], [plain()] * 2)


def test_a_signed_url_is_read_by_ranges_and_its_signature_goes_nowhere(
    make_fleet, bucket, tmp_path
):
    bucket.put("x.npy", npy(x := plain(0, (12, 200, 200))))
    signed = [
        bucket.server.raw.generate_presigned_url(
            "get_object", {"Bucket": "lab", "Key": f"{bucket.prefix}/{name}"}
        )
        for name in ("x.npy", "missing.npy")
    ]
    signed.append(bucket.server.endpoint.replace("//", "//me:pass/word@") + "/lab/none.npy")
    fleet = make_fleet("--appendonly", "yes", "--appendfsync", "always")
    worker = fleet.start(*SMALL, "--allow", bucket.server.endpoint)
    files = ("--stack", "-o", "all.npy", "--report", "report.csv", "--json", "--redis", fleet.url)
    done = cli("submit", *signed, "--mode=max", "--kernel=2,2", *files, cwd=tmp_path)
    assert_max2(np.load(tmp_path / "all.npy"), [x])
    written = [*tmp_path.rglob("*"), *fleet.redis.program.folder.rglob("*.aof")]
    said = (done.stdout + done.stderr + worker.log).encode()
    said += b"".join(path.read_bytes() for path in written if path.is_file())
    assert b"missing.npy" in said
    assert not [word for word in (b"Signature", b"pass/word", s3.KEY.encode()) if word in said]
