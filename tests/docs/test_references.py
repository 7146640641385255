import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from raygate.domain.capacity.backend_config import Machine
from raygate.domain.config import Config, load_config
from tests.docs import surface
from tests.docs.commands import PAGES, ROOT, blocks
from tests.docs.generate import DOCS, generated


def test_the_generated_pages_are_current():
    stale = [path.name for path, content in generated().items() if not path.exists() or path.read_text() != content]
    assert not stale, "run `make docs`"


def test_the_public_surface_keeps_every_name_and_gains_none_unannounced():
    listed, current = surface.listed(), surface.current()
    assert not listed - current, "programs may depend on these; bring them back"
    assert not current - listed, "if these are meant to be public for good, run `make docs`"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    page = ROOT / page
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_configurations_load_and_meet_the_published_schema(page):
    schema = Draft202012Validator(json.loads((DOCS / "schemas/config.json").read_text()))
    for language, text in blocks(page):
        if language == "yaml" and text.partition(":")[0] in Config.model_fields:
            configuration = yaml.safe_load(text)
            load_config(configuration, Machine(cpu=64, memory=2**40, gpus=(), python="3.11"))
            schema.validate(configuration)
