"""Loads YAML as users write it, for the configuration, job files and manifests."""

from typing import Any

import yaml

from raygate.domain.errors import Invalid
from raygate.domain.yaml_values import UNTAGGED, Builder

_MOST_BYTES = 2**20


class _Parser(yaml.SafeLoader):
    """Parses YAML into nodes, and leaves their types to `Builder`."""

    def compose_scalar_node(self, anchor: dict[Any, yaml.Node]) -> yaml.ScalarNode:
        tag = self.peek_event().tag  # type: ignore[no-untyped-call]
        node = super().compose_scalar_node(anchor)
        # PyYAML forgets a bare !, which would turn the command `! grep x` into its opposite.
        node.tag = tag or (self.DEFAULT_SCALAR_TAG if node.style else UNTAGGED)
        return node

    def scan_to_next_token(self) -> None:
        """Skip to the next token, also past the tabs that YAML allows and PyYAML does not, as in indented JSON."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key):
            self.forward()
            super().scan_to_next_token()


def load_documents(content: bytes | str, source: str) -> list[Any]:
    """Parse a YAML file, and return every document that is not empty. `source` names the file in errors."""
    if len(content) > _MOST_BYTES:
        raise Invalid(f"{source} is larger than 1Mi")
    try:
        builder = Builder(source)
        documents = [builder.build(node) for node in yaml.compose_all(content, _Parser)]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Invalid(f"{source}{line}: not valid YAML: {error.problem}{_pasted_space(content)}") from None
    except yaml.YAMLError:
        raise Invalid(f"{source} is not text; save it as UTF-8") from None
    except (RecursionError, ValueError) as error:
        raise Invalid(f"{source}: not valid YAML: {error}") from None
    return [document for document in documents if document is not None]


def load_mapping(content: bytes | str, source: str) -> dict[str, Any]:
    """Parse a YAML file that must contain one mapping. An empty file gives an empty mapping."""
    documents = load_documents(content, source)
    if len(documents) > 1:
        raise Invalid(f"{source} holds {len(documents)} YAML documents; keep one")
    if documents and not isinstance(documents[0], dict):
        raise Invalid(f"{source} must hold keys with values, such as `queue: default`")
    return documents[0] if documents else {}


def _pasted_space(content: bytes | str) -> str:
    """Return a hint for an error message if the file has a no-break space, as text copied from a web page may."""
    before, found, _ = (content.encode() if isinstance(content, str) else content).partition("\N{NBSP}".encode())
    return f" (line {len((before + found).splitlines())} has a no-break space; type a plain one)" if found else ""
