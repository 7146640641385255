"""runtime_env on real Ray. The jobs run side by side, and each test looks at one."""

import re
from types import SimpleNamespace

import pytest

from tests.support.gateway import log_of, reaches
from tests.support.packages import Index, tar_of, wheel_of, zip_of
from tests.support.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def index():
    with Index() as index:
        yield index


@pytest.fixture(scope="module")
def gateway(start_for_module, ray_head, index):
    projects = {"default": {"env": index.variables}}
    return start_for_module({"backends": {"ray": ray_head.backend()}, "projects": projects})


@pytest.fixture(scope="module")
def client(gateway):
    return gateway.client()


@pytest.fixture(scope="module")
def jobs(client, index, tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    index.publish("bypip", "WORD = 'pip'")
    index.publish("byuv", "WORD = 'uv'")
    index.files["code.zip"] = zip_of({"top/main.py": "import helper; print('remote', helper.WORD)"})
    (folder / "code.tar.gz").write_bytes(tar_of({"data.txt": b"from a tar\n"}))
    (folder / "helper.py").write_text("WORD = 'module'")
    in_a_task = "import ray, bypip; print(bypip.WORD, ray.get(ray.remote(lambda: __import__('bypip').WORD).remote()))"
    remote = {"working_dir": f"{index.url}/code.zip", "py_modules": [folder / "helper.py"]}
    return SimpleNamespace(
        pip=client.submit(["python", "-c", in_a_task], pip=["bypip==1.0"]),
        uv=client.submit("python -c 'import byuv; print(byuv.WORD)'", runtime_env={"uv": ["byuv"]}),
        remote=client.submit("python main.py", runtime_env=remote),
        tar=client.submit("cat data.txt", working_dir=folder / "code.tar.gz"),
        misspelt_pip=client.submit("echo ran", pip=["bypipp"], retries=3),
        misspelt_uv=client.submit("echo ran", runtime_env={"uv": ["byuvv"]}, retries=3),
        missing_uri=client.submit("echo ran", working_dir=f"{index.url}/absent.zip", retries=3),
    )


@pytest.mark.parametrize(
    ("name", "last_line"), [("pip", "pip pip"), ("uv", "uv"), ("remote", "remote module"), ("tar", "from a tar")]
)
def test_a_job_gets_its_code_and_requirements(jobs, name, last_line):
    job = getattr(jobs, name)
    assert job.wait().state == "succeeded", (job.info().reason, log_of(job))
    assert last_line in log_of(job).splitlines()


@pytest.mark.parametrize(
    ("name", "culprit"), [("misspelt_pip", "bypipp"), ("misspelt_uv", "byuvv"), ("missing_uri", "absent.zip")]
)
def test_a_failed_setup_names_its_cause_and_is_not_retried(jobs, name, culprit):
    job = getattr(jobs, name)
    ended = job.wait()
    assert (ended.state, ended.cause, ended.attempts, ended.exit_code) == ("failed", "setup", 1, None)
    assert culprit in ended.reason.partition("failed: ")[2]
    assert "Traceback" not in ended.reason
    assert culprit in log_of(job)
    assert "ran" not in log_of(job).splitlines()


def test_a_wheel_rebuilt_under_its_old_name_is_the_one_that_runs(client, tmp_path):
    jobs = {}
    for build in ("first", "second"):
        name, content = wheel_of("rebuilt", f"print('{build} build')")
        (tmp_path / name).write_bytes(content)
        jobs[build] = client.submit("python -m rebuilt", runtime_env={"py_modules": [tmp_path / name]})
    for build, job in jobs.items():
        assert job.wait().state == "succeeded", job.info().reason
        assert log_of(job) == f"{build} build\n"


def test_a_stalled_index_shows_as_installing_until_the_start_timeout(gateway, client, index):
    index.stall("stalled")
    job = client.submit("echo ran", pip=["stalled"], start_timeout="6s", retries=3)

    def message():
        return gateway.http().get(f"/api/jobs/{job.id}").json()["message"]

    until(lambda: re.fullmatch(r"installing stalled \(.+s so far\)", message()), message)
    ended = job.wait()
    assert (ended.state, ended.cause, ended.attempts) == ("failed", "start_timeout", 1)
    assert ended.reason == "it did not start within 6s; installing stalled"


@pytest.mark.parametrize("install", ["goes on", "ends at once"])
def test_a_job_stopped_while_it_installs_never_runs_its_command(client, index, tmp_path, install):
    name = install.split()[0]
    release = index.stall(name)
    index.publish(name)
    job = client.submit(["touch", tmp_path / "ran"], pip=[name])
    until(lambda: f"/simple/{name}/" in index.requests, "pip to ask for the package")

    job.stop()
    if install == "ends at once":
        release.set()

    assert reaches(job, "stopped").reason == "stopped by admin"
    assert client.queues()[0].running == 0
    release.set()
    # It waits for the same install, so by its end the stopped job has had its chance.
    assert client.submit("true", pip=[name]).wait().state == "succeeded"
    assert not (tmp_path / "ran").exists()
