"""A real S3 server on loopback: SeaweedFS where it is installed, and otherwise moto's."""

import json
import os
import secrets
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from poolq.testing.program import Program
from tests.processes import ROOT, free_port

WEED = shutil.which("weed", path=f"{ROOT}/.tools/bin:{os.environ['PATH']}")
KEY, SECRET = "poolq-test-key", "poolq-test-s3cr3t"
BUCKET = "lab"


def environment(endpoint):
    """All that a client needs, so that it never looks for a cloud or its metadata address."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "POOLQ_STORE_RETRY_SECONDS": "",
        "NO_PROXY": "127.0.0.1",
    }


def weed_ports():
    names = ("master.port", "volume.port", "filer.port")
    return {name: free_port() for name in (*names, *(f"{n}.grpc" for n in (*names, "s3.port")))}


def weed_flags(ports, folder):
    sockets = (f"-{part}.localSocket={folder}/{part}.sock" for part in ("filer", "s3"))
    return [*(f"-{name}={port}" for name, port in ports.items()), *sockets]


def remove_sockets(ports):
    """SeaweedFS makes these in /tmp, wherever its folder is."""
    for name, port in ports.items():
        Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


class S3:
    """It has the bucket `lab`. Anyone may read its bucket `open`, if it is SeaweedFS."""

    def __init__(self):
        import boto3  # Only tests that need a bucket need this.
        import botocore.config

        self.program, self.port, self._ports = Program(), free_port(), {}
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.raw = boto3.client(
            "s3",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            region_name="us-east-1",
            config=botocore.config.Config(
                retries={"total_max_attempts": 1},
                proxies={},
                signature_version="s3v4",
                request_checksum_calculation="when_required",
            ),
        )
        moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.port]
        self.program.run(self._weed() if WEED else moto)
        self.program.require(self._answers, "the S3 server did not start")

    def _weed(self):
        folder = self.program.folder
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identities = [
            {
                "name": "test",
                "credentials": credentials,
                "actions": ["Admin", "Read", "Write", "List"],
            },
            {"name": "anonymous", "actions": ["Read:open", "List:open"]},
        ]
        self.program.start(["true"], log=folder / "log")  # The folder exists once it answers.
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self._ports = weed_ports()
        return [
            *(WEED, "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *(
                "-master.telemetry=false",
                "-volume.max=200",
                "-volume.minFreeSpace=100MiB",
                "-master.volumeSizeLimitMB=256",
            ),
            *("-s3", f"-s3.port={self.port}", "-s3.port.iceberg=0", f"-s3.config={folder}/s3.json"),
            *weed_flags(self._ports, folder),
        ]

    def _answers(self):
        import botocore.exceptions

        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            for bucket in (BUCKET, "open"):
                with suppress(
                    self.raw.exceptions.BucketAlreadyExists,
                    self.raw.exceptions.BucketAlreadyOwnedByYou,
                ):
                    self.raw.create_bucket(Bucket=bucket)
            # SeaweedFS keeps a tiny object without a volume, which it takes seconds to make.
            return self.raw.put_object(Bucket=BUCKET, Key="ready", Body=bytes(2**16))
        return None

    def close(self):
        self.program.close()
        remove_sockets(self._ports)

    def keys(self, prefix, bucket=BUCKET):
        pages = self.raw.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [each["Key"] for page in pages for each in page.get("Contents", [])]


class Folder:
    """A folder in the bucket, handled through boto3 and so without poolq."""

    def __init__(self, server, proxy=None, bucket=BUCKET):
        self.server, self.proxy, self._bucket = server, proxy, bucket
        self.prefix = secrets.token_hex(4)
        self.root = f"s3://{bucket}/{self.prefix}"

    def __truediv__(self, name):
        return f"{self.root}/{name}"

    def put(self, name, data):
        self.server.raw.put_object(Bucket=self._bucket, Key=f"{self.prefix}/{name}", Body=data)

    def get(self, name):
        return self.server.raw.get_object(Bucket=self._bucket, Key=f"{self.prefix}/{name}")[
            "Body"
        ].read()

    def remove(self, name):
        self.server.raw.delete_object(Bucket=self._bucket, Key=f"{self.prefix}/{name}")

    def remove_all(self, start):
        for name in self.names(start):
            self.remove(name)

    def names(self, start=""):
        keys = self.server.keys(f"{self.prefix}/{start}", self._bucket)
        return sorted(key[len(self.prefix) + 1 :] for key in keys)


class DiskFolder:
    """The same for a folder on the disk."""

    def __init__(self, root):
        self.root = root
        root.mkdir(exist_ok=True)

    def __truediv__(self, name):
        return f"{self.root}/{name}"

    def put(self, name, data):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(data)

    def get(self, name):
        return (self.root / name).read_bytes()

    def remove(self, name):
        (self.root / name).unlink()

    def remove_all(self, start):
        shutil.rmtree(self.root / start, ignore_errors=True)
        (self.root / start).unlink(missing_ok=True)

    def names(self, start=""):
        found = (f"{top}/{name}" for top, _, names in os.walk(self.root) for name in names)
        return sorted(
            name for each in found if (name := os.path.relpath(each, self.root)).startswith(start)
        )


def upload(folder, path, name=None):
    """Copies a file or a Zarr folder. Returns its name there."""
    name = name or path.name
    for each in [path] if path.is_file() else [p for p in path.rglob("*") if p.is_file()]:
        folder.put(f"{name}/{each.relative_to(path)}".removesuffix("/."), each.read_bytes())
    return folder / name


def download(folder, name):
    """A copy of a file or a Zarr folder, which lasts until the tests end."""
    local = Path(tempfile.mkdtemp(dir=_DOWNLOADS.name))
    for each in folder.names(name):
        (local / each).parent.mkdir(parents=True, exist_ok=True)
        (local / each).write_bytes(folder.get(each))
    return local / name


_DOWNLOADS = tempfile.TemporaryDirectory(prefix="poolq-test-")
