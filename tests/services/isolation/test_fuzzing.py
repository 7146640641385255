"""RAYGATE_TEST_FUZZ_ROUNDS=20000 makes the run a long one, and RAYGATE_TEST_FUZZ_SEED picks other inputs."""

import asyncio
import os
import tempfile

import pytest

from raygate.domain.errors import Invalid
from raygate.services.isolation import sandbox
from tests.services.isolation.fuzzing import PARSERS, ROOT, fuzz

ROUNDS = int(os.environ.get("RAYGATE_TEST_FUZZ_ROUNDS") or 150)
SEED = int(os.environ.get("RAYGATE_TEST_FUZZ_SEED") or 1)


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_neither_crashes_nor_hangs(name, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    work = sandbox.Work("fuzzing", f"fuzzing the {name} parser", 10 + ROUNDS / 20, "look at its last input")
    with tempfile.TemporaryFile() as latest:
        try:
            taken = asyncio.run(sandbox.Sandbox().run(work, "tests", fuzz, name, SEED, ROUNDS, latest))
        except Exception as failure:
            pytest.fail(f"{failure}\nThe input: {os.pread(latest.fileno(), 3000, 0)!r}", pytrace=False)
    assert taken or name in ("patch", "xz", "gzip"), "no input got far into the parser"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("job file", b"gpus: !!bool ''", "does not fit its tag"),
        ("job file", b"gpus: !!int ''", "does not fit its tag"),
        ("rows", b'{"rate": 1e999}', "1e999 is too large"),
    ],
)
def test_what_a_long_run_has_found(name, data, message):
    with pytest.raises(Invalid, match=message):
        PARSERS[name][0](data)
