"""Folders and requirements on any version of Ray, with the driver on a worker node."""

from tests.support.gateway import log_of
from tests.support.packages import Index, project_of, write_folder


def test_each_attempt_has_its_own_folder_and_what_its_requirements_name(start_gateway, two_nodes, tmp_path):
    client = start_gateway({"backends": {"ray": two_nodes.backend()}}).client()
    with Index() as index:
        for version in ("1.0", "2.0"):
            index.publish("base", version=version)
        write_folder(tmp_path, project_of("mine", "print('mine')") | {"pins.txt": "base<2"})
        job = client.submit(
            "mkdir out && python -m mine",
            working_dir=tmp_path,
            pip=["-c pins.txt", "base", "."],
            env=index.variables,
            driver={"resources": {"far": 1}},
        )
        assert log_of(job, follow=True) == "mine\n"
        assert log_of(job.rerun(), follow=True) == "mine\n"
    assert {"base==1.0", "mine==1.0"} <= set(job.packages())
