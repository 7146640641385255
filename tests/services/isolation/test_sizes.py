"""Errors and YAML files are bounded in bytes."""

import pytest

from raygate.domain.errors import Invalid
from raygate.domain.yaml_files import load_documents


def test_an_error_that_quotes_much_input_loses_its_middle(start_held):
    http, resources = start_held().http(), {f"r{number}": 1 for number in range(9000)}
    for answer in (
        http.post("/v1/jobs", json={"command": "true", "resources": resources}),
        http.post("/api/jobs/", json={"entrypoint": "true", "entrypoint_resources": resources}),
        http.get(f"/v1/clusters/{'x' * 20_000}"),
    ):
        assert answer.is_client_error
        assert (len(answer.text) < 4100, answer.text.count(" ... ")) == (True, 1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"a: &a {'x' * 100_000}\nb: [{'*a,' * 100}]", "8Mi of text"),
        (f"a: &a {{? {'x' * 100_000} : 1}}\nb: [{'*a,' * 100}]", "8Mi of text"),
        (f"---\na: &a [{'1,' * 200}]\nb: [{'*a,' * 200}]\n" * 3, "100000 values"),
    ],
    ids=["a long value", "a long key", "many documents"],
)
def test_yaml_whose_aliases_expand_too_far_is_refused(text, words):
    with pytest.raises(Invalid, match=f"job.yaml expands to more than {words}"):
        load_documents(text, "job.yaml")


def test_the_cli_refuses_such_a_file_before_it_builds_it(start_held, tmp_path):
    gateway = start_held()
    (tmp_path / "job.yaml").write_text(f"command: 'true'\narguments: {{a: &a {'x' * 500_000}, b: [{'*a,' * 20_000}]}}")
    done = gateway.run("raygate", "run", "-f", tmp_path / "job.yaml")
    assert done.returncode
    assert "expands to more than 8Mi of text" in done.stderr
