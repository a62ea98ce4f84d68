"""The examples in the manual and in docstrings run."""

import doctest
import io
import re

import numpy as np
import pytest

import poolq
from tests.processes import ROOT

BLOCKS = {
    page.name: blocks
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M))
}


@pytest.mark.parametrize("page", BLOCKS)
def test_a_pages_examples_run_in_order(page, served, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("POOLQ_REDIS_URL", served.url)
    exec(compile("\n".join(BLOCKS[page]), page, "exec"), {})


def test_every_public_name_is_documented_and_its_examples_run(served):
    names = {name: getattr(poolq, name) for name in poolq.__all__}
    assert [name for name, value in names.items() if ">>>" not in value.__doc__] == []
    scope = {**names, "io": io, "np": np, "client": served.client, "url": served.url}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for name, value in names.items():
        for example in doctest.DocTestFinder().find(value, name, globs=dict(scope)):
            runner.run(example)
    assert runner.tries > 10
    assert runner.failures == 0
