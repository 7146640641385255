"""What `raygate env` gives to each version of Ray. `tests/api/ray` runs the real old clients."""

import json
import subprocess
import sys

import pytest

from raygate.cli.access.old_ray import SHELL_FUNCTION


def with_ray(cli, version):
    """Variables under which that version is installed, with a `ray` that prints its RAY_ADDRESS and arguments."""
    cli.write(f"site/ray-{version}.dist-info/METADATA", f"Name: ray\nVersion: {version}\n")
    (ray := cli.write("bin/ray", '#!/bin/sh\necho "${RAY_ADDRESS-unset}" "$@"\n')).chmod(0o755)
    ray.with_name("python3").symlink_to(sys.executable)
    return {"PATH": str(ray.parent), "PYTHONPATH": str(cli.folder / "site")}


@pytest.mark.parametrize("version", ["2.52.0", "2.100.1", "3.0.0.dev0"])
def test_a_recent_ray_gets_only_exports(cli, version):
    done = cli("env", **with_ray(cli, version))
    assert all(line.startswith("export ") for line in done.stdout.splitlines())
    assert ("RAY_JOB_HEADERS" not in done.stdout, done.stderr) == (True, "")


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_an_old_ray_sees_ray_address_in_its_job_commands_only(cli, held, shell):
    variables = with_ray(cli, "2.51.1")
    cli.write("email.py", "raise SystemExit('a module in the current folder was run')")
    uses = 'ray job "a b"; ray status; echo "${RAY_ADDRESS-unset}"; unset RAY_API_SERVER_ADDRESS; ray job list'
    exports = cli("env", **variables).stdout
    assert exports.endswith(SHELL_FUNCTION + "\n")
    printed = subprocess.check_output([shell, "-uc", exports + uses], env=variables, text=True)
    assert printed.splitlines() == [f"{held.url} job a b", "unset status", "unset", "unset job list"]


def test_the_token_joins_the_headers_that_are_set(cli):
    done = cli("env --json", RAY_JOB_HEADERS='{"Authorization": "for a proxy"}', **with_ray(cli, "2.9.3"))
    headers = json.loads(json.loads(done.stdout)["RAY_JOB_HEADERS"])
    assert headers == {"Authorization": "for a proxy", "X-Ray-Authorization": f"Bearer {cli.token}"}


def test_the_token_of_an_earlier_gateway_is_replaced_for_any_ray(cli):
    done = cli("env --json", RAY_JOB_HEADERS='{"X-Ray-Authorization": "Bearer earlier"}', PATH="")
    assert json.loads(json.loads(done.stdout)["RAY_JOB_HEADERS"]) == {"X-Ray-Authorization": f"Bearer {cli.token}"}


@pytest.mark.parametrize("headers", ["{hush", '["hush"]'])
def test_broken_headers_are_refused_without_their_content(cli, headers):
    said = cli.error("env", RAY_JOB_HEADERS=headers, **with_ray(cli, "2.35.0"))
    assert "RAY_JOB_HEADERS does not hold a JSON object" in said
    assert "hush" not in said
