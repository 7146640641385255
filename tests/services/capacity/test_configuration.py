"""The configuration file: how it may be saved, what is refused, and reloading it."""

import re
from pathlib import Path

import pytest

from raygate.domain.config import Config
from raygate.domain.errors import Invalid
from raygate.domain.quantities import parse_bytes, parse_duration, parse_quantity
from raygate.server.settings import read_config
from tests.support.gateway import reaches
from tests.support.stand_in import roomy
from tests.support.waiting import until

CLEAN = """\
profiles:
  default: {idle_timeout: 90s}
queues:
  default:
    order: strict
    quota:
      default: {cpu: 500m, memory: 8GB}
projects:
  default:
    env:
      PORT: "8080"
      VERSION: "3.10"
      DEBUG: "no"
      ZIP: "007"
      CITY: Zürich
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (path := tmp_path / "config.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(path)

    return read


def test_the_clean_file(read):
    config = read(CLEAN)
    assert config.profiles["default"].idle_timeout == 90
    quota = config.queues["default"].quota["default"]
    assert (quota["cpu"].nominal, quota["memory"].nominal) == (0.5, 8 * 10**9)
    assert list(config.projects["default"].env.values()) == ["8080", "3.10", "no", "007", "Zürich"]


SAVED_OTHERWISE = {
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "BOM": "\ufeff" + CLEAN,
    "UTF-16": CLEAN.encode("utf-16"),
    "no last line end": CLEAN.rstrip(),
    "blank lines and comments": CLEAN.replace("\n", "  # note \n\n"),
    "document marks": f"---\n{CLEAN}...\n---\n",
    "bare values": CLEAN.replace('"', ""),
    "other units": CLEAN.replace("90s", "1m30s").replace("500m", "0.5").replace("8GB", "8000 MB"),
    "other case": CLEAN.replace("strict", "Strict").replace("cpu", "CPU").replace("8GB", "8gb"),
    "empty sections": CLEAN + "limits:\ncohorts:\n",
}


@pytest.mark.parametrize("way", SAVED_OTHERWISE)
def test_a_file_saved_another_way_means_the_same(read, way):
    assert read(SAVED_OTHERWISE[way]) == read(CLEAN)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("latin-1"), "save it as UTF-8"),
        (CLEAN.replace("    order", "\torder"), "line 5: not valid YAML"),
        (CLEAN.replace("order: ", "order:\xa0"), "line 5 has a no-break space"),
        (CLEAN + "queues: {}\n", "line 16: the key 'queues' appears twice"),
        (CLEAN + "---\nlimits: {}\n", "2 YAML documents"),
        ("- a list", "must hold keys with values"),
        (CLEAN.replace("queues", "queue"), "unknown key 'queue'; did you mean 'queues'"),
        (CLEAN.replace("order", "Order"), "queues.default: unknown key 'Order'; did you mean 'order'"),
        (CLEAN.replace("8GB", "8 gigs"), "queues.default.quota.default: '8 gigs' is not a quantity"),
        (CLEAN.replace("8GB", "512m"), "for megabytes write 512Mi"),
        (CLEAN.replace("500m", "-1"), "cpu.nominal: '-1' is not a quantity"),
        (CLEAN.replace("500m", "'1,5'"), "'1,5' is not a quantity"),
        (CLEAN.replace("90s", "1:30"), "idle_timeout: '1:30' is not a duration"),
        (CLEAN.replace("90s", "yes"), "idle_timeout"),
        (CLEAN.replace("default: {cpu", "defualt: {cpu"), "quota: unknown flavor 'defualt'; did you mean 'default'"),
        (CLEAN + "  lab: {queues: [defult]}", "projects.lab.queues: unknown queue 'defult'; did you mean 'default'"),
        (CLEAN + "  My_Lab: {}", "'My_Lab' is not a valid name"),
        ("flavors: {a: {backend: locl}}", "flavors.a.backend: unknown back end 'locl'; did you mean 'local'"),
        ("backends: {a: {type: locl}}", "'local'"),
        ("a: &a [*a]", "nested more than 50 levels"),
        ("a: " + "[" * 2000, "not valid YAML"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_a_wrong_file_is_refused_with_the_place_and_the_cause(read, content, words):
    with pytest.raises(Invalid, match=rf"config\.yaml.*{re.escape(words)}"):
        read(content)


def test_the_manuals_example_is_valid(read):
    manual = (Path(__file__).parents[3] / "docs" / "queues.md").read_text()
    assert read(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1]).queues.keys() == {"production", "research"}


@pytest.mark.parametrize(
    ("parse", "given", "meant"),
    [
        *((parse_quantity, given, 0.5) for given in ("500m", 0.5, ".5", " 0.5 ", "5e-1")),
        (parse_quantity, "0.0001", 0.001),
        *((parse_bytes, given, 2**33) for given in ("8Gi", "8GiB", "8 gi", "8192Mi", 2**33)),
        *((parse_bytes, given, 8 * 10**9) for given in ("8G", "8GB", "8e9", "8000M")),
        *((parse_duration, given, 5400) for given in ("90m", "1h30m", "1h 30m", "1.5H", 5400, "5400")),
        (parse_duration, "250ms", 0.25),
    ],
)
def test_quantities_and_durations(parse, given, meant):
    assert parse(given) == meant


def quota(cpu):
    return roomy({"queues": {"default": {"quota": {"default": {"cpu": cpu}}}}})


def test_a_reload_takes_effect_and_a_bad_one_changes_nothing(start_gateway, stand_in):
    gateway = start_gateway(quota(1), prepare=stand_in.prepare)
    client = gateway.client()
    first, second = client.submit("hold"), client.submit("hold")
    reaches(first, "running")

    for content, words in [
        ("queues: [", "not valid YAML"),
        ("quues: {}", "did you mean"),
        ("", "is empty"),
        (None, "cannot read"),
    ]:
        gateway.config_file.write_text(content) if content is not None else gateway.config_file.unlink()
        until(lambda: re.search(f"the change is refused.*{words}", gateway.log), lambda: gateway.log)  # noqa: B023
    assert (client.queues()[0].quota[0].nominal, second.info().state) == (1, "queued")

    gateway.reconfigure(quota(2))
    reaches(second, "running")


def test_a_reload_that_leaves_no_room_loses_no_job(start_gateway, stand_in):
    gateway = start_gateway(quota(2), prepare=stand_in.prepare)
    client = gateway.client()
    running, waiting = client.submit("hold", cpus=2), client.submit("true", cpus=2)
    reaches(running, "running")

    gateway.reconfigure(roomy({"queues": {"renamed": {"quota": {"default": {"cpu": 1}}}}}))

    until(lambda: "until the configuration changes back: unknown queue" in waiting.info().reason, waiting.info)
    stand_in.release()
    assert running.wait().state == "succeeded"
    assert client.submit("true").wait().queue == "renamed"
    gateway.reconfigure(quota(2))
    assert waiting.wait().state == "succeeded"


def test_a_quota_that_names_a_resource_twice_is_refused():
    with pytest.raises(Invalid, match="cpu is given twice"):
        Config.parse({"queues": {"default": {"quota": {"default": {"cpu": 4, "CPU": 8}}}}})
