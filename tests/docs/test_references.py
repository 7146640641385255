import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from raygate.domain.capacity.backend_config import Machine
from raygate.domain.config import load_config
from tests.docs import surface
from tests.docs.generate import DOCS, generated

PAGES = sorted([*DOCS.parent.glob("*.md"), *DOCS.rglob("*.md")])
SECTIONS = re.compile(r"(server|backends|flavors|profiles|queues|cohorts|priority_classes|projects|limits|retention):")


def test_the_generated_pages_are_current():
    stale = [path.name for path, content in generated().items() if not path.exists() or path.read_text() != content]
    assert not stale, "run `make docs`"


def test_the_public_surface_keeps_every_name_and_gains_none_unannounced():
    listed, current = surface.listed(), surface.current()
    assert not listed - current, "programs may depend on these; bring them back"
    assert not current - listed, "if these are meant to be public for good, run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_manuals_configurations_load_and_meet_the_published_schema():
    schema = Draft202012Validator(json.loads((DOCS / "schemas/config.json").read_text()))
    blocks = [block for page in PAGES for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    configurations = [yaml.safe_load(block) for block in blocks if SECTIONS.match(block)]
    assert configurations
    for configuration in configurations:
        load_config(configuration, Machine(cpu=64, memory=2**40, gpus=(), python="3.11"))
        schema.validate(configuration)
