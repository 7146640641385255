"""From a manifest's pods to those that Raygate makes."""

import base64
import copy
from pathlib import Path

import pytest
import yaml

from raygate.backends.kuberay.manifests import Manifests
from raygate.domain.errors import Invalid
from raygate.domain.jobs.pods import Pod, relocated
from raygate.domain.jobs.specs import JobSpec
from raygate.domain.rayjob.job import convert
from tests.backends.configs import cluster_spec, configure

CODE, JOB, SETTINGS = yaml.safe_load_all(Path(__file__).with_name("report.yaml").read_text())
CLAIM = {"persistentVolumeClaim": {"claimName": "datasets"}}


def manifest(pod=None, **container):
    """The RayJob, with these fields added to its head's pod and container."""
    job = copy.deepcopy(JOB)
    spec = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    for target, fields in ((spec, pod or {}), (spec["containers"][0], container)):
        target |= {key: target.get(key, []) + new if isinstance(new, list) else new for key, new in fields.items()}
    return job


def mounting(source, path="/data", **options):
    pod = {"volumes": [{"name": "theirs"} | source], "securityContext": {}}
    return manifest(pod, volumeMounts=[{"name": "theirs", "mountPath": path} | options])


def granting(**mount):
    return {"volumes": [{"name": "sets"} | CLAIM], "volume_mounts": [{"name": "sets", "mountPath": "/sets"} | mount]}


class Made:
    """What the KubeRay back end would create."""

    def __init__(self, job=JOB, others=(CODE, SETTINGS), **kubernetes):
        self.spec, self.remarks = convert(job, "job.yaml", others)
        profile = {"image": "ray", "kubernetes": kubernetes}
        config = configure(backends={"kube": {"type": "kuberay"}}, profiles={"default": profile})
        manifests = Manifests("demo", cluster_spec(config, **self.spec), "gateway", "nvidia.com/gpu")
        self.cluster = manifests.ray_cluster({})["spec"]
        self.secret = manifests.dependents({"metadata": {"uid": "1"}}, "token", [])[0][1]
        self.pod = self.cluster["headGroupSpec"]["template"]["spec"]
        self.ray = self.pod["containers"][0]

    def at(self, path):
        (mount,) = (mount for mount in self.ray["volumeMounts"] if mount["mountPath"] == path)
        (volume,) = (volume for volume in self.pod["volumes"] if volume["name"] == mount["name"])
        return mount | volume

    def files_at(self, path):
        source = self.at(path)["secret"]
        assert source["secretName"] == self.secret["metadata"]["name"]
        return {item["path"]: base64.b64decode(self.secret["data"][item["key"]]) for item in source["items"]}


def test_config_maps_and_scratch_folders_are_mounted_where_the_manifest_has_them():
    made = Made()
    texts = {name: text.encode() for name, text in CODE["data"].items()}
    assert made.files_at("/opt/report/code") == texts | {"logo.bin": b"\x00\xff\n"}
    assert made.files_at("/etc/report/title.txt") == {"title.txt": "Été".encode()}
    assert made.at("/etc/report/title.txt")["subPath"] == "title.txt"
    assert made.at("/scratch")["emptyDir"] == {"sizeLimit": str(2**30)}
    assert made.at("/dev/shm")["emptyDir"]["medium"] == "Memory"
    assert not [remark for remark in made.remarks if "ConfigMap" in remark]


def test_variables_come_from_secrets_config_maps_and_the_pod():
    secret = {"kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"TOKEN": "hush"}}
    sources = [{"secretRef": {"name": "keys"}}, {"prefix": "X_", "configMapRef": {"name": "report-settings"}}]
    made = Made(
        manifest(envFrom=sources, env=[{"name": "MIX", "value": "$(REGION) $$(REGION) $(NO)"}]),
        [CODE, SETTINGS, secret],
    )
    variables = made.spec["runtime_env"]["env_vars"]
    assert made.spec["secrets"] == ["TOKEN", "API_KEY"]
    assert (variables["X_region"], variables["ENDPOINT"]) == ("north", "${POD_IP}:9000")
    assert variables["MIX"] == "north $(REGION) $(NO)"
    assert {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}} in made.ray["env"]
    assert "hush" not in str([made.spec, made.remarks])
    assert any("the file's Secret keys" in remark for remark in made.remarks)


def test_a_context_that_lowers_rights_is_kept():
    made = Made(manifest(securityContext={"readOnlyRootFilesystem": True, "runAsUser": 1234}))
    assert made.pod["securityContext"]["fsGroup"] == 2000
    kept = {"readOnlyRootFilesystem": True, "runAsUser": 1234, "runAsNonRoot": True}
    assert made.ray["securityContext"].items() >= kept.items()


def test_a_job_does_not_loosen_its_profiles_seccomp_profile():
    strict = {"seccompProfile": {"type": "Localhost", "localhostProfile": "strict.json"}}
    job = manifest(securityContext={"seccompProfile": {"type": "RuntimeDefault"}})
    made = Made(job, pod_template={"spec": {"securityContext": strict}})
    assert "seccompProfile" not in made.ray["securityContext"]


def test_what_the_profile_grants_may_be_named():
    job = mounting(CLAIM)
    job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["serviceAccountName"] = "reader"
    made = Made(job, service_account="reader", **granting())
    assert made.at("/data") == {"name": "sets", "mountPath": "/data"} | CLAIM
    assert made.pod["serviceAccountName"] == "reader"
    assert Made(mounting(CLAIM, "/sets"), **granting()).at("/sets")["name"] == "sets"
    assert Made(mounting(CLAIM, "/sets", readOnly=True), **granting()).at("/sets")["readOnly"]


def test_a_job_gets_no_more_of_a_volume_than_the_profile_shows():
    grant = granting(subPath="team", readOnly=True)
    assert Made(mounting(CLAIM), **grant).at("/data").items() >= {"subPath": "team", "readOnly": True}.items()
    assert Made(mounting(CLAIM, subPath="team/a"), **grant).at("/data")["subPath"] == "team/a"
    for outside in ("teammate", "team/../other"):
        with pytest.raises(Invalid, match=r"only the folder team|without \.\."):
            Made(mounting(CLAIM, subPath=outside), **grant)


@pytest.mark.parametrize(
    ("job", "profile", "words"),
    [
        (mounting({"hostPath": {"path": "/"}}), granting(), "hostPath / (it has persistentVolumeClaim datasets)"),
        (mounting({"persistentVolumeClaim": {"claimName": "other"}}), granting(), "does not grant the volume"),
        (mounting(CLAIM), {"volumes": granting()["volumes"]}, "kubernetes.volumes and volume_mounts"),
        (mounting({"configMap": {"name": "absent"}}), {}, "add the ConfigMap to the manifest's file"),
        (mounting({"configMap": {"name": "report-code"}}, "/sets"), granting(), "a volume of its own at /sets"),
        (mounting({"emptyDir": {}}, "/var/run/secrets/x"), {}, "belongs to the system"),
        (mounting({"emptyDir": {}}, "/opt/report/code/run.sh/x"), {}, "run.sh is a file"),
        (mounting({"configMap": {"name": "report-code", "items": [{"key": "nope", "path": "a"}]}}), {}, "no key"),
        (mounting({"configMap": {"name": "report-code", "items": [{"key": "run.sh", "path": "../a"}]}}), {}, ".."),
        (manifest({"serviceAccountName": "admin"}), {"service_account": "reader"}, "'admin' (it has reader)"),
        (JOB, {"pod_template": {"spec": {"securityContext": {"fsGroup": 7}}}}, "sets fsGroup to 7"),
        (JOB, granting(), "has volumes that others use too"),
        (manifest(env=[{"name": "URL", "value": "a:$(API_KEY)"}]), {}, "a secret cannot be part"),
        (manifest(env=[{"name": "X", "value": "x" * 999}, *[{"name": "X", "value": "$(X)$(X)"}] * 40]), {}, "expands"),
    ],
)
def test_a_refusal_says_why(job, profile, words):
    with pytest.raises(Invalid) as refusal:
        Made(job, **profile)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    "pod",
    [
        {"security_context": {"privileged": True}},
        {"security_context": {"runAsUser": 0}},
        {"security_context": {"runAsUser": True}},
        {"security_context": {"capabilities": {"add": ["SYS_ADMIN"]}}},
        {"security_context": {"seccompProfile": {"type": "Unconfined"}}},
        {"field_env": {"RAY_AUTH_MODE": "metadata.name"}},
        {"field_env": {"A": "spec.anything"}},
        {"mounts": [{"path": "/a/../etc"}]},
        {"mounts": [{"path": "/a; reboot"}]},
        {"mounts": [{"path": "/a", "files": {"big": "x" * 2**18, "more": "x"}}]},
        {"mounts": [{"path": "/a", "binary_files": {"b": "not base64!"}}]},
    ],
    ids=lambda pod: str(pod)[:60],
)
def test_the_gateway_holds_a_job_file_to_the_same_rules(pod):
    with pytest.raises(Invalid):
        Pod.parse(pod)


def test_a_replica_of_several_hosts_is_charged_for_each():
    job = manifest()
    job["spec"]["rayClusterSpec"]["workerGroupSpecs"] = [{"groupName": "slice", "replicas": 2, "numOfHosts": 4}]
    made = Made(job)
    (group,) = made.cluster["workerGroupSpecs"]
    assert (group["replicas"], group["maxReplicas"], group["numOfHosts"]) == (2, 2, 4)
    assert cluster_spec(configure(), **made.spec).largest()["cpu"] == 1 + 8


def test_only_whole_paths_are_moved():
    text = "python /code/a.py --in=/code:/code2 ./code /other/code $HOME/code ${X}/code http://host/code '/code'"
    assert relocated(text, {"/code": "/new"}) == text.replace(" /code/", " /new/").replace("=/code", "=/new").replace(
        "'/code", "'/new"
    )


def test_any_value_in_any_place_is_converted_or_refused_cleanly():
    def places(value, place=()):
        yield place
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from places(item, (*place, key))

    refused = 0
    for *path, last in (place for place in places([CODE, JOB, SETTINGS]) if len(place) > 1):
        for odd in (None, "", 7, ["x"], {"x": ["y"]}):
            target = code, job, settings = copy.deepcopy([CODE, JOB, SETTINGS])
            for step in path:
                target = target[step]
            target[last] = odd
            try:
                JobSpec.parse(convert(job, "job.yaml", [code, settings])[0])
            except Invalid:
                refused += 1
    assert refused
