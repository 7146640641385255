import pytest

from raygate.rayclient.errors import RayRefused
from raygate.rayclient.versions import RayVersion


@pytest.mark.parametrize(
    ("body", "lacks", "has"),
    [
        ({"runtime_env": {"uv": ["numpy"]}}, "2.39.0", "2.40.0"),
        ({"runtime_env": {"uv": {"packages": ["numpy"], "uv_pip_install_options": []}}}, "2.40.0", "2.41.0"),
        ({"runtime_env": {"pip": {"packages": ["numpy"], "pip_install_options": []}}}, "2.48.0", "2.49.0"),
        ({"runtime_env": {"py_executable": "uv run"}}, "2.42.1", "2.43.0"),
        ({"runtime_env": {"working_dir": "gcs://code.tar.gz"}}, "2.55.1", "2.56.0"),
        ({"runtime_env": {"py_modules": ["https://example.com/code.tar.xz?v=1"]}}, "2.59.0", "2.60.0rc1"),
        ({"runtime_env": {"working_dir": "azure://bucket/code.zip"}}, "2.47.1", "2.48.0"),
        ({"entrypoint_label_selector": {"zone": "a"}}, "2.9.3", "3.0.0.dev0"),
    ],
)
def test_a_job_is_refused_only_by_a_ray_that_lacks_what_it_needs(body, lacks, has):
    RayVersion(has).check(body)
    with pytest.raises(RayRefused, match=f"needs Ray 2.+ or later, and its cluster runs Ray {lacks}"):
        RayVersion(lacks).check(body)


@pytest.mark.parametrize(
    ("text", "refused", "warned"), [("2.2.0", True, True), ("2.9.3", False, True), ("2.35.0", False, False)]
)
def test_an_old_ray_gets_a_warning_and_an_older_one_a_refusal(text, refused, warned):
    assert (bool(RayVersion(text).refusal), bool(RayVersion(text).warning)) == (refused, warned)
