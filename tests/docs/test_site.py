"""The manual as a site."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.docs.commands import ROOT

pytestmark = pytest.mark.slow


def build(docs, site):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", docs, site]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_builds_with_a_menu_a_search_and_the_examples(tmp_path):
    done = build(ROOT / "docs", tmp_path)
    assert done.returncode == 0, done.stderr
    search = json.loads((tmp_path / "searchindex.js").read_text().removeprefix("Search.setIndex(").removesuffix(")"))
    [(page, anchor)] = search["alltitles"]["Backfill"]
    assert (search["docnames"][page], anchor) == ("queues", "backfill")
    assert 'href="queues.html">Share capacity with queues' in (tmp_path / "getting-started.html").read_text()
    assert list(tmp_path.glob("_downloads/*/model.py"))


def test_a_broken_link_and_a_page_that_the_index_lacks_fail_the_build(tmp_path):
    (docs := tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "docs/conf.py", docs)
    (docs / "index.md").write_text("# Index\n[a](gone.md), [b](forgotten.md#nowhere), [c](../examples/lost.py)")
    (docs / "forgotten.md").write_text("# Forgotten")
    done = build(docs, tmp_path / "site")
    assert done.returncode == 1
    assert all(words in done.stderr for words in ("gone", "nowhere", "lost.py", "isn't included in any toctree"))
