from types import SimpleNamespace

from raygate.backends.kuberay.manifests import Manifests
from raygate.domain.capacity.backend_config import Machine
from raygate.domain.capacity.placement import place
from raygate.domain.configuration.loading import load_config
from raygate.domain.jobs.specs import JobSpec
from raygate.services.storage.places import root_on_cluster


def test_every_pod_mounts_its_projects_own_part_of_the_claim():
    config = {
        "backends": {"kube": {"type": "kuberay"}},
        "profiles": {"default": {"image": "ray"}},
        "projects": {"lab": {"storage": "pvc://checkpoints"}},
    }
    loaded = load_config(config, Machine(1, 2**30, (), "3.11"))
    ours, other = (
        place(loaded, JobSpec(command="true", workers=1), project, project).options["default"].cluster
        for project in ("lab", "default")
    )
    spec = Manifests("name", ours, "gateway", "nvidia.com/gpu").ray_cluster({})["spec"]
    path = root_on_cluster(SimpleNamespace(), "pvc://checkpoints", ours)
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = group["template"]["spec"]
        [mount] = (mount for mount in pod["containers"][0]["volumeMounts"] if mount["mountPath"] == path)
        assert mount["subPath"] == "storage-lab"
        assert {"name": mount["name"], "persistentVolumeClaim": {"claimName": "checkpoints"}} in pod["volumes"]
    assert root_on_cluster(SimpleNamespace(), "pvc://checkpoints", other) is None
