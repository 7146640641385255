"""Programs and files, as far as no job needs to run."""

import json

import pytest

PROJECTS = {"projects": {"lab": {}, "shop": {}, "other": {}}}
FROM_LAB = {"owner": "lab"}


@pytest.fixture
def held(start_held):
    return start_held(PROJECTS)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["detail"]


def test_a_version_never_changes_and_its_number_is_never_used_again(held, join):
    lab = join(held, "lab")
    assert [lab.push("fit", f"echo {n}").json()["version"] for n in (1, 2)] == [1, 2]
    assert lab.get("programs/fit")["spec"]["command"] == "echo 2"
    first = lab.run("fit", params={"version": 1}).json()
    assert (first["command"], first["program"]) == ("echo 1", "lab/fit@1")
    assert "its latest is 2" in refusal(lab.run("fit", params={"version": 3}), 404)
    assert "did you mean 'fit'" in refusal(lab.run("fitt"), 404)
    page = lab.get("programs/fit/versions", limit=1)
    assert [v["version"] for v in lab.get("programs/fit/versions", cursor=page["next_cursor"])["items"]] == [1]

    lab.http.delete("/v1/programs/fit").raise_for_status()

    assert lab.get("programs")["items"] == []
    assert lab.get(f"jobs/{first['id']}")["state"] == "queued"
    assert lab.push("fit").json()["version"] == 3


def test_a_repeated_push_makes_one_version(held, join):
    lab = join(held, "lab")
    lab.http.headers["Idempotency-Key"] = "once"
    assert [lab.push("fit").json()["version"] for _ in range(2)] == [1, 1]


def test_a_past_job_becomes_a_program_but_not_with_another_users_variables(held, join):
    lab, admin = join(held, "lab"), join(held, "lab", "admin")
    env = {"working_dir": lab.upload(main=""), "env_vars": {"KEY": "private-value"}}
    lab.http.post("/v1/jobs", json={"id": "past", "command": "python main.py", "runtime_env": env})

    assert "environment variables" in refusal(
        admin.http.post("/v1/programs/p/versions", json={"from_job": "past"}), 403
    )
    program = lab.http.post("/v1/programs/p/versions", json={"from_job": "past"})

    assert program.json()["spec"]["command"] == "python main.py"
    assert "private-value" not in program.text + admin.run("p").text


def test_a_guest_runs_a_program_on_its_own_quota_and_sees_nothing_of_it(held, join):
    lab, shop, other = (join(held, project) for project in ("lab", "shop", "other"))
    lab.client.set_secret("HIDDEN_NAME", "hidden-secret")
    env = {"pip": ["hidden-package"], "env_vars": {"HIDDEN_VARIABLE": "hidden-value"}}
    lab.push("fit", "hidden-command", runtime_env=env, secrets=["HIDDEN_NAME"], metadata={"hidden": "note"}, retries=2)
    refusal(shop.run("fit", params=FROM_LAB), 404)

    lab.http.put("/v1/programs/fit/shares/shop").raise_for_status()
    job = shop.run("fit", {"size": 3}, FROM_LAB, id="mine").json()

    assert (job["project"], job["command"], job["spec"]["retries"]) == ("shop", "lab/fit@1", 2)
    assert shop.get("jobs/mine/arguments") == {"size": 3}
    paths = ["programs", "programs/fit", "programs/fit/versions", "jobs", "jobs/mine/events"]
    seen = json.dumps([shop.get(path, **FROM_LAB) for path in paths]) + shop.http.get("/api/jobs/").text
    assert "hidden" not in seen.lower()
    assert (
        shop.get("jobs", search="hidden")["items"] == lab.get("jobs")["items"] == other.get("programs")["items"] == []
    )
    refusal(shop.http.post("/v1/programs/copy/versions", json={"from_job": "mine"}), 403)
    refusal(shop.http.delete("/v1/programs/fit"), 404)
    assert "lab/fit" in refusal(shop.run("fit"), 404)
    again = shop.http.post("/v1/jobs/mine/rerun").json()
    assert shop.get(f"jobs/{again['id']}/arguments") == {"size": 3}

    lab.http.delete("/v1/secrets/HIDDEN_NAME").raise_for_status()
    assert "hidden" not in refusal(shop.run("fit", params=FROM_LAB)).lower()
    lab.http.delete("/v1/programs/fit/shares/shop").raise_for_status()
    assert "no longer shared" in refusal(shop.http.post("/v1/jobs/mine/rerun"), 404)


def test_a_shared_program_stays_off_an_attached_cluster_that_its_owner_does_not_use(start_held, join):
    config = {
        "backends": {
            "local": {"type": "local"},
            "theirs": {"type": "attached", "url": "http://127.0.0.1:1", "projects": []},
        },
        "flavors": {"local": {"backend": "local"}, "theirs": {"backend": "theirs"}},
        "queues": {"default": {"quota": {"local": {"cpu": 1}}}, "shop": {"quota": {"theirs": {"cpu": 1}}}},
        "projects": {"lab": {}, "shop": {"queues": ["shop"]}},
    }
    gateway = start_held(config)
    lab, shop = join(gateway, "lab"), join(gateway, "shop")
    lab.push("fit")
    lab.http.put("/v1/programs/fit/shares/shop").raise_for_status()
    assert "does not serve project lab" in refusal(shop.run("fit", params=FROM_LAB))


def test_arguments_that_miss_the_schema_are_refused_with_their_path(held, join):
    lab = join(held, "lab")
    step = {"type": "object", "properties": {"rate": {"type": "number"}, "tag": {"pattern": "^(a+)+$"}}}
    steps = {"type": "array", "uniqueItems": True, "items": {"$ref": "#/$defs/step"}}
    schema = {"$defs": {"step": step}, "properties": {"steps": steps}, "required": ["steps"]}
    lab.push("fit", schema=schema).raise_for_status()

    assert "arguments: 'steps' is a required" in refusal(lab.run("fit"))
    assert "arguments.steps[1].rate: 'x' is not" in refusal(lab.run("fit", {"steps": [{}, {"rate": "x"}]}))
    assert "does not match" in refusal(lab.run("fit", {"steps": [{"tag": "a" * 5000 + "!"}]}))
    assert "twice" in refusal(lab.run("fit", {"steps": [{"rate": 1}, {"rate": 1}]}))
    assert lab.get("jobs")["items"] == []
    assert lab.run("fit", {"steps": [{"rate": n} for n in range(5000)]}).status_code == 201


def test_a_schema_cannot_reach_out_or_run_for_ever(held, join):
    lab = join(held, "lab")
    for schema, cause in [
        ({"$ref": f"{held.url}/healthz"}, "into the schema itself"),
        ({"$ref": "#/nowhere"}, "into the schema itself"),
        ({"properties": {"a": {"type": "text"}}}, "schema.properties.a.type"),
        ({"patternProperties": {"a": {}}}, "patternProperties"),
        ({"pattern": r"(a)\1"}, "refers back"),
    ]:
        assert cause in refusal(lab.push("bad", schema=schema))

    lab.push("loop", schema={"$ref": "#"})
    assert "cannot be applied" in refusal(lab.run("loop"))
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    lab.push("wide", schema={"$ref": "#/$defs/d0", "$defs": doubling | {"d40": {}}})
    assert "checks" in refusal(lab.run("wide"), 413)


def test_images_and_dependencies_are_held_to_the_projects_lists(start_held, join):
    allowed = {"registries": ["registry.example.com/lab"], "dependencies": ["NumPy>=2,<3", "scikit-learn"]}
    lab = join(start_held({"projects": {"lab": allowed}}), "lab")

    assert lab.push("ok", image="registry.example.com/lab/fit:1").is_success
    assert "registries" in refusal(lab.push("bad", image="registry.example.com/lab-two/fit:1"))
    assert lab.push("ok", runtime_env={"uv": ["# pinned", "numpy==2.1.0", "Scikit_Learn>1"]}).is_success
    for requirement, cause in [
        ("pandas", "pandas is not among"),
        ("numpy", "pin one such version"),
        ("numpy==1.26.0", "pin one such version"),
        ("scikit-learn @ https://user:word@example.com/x.whl", "a URL"),
        ("--index-url=https://example.com", "an option"),
    ]:
        assert cause in refusal(lab.push("bad", runtime_env={"pip": [requirement]}))
    as_a_job = lab.http.post("/v1/jobs", json={"command": "true", "runtime_env": {"pip": ["pandas"]}})
    assert "pandas is not among" in refusal(as_a_job)


def test_files_belong_to_a_project_and_are_replaced_whole(start_held, join):
    gateway = start_held(PROJECTS | {"limits": {"file_size": "3Mi"}})
    lab, shop = join(gateway, "lab"), join(gateway, "shop")
    content = bytes(range(256)) * 10_000
    for name in ("in/a", "in/b ü", "IN/c", "in_d"):
        assert lab.http.put(f"/v1/files/{name}", content=content).json()["size"] == len(content)

    assert "over the limit of 3Mi" in refusal(lab.http.put("/v1/files/in/a", content=content * 2), 413)
    assert lab.http.get("/v1/files/in/a").content == content
    lab.http.put("/v1/files/in/a", content=b"").raise_for_status()
    assert lab.http.get("/v1/files/in/a").content == b""
    first = lab.get("files", prefix="in/", limit=1)
    rest = lab.get("files", prefix="in/", cursor=first["next_cursor"])
    assert [file["name"] for file in first["items"] + rest["items"]] == ["in/a", "in/b ü"]
    refusal(shop.http.get("/v1/files/in/a"), 404)
    assert "relative path" in refusal(lab.http.put("/v1/files/in/%2E%2E/x", content=b""))
    lab.http.delete("/v1/files/in/a").raise_for_status()
    refusal(lab.http.get("/v1/files/in/a"), 404)
