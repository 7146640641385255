"""YAML as users write it, for configuration, job files and manifests."""

import re
from typing import Any

import yaml

from raygate.domain.errors import Invalid

_MOST_BYTES = 2**20
_MOST_NODES = 100_000
_MOST_EXPANDED = 8 * 2**20
_DEEPEST = 50
# Under these keys YAML's guesses would change the text: 3.10 into 3.1, 007 into 7, "no" into false.
_TEXT_KEYS = {
    "env",
    "env_vars",
    "metadata",
    "node_labels",
    "images",
    "headers",
    "cookies",
    "python",
    "id",
    "command",
}
_DATA_KEYS = ("arguments", "each")  # A job's free JSON, whose keys mean nothing to us.
_ID_LISTS = ("after", "after_any", "after_failure")
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # YAML 1.1 reads 1e-3 as text.
_STRING = "tag:yaml.org,2002:str"
_FLOAT = "tag:yaml.org,2002:float"


def load_documents(content: bytes | str, source: str) -> list[Any]:
    """Every document that is not empty. `source` names the file in errors."""
    if len(content) > _MOST_BYTES:
        raise Invalid(f"{source} is larger than 1Mi")
    try:
        loader = yaml.SafeLoader(content)
        documents, allowance = [], _Allowance(source)
        while loader.check_node():
            node = loader.get_node()
            assert node is not None
            _prepare(node, source, allowance)
            documents.append(loader.construct_document(node))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Invalid(f"{source}{line}: not valid YAML: {error.problem}{_pasted_space(content)}") from None
    except yaml.YAMLError:
        raise Invalid(f"{source} is not text; save it as UTF-8") from None
    except LookupError:
        raise Invalid(f"{source}: not valid YAML: a value does not fit its tag, such as !!int or !!bool") from None
    except (RecursionError, ValueError) as error:
        raise Invalid(f"{source}: not valid YAML: {error}") from None
    return [document for document in documents if document is not None]


def load_mapping(content: bytes | str, source: str) -> dict[str, Any]:
    """The file's one mapping; an empty file gives an empty one."""
    documents = load_documents(content, source)
    if len(documents) > 1:
        raise Invalid(f"{source} holds {len(documents)} YAML documents; keep one")
    if documents and not isinstance(documents[0], dict):
        raise Invalid(f"{source} must hold keys with values, such as `queue: default`")
    return documents[0] if documents else {}


def _pasted_space(content: bytes | str) -> str:
    """Text copied from a web page has no-break spaces, which look like spaces and are not."""
    before, found, _ = (content.encode() if isinstance(content, str) else content).partition("\N{NBSP}".encode())
    return f" (line {len((before + found).splitlines())} has a no-break space; type a plain one)" if found else ""


class _Allowance:
    """What all of a file's documents may hold, with each alias counted as a copy."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._nodes = self._characters = 0

    def spend(self, node: yaml.Node) -> None:
        parts = [key for key, _ in node.value] if isinstance(node, yaml.MappingNode) else [node]
        self._nodes += 1
        self._characters += sum(len(part.value) for part in parts if isinstance(part, yaml.ScalarNode))
        if self._nodes > _MOST_NODES:
            raise Invalid(f"{self._source} expands to more than {_MOST_NODES} values")
        if self._characters > _MOST_EXPANDED:
            raise Invalid(f"{self._source} expands to more than 8Mi of text; repeat less of it with aliases")


def _prepare(root: yaml.Node, source: str, allowance: _Allowance) -> None:
    """Refuse repeated keys and runaway aliases, and keep text as it was typed."""
    pending = [(root, 0, False)]
    pairs = root.value if isinstance(root, yaml.MappingNode) else ()
    steps = next((value for key, value in pairs if key.value == "steps" and isinstance(value, yaml.MappingNode)), None)
    jobs = {root, *(step for _, step in steps.value)} if steps else {root}
    while pending:
        node, depth, is_data = pending.pop()
        allowance.spend(node)
        if depth > _DEEPEST:
            raise Invalid(f"{source} is nested more than {_DEEPEST} levels deep")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, depth + 1, is_data) for item in node.value]
        elif isinstance(node, yaml.MappingNode):
            _prepare_mapping(node, source, is_data or node is steps)
            pending += [
                (value, depth + 1, key.value in _DATA_KEYS if node in jobs else is_data) for key, value in node.value
            ]
        elif node.tag.endswith(":timestamp") or (node.tag.endswith((":int", ":float")) and ":" in node.value):
            # YAML 1.1 reads 1:30 as 90.
            node.tag = _STRING
        elif is_data and isinstance(node, yaml.ScalarNode) and not node.style and _EXPONENT.fullmatch(node.value):
            node.tag = _FLOAT


def _prepare_mapping(node: yaml.MappingNode, source: str, is_data: bool) -> None:
    seen = set()
    for key, value in node.value:
        if not isinstance(key, yaml.ScalarNode) or key.tag.endswith(":merge"):
            continue
        if key.value in seen:
            raise Invalid(f"{source}, line {key.start_mark.line + 1}: the key {key.value!r} appears twice")
        seen.add(key.value)
        key.tag = _STRING
        if (key.value in _TEXT_KEYS or key.value in _ID_LISTS) and not is_data:
            items = [item for _, item in value.value] if isinstance(value, yaml.MappingNode) else [value]
            for item in value.value if key.value in _ID_LISTS and isinstance(value, yaml.SequenceNode) else items:
                if isinstance(item, yaml.ScalarNode) and not item.tag.endswith(":null"):
                    item.tag = _STRING
