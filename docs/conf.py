"""How Sphinx makes a site of pages that are written to be read in the repository."""

import re

project = html_title = "Raygate"
extensions = ["myst_parser", "sphinxcontrib.mermaid"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4
myst_fence_as_directive = ["mermaid"]


def add_menu(_app, name, source):
    """The menu is made of the index's tables. A page that they lack fails the build."""
    if name == "index":
        for part in source[0].split("\n## ")[1:]:
            pages = re.findall(r"^\| \[.*?\]\((.*?)\)", part, re.MULTILINE)
            source[0] += "\n".join(["", "```{toctree}", ":hidden:", f":caption: {part.splitlines()[0]}", *pages, "```"])


def setup(app):
    app.connect("source-read", add_menu)
