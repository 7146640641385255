"""A RayJob with its code in a ConfigMap, on real pods."""

from tests.domain.rayjob.test_running import REPORT
from tests.system.kubernetes.kube import unique
from tests.system.kubernetes.prepared import configuration, output_of, serving


def test_its_files_variables_and_scratch_folders_are_where_the_manifest_has_them(tmp_path):
    (tmp_path / "job.yaml").write_text(REPORT)
    with serving(tmp_path, configuration(unique("config-maps"))) as gateway:
        gateway.client().set_secret("API_KEY", "sesame")
        assert "facts: Été 00ff0a north 6 True True\n" in output_of(gateway, "run", "-f", tmp_path / "job.yaml")
