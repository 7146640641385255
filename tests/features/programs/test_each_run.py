"""What a run may choose of its cluster, and a cluster for each user."""

import pytest

from tests.support.terminal import Terminal
from tests.support.waiting import until


@pytest.fixture(scope="module")
def held(start_for_module, tmp_path_factory):
    config = {
        "backends": {"kube": {"type": "kuberay", "kubeconfig": str(tmp_path_factory.mktemp("kube") / "none")}},
        "profiles": {"default": {"images": {"3.11": "ray:311", "3.12": "ray:312"}, "max_workers": 4}},
        "projects": {"lab": {"registries": ["registry.example.com"]}, "shop": {"registries": ["registry.example.com"]}},
    }
    return start_for_module(config).hold_queues()


def test_a_run_chooses_its_workers_and_python_within_the_caps(held, tmp_path):
    terminal = Terminal(tmp_path, held, held.token_for("ada", "lab"))
    terminal("program push fit --no-working-dir --workers 3 -- true")

    def spec_of(flags):
        return terminal.json(f"status {terminal(f'program run fit -d {flags}').stdout.strip()}")["spec"]

    assert spec_of("")["workers"] == 3
    spec = spec_of("--min-workers 1 --max-workers 2 --python 3.12")
    assert [spec.get(key) for key in ("min_workers", "workers", "max_workers", "python")] == [1, None, 2, "3.12"]
    assert spec_of("--image registry.example.com/own")["image"] == "registry.example.com/own"
    assert "5 workers and the profile allows 4" in terminal.error("program run fit --max-workers 5", 125)
    assert "there is: 3.11, 3.12" in terminal.error("program run fit --python 3.8", 125)


def test_no_other_image_runs_beside_a_programs_secrets(held, join):
    lab, shop, colleague = join(held, "lab"), join(held, "shop"), join(held, "lab", "admin")
    lab.push("sealed", runtime_env={"env_vars": {"KEY": "hush"}}, image="registry.example.com/lab").raise_for_status()
    lab.http.put("/v1/programs/sealed/shares/shop").raise_for_status()
    image = "registry.example.com/other"
    assert shop.run("sealed", params={"owner": "lab"}, workers=2).json()["spec"]["workers"] == 2
    assert shop.run("sealed", params={"owner": "lab"}, image=image).status_code == 403
    assert colleague.run("sealed", image=image).status_code == 403
    assert lab.run("sealed", image=image).is_success
    assert "decides its Python" in lab.run("sealed", python="3.12").text


def test_each_user_has_a_cluster_unless_the_scope_is_project(start_gateway, stand_in):
    profiles = {"default": {}, "common": {"scope": "project"}}
    config = {"backends": {"local": {"type": "local", "cpu": 8}}, "profiles": profiles}
    gateway = start_gateway(config, prepare=stand_in.prepare)
    ada, bo = (gateway.client(gateway.token_for(user)) for user in ("ada", "bo"))
    jobs = [user.submit("sleep 600", profile=profile) for profile in profiles for user in (ada, bo, ada)]
    first, other, again, *common = (until(lambda job=job: job.info().cluster, "its cluster") for job in jobs)
    assert first == again and len(set(common)) == 1 and len({first, other, *common}) == 3
    assert [ada.cluster(name).user for name in (first, other, common[0])] == ["ada", "bo", None]
    assert gateway.http(gateway.token_for("bo")).get(f"/v1/jobs/{jobs[0].id}/dashboard/").status_code == 403
