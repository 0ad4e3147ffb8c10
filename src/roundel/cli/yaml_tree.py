"""YAML as a tree of nodes that know their lines. No object is ever built from the file."""

import os
import re
from collections.abc import Sequence

import yaml

from roundel.cluster.hosts import quote

MAX_DEPTH = 20
MAX_ALIASES = 100
MAX_VALUE = 4096

_YAML = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_YAML + name for name in ("str", "int", "float", "bool", "timestamp")}
# YAML forbids tabs and no-break spaces where people put them: anywhere outside of quotes.
_ODD_SPACE = re.compile(r"""("[^"]*"|'[^']*')|[\t\xa0]""")

Pair = tuple[str, int, yaml.Node]


class Mistake(Exception):
    """`line` counts from 0, as PyYAML does."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


def read(lines: Sequence[str]) -> list[Pair]:
    """The keys at the top of a file, each with its line and its value."""
    # A tab stands for one level, whatever the lines that have spaces take for that.
    indents = (re.match(r"( +)[^\s#]", line) for line in lines)
    level = min((len(match[1]) for match in indents if match), default=2)
    root = _parse("\n".join(_with_spaces(line, min(level, 8)) for line in lines))
    return pairs(root, "The file") if root else []


def text_of(pair: Pair) -> str | None:
    """The value as it was written, or None if it was left empty."""
    key, line, node = pair
    if _is_null(node):
        return None
    if not isinstance(node, yaml.ScalarNode) or node.tag not in _PLAIN_TAGS:
        raise Mistake(line, f"{key} must be one plain value.")
    if len(node.value) > MAX_VALUE:
        raise Mistake(line, f"{key} is longer than the limit of {MAX_VALUE} characters.")
    if re.search(r"[\0\n\ud800-\udfff\ufffd]", node.value):
        raise Mistake(line, f"{key} must be one line of UTF-8 text, not {quote(node.value)}.")
    return os.fsdecode(node.value.encode())  # So it can go in a variable, whatever the locale.


def pairs(node: yaml.Node, what: str, merged: set[yaml.Node] | None = None) -> list[Pair]:
    """The keys of a mapping, in lower case and with `_` for `-`, and those that `<<` brings in."""
    merged = merged or set()  # Each is visited once, so aliases can neither loop nor multiply.
    if _is_null(node) or node in merged:
        return []
    if not isinstance(node, yaml.MappingNode):
        found = quote(node.value) if isinstance(node, yaml.ScalarNode) else "a list"
        raise Mistake(node.start_mark.line, f"{what} must hold `key: value` lines, not {found}.")
    merged.add(node)
    entries: list[Pair] = []
    sources: list[yaml.Node] = []
    for key, value in node.value:
        if key.tag == _YAML + "merge":
            sources += value.value if isinstance(value, yaml.SequenceNode) else [value]
        elif isinstance(key, yaml.ScalarNode):
            entries.append((key.value.lower().replace("-", "_"), key.start_mark.line, value))
    taken = {name for name, _, _ in entries}
    for source in sources:
        more = [pair for pair in pairs(source, "<<", merged) if pair[0] not in taken]
        taken.update(name for name, _, _ in more)
        entries += more
    return entries


def _with_spaces(line: str, tab_width: int) -> str:
    line = line.replace("\ufeff", "")
    text = line.lstrip(" \t\xa0")
    indent = " " * len(line[: len(line) - len(text)].expandtabs(tab_width))
    return indent + _ODD_SPACE.sub(lambda match: match[1] or " ", text)


def _parse(text: str) -> yaml.Node | None:
    depth = aliases = line = 0
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            line = event.start_mark.line if event.start_mark else line
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_DEPTH:
                raise Mistake(line, f"Nesting is limited to {MAX_DEPTH} levels.")
            if aliases > MAX_ALIASES:
                raise Mistake(line, f"Aliases are limited to {MAX_ALIASES}.")
        documents = [each for each in yaml.compose_all(text, yaml.SafeLoader) if not _is_null(each)]
    except yaml.MarkedYAMLError as error:
        # An open quote is only noticed at the end of the file, so its start tells more.
        unclosed = (error.context or "").startswith(("while scanning", "while parsing a flow"))
        mark = (error.context_mark if unclosed else None) or error.problem_mark
        reason = ", ".join(filter(None, (error.context, error.problem)))
        raise Mistake(mark.line if mark else line, f"This is not YAML: {reason[:200]}.") from None
    except yaml.reader.ReaderError as error:
        reason = f"This is not YAML: it has the character U+{error.character:04X}."
        raise Mistake(text.count("\n", 0, error.position), reason) from None
    except (ValueError, OverflowError) as error:  # PyYAML lets these out, as for "\UFFFFFFFF".
        raise Mistake(line, f"This is not YAML: {error}.") from None
    if len(documents) > 1:
        raise Mistake(documents[1].start_mark.line, "A second document starts here. Give one.")
    return documents[0] if documents else None


def _is_null(node: yaml.Node) -> bool:
    return node.tag == _YAML + "null"
