import os
import subprocess
import sys
import zipfile

import pytest

from tests.processes import ROOT

PACKAGES = ("producer/poolq", "worker/poolq_worker", "shared/poolq_shared")


def test_the_wheel_holds_every_source_file_and_runs(tmp_path):
    pytest.importorskip("hatchling")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    for folder in (ROOT / package for package in PACKAGES):
        for file in folder.rglob("*.*"):
            if "__pycache__" not in file.parts:
                assert (tmp_path / "site" / file.relative_to(folder.parent)).is_file()

    program = (
        "import poolq, numpy\n"
        "with poolq.local('CPU', nireq=1) as c:\n"
        "    print(poolq.__file__, c.submit(numpy.arange(4), poolq.Pooling('max', 2)).result())"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=environment,
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.stdout == f"{tmp_path}/site/poolq/__init__.py [1 3]\n", done.stderr
