import re
from pathlib import Path

import pytest

from tests.support.stand_in import roomy


def peak_memory(gateway):
    return 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{gateway.process.pid}/status").read_text())[1])


@pytest.mark.slowest
def test_a_gigabyte_of_log_takes_no_memory_and_its_last_lines_arrive(start_gateway, stand_in):
    gateway = start_gateway(roomy(), prepare=stand_in.prepare, storage="local")
    client = gateway.client()
    client.submit("bytes 1000000").wait()
    before = peak_memory(gateway)

    job = client.submit(f"echo first; bytes {2**30}; echo last")

    assert job.wait().state == "succeeded"
    assert job.attempts()[0].log_size == 2**30 + len("first\nlast\n")
    tail = gateway.http().get(f"/v1/jobs/{job.id}/log", params={"tail": 2})
    assert tail.text == f"{'x' * 63}\nlast\n"
    others = b"".join(chunk.replace(b"x" * 63 + b"\n", b"").strip(b"x") for chunk in job.logs()).split(b"\n")
    assert [line for line in others if line.strip(b"x")] == [
        b"first",
        b"[raygate] 768Mi are not kept here: the log passed its size limit or its retention",
        b"last",
    ]
    with gateway.http().stream("GET", f"/api/jobs/{job.id}/logs") as as_json:
        assert sum(map(len, as_json.iter_bytes())) > 256 * 2**20
    assert peak_memory(gateway) - before < 64 * 2**20
    assert sum(path.stat().st_size for path in gateway.data_dir.glob("blobs/logs/*/*/*")) < 258 * 2**20
