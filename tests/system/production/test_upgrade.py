"""A job that a released server started on real Ray goes on under this one."""

from functools import partial

import pytest

from tests.support import release
from tests.support.backups import unstarted
from tests.support.gateway import log_of
from tests.support.usage import ledger
from tests.support.waiting import until

# Each part is longer than a segment of the stored log, and ends inside one.
LINES = 30_000
PARTS = ("before", "between", "after")
SCRIPT = f"""
echo ran >> $NOTES/runs
for part in {" ".join(PARTS)}; do
  until [ -e $NOTES/$part ]; do sleep 0.1; done
  seq -f "$part %g" {LINES}
  echo "$part $PASSWORD"
  touch $NOTES/$part-printed
done
"""


def printed(*parts):
    return "".join(f"{part} {line}\n" for part in parts for line in (*range(1, LINES + 1), "***"))


@pytest.mark.ray
@pytest.mark.parametrize(
    ("number", "storage", "backend"),
    [
        pytest.param("1", "local", "local", marks=pytest.mark.slowest),
        ("1", "production", "attached"),
        ("2", "local", "local"),
        pytest.param("2", "production", "attached", marks=pytest.mark.slowest),
    ],
)
def test_a_job_that_runs_across_the_upgrade_ends_once_with_its_whole_log(number, storage, backend, tmp_path, request):
    config = {"backends": {"ray": request.getfixturevalue("ray_head").backend()}} if backend == "attached" else {}
    (notes := tmp_path / "notes").mkdir()
    (notes / "before").touch()
    with unstarted(tmp_path / "gateway", config, storage) as gateway:
        with release.serving(number, gateway):
            its_cli = partial(release.command, number, gateway)
            its_cli("secret", "set", "PASSWORD", stdin="not a real password")
            its_cli("run", "-d", "--id", "job", "-e", f"NOTES={notes}", "--secret", "PASSWORD", "--", SCRIPT)
            until(lambda: its_cli("logs", "job") == printed("before"), "the first part of the log")
            assert release.format_of(gateway) == number, "this is not the release"

        (notes / "between").touch()
        until((notes / "between-printed").exists)
        gateway.start()
        (notes / "after").touch()
        job = (client := gateway.client()).job("job")

        assert (job.wait().state, job.info().attempts) == ("succeeded", 1)
        assert [event.state for event in job.events() if event.state.ended] == ["succeeded"]
        assert [event.type for event in client.events() if event.state.ended] == ["succeeded"]
        assert list(ledger(gateway)) == [(job.id, 1)]
        assert (notes / "runs").read_text() == "ran\n"
        assert log_of(job).splitlines() == printed(*PARTS).splitlines()
        assert "Traceback" not in gateway.log, gateway.log
