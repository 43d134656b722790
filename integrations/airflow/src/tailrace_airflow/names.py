"""Table names and patterns, formatted and matched as in crates/model/src/name.rs."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_PART_REGEX = r'"(?:[^"]|"")+"|[^."]+'
_NAME_REGEX = re.compile(rf"(?:({_PART_REGEX})\.)?({_PART_REGEX})")


@dataclass(frozen=True)
class QualifiedName:
    schema: str | None
    table: str

    def __str__(self) -> str:
        """Formats the name as a pattern that has no wildcard."""
        return ".".join(_quote_part(part) for part in (self.schema, self.table) if part is not None)


class Pattern:
    """`table` or `schema.table`, where a part outside double quotes may use `*` and `?`."""

    def __init__(self, text: str) -> None:
        if not (match := _NAME_REGEX.fullmatch(text.strip())):
            raise ValueError(f'"{text}" is not a valid table name')
        self._schema, self._table = match.groups()
        self.name = QualifiedName(self._schema and _unquote_part(self._schema), _unquote_part(self._table))
        self.has_wildcard = any(_has_wildcard(part) for part in match.groups() if part)

    def matches(self, name: QualifiedName) -> bool:
        """Returns whether `name` matches. A pattern without a schema matches in any schema."""
        schema_matches = self._schema is None or (name.schema is not None and _matches_part(self._schema, name.schema))
        return schema_matches and _matches_part(self._table, name.table)


class NameIndex:
    """Looks up tables by any of their names, as `--table` and `needs` do. Only a wildcard requires a full scan."""

    def __init__(self, names_per_table: Iterable[Iterable[QualifiedName]]) -> None:
        self._entries = [(index, name) for index, names in enumerate(names_per_table) for name in names]
        self._entries_by_table: dict[str, list[tuple[int, QualifiedName]]] = {}
        self._match_cache: dict[str, set[int]] = {}
        for index, name in self._entries:
            self._entries_by_table.setdefault(name.table, []).append((index, name))

    def find_matches(self, text: str) -> set[int]:
        """Returns the indexes of the tables that the pattern `text` matches."""
        if text not in self._match_cache:
            pattern = Pattern(text)
            candidates = self._entries if pattern.has_wildcard else self._entries_by_table.get(pattern.name.table, [])
            self._match_cache[text] = {index for index, name in candidates if pattern.matches(name)}
        return self._match_cache[text]


def _quote_part(part: str) -> str:
    needs_quotes = re.search(r'[."*?]', part) or part.strip() != part
    return '"' + part.replace('"', '""') + '"' if needs_quotes else part


def _unquote_part(part: str) -> str:
    return part[1:-1].replace('""', '"') if part.startswith('"') else part


def _has_wildcard(part: str) -> bool:
    return not part.startswith('"') and ("*" in part or "?" in part)


def _matches_part(part: str, name: str) -> bool:
    if not _has_wildcard(part):
        return _unquote_part(part) == name
    return re.fullmatch(re.escape(part).replace(r"\*", ".*").replace(r"\?", "."), name, re.DOTALL) is not None
