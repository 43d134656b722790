"""The JSON Schema for editors agrees with what `check` accepts."""

import re
from typing import Any

import pytest

from harness import Tailrace


@pytest.fixture
def json_schema(tailrace: Tailrace) -> Any:
    return tailrace.call("schema").expect().report


def get_accepted_values(tailrace: Tailrace, job: dict[str, Any]) -> set[str]:
    """Returns the alternatives that `check` lists for the one invalid key or value in `job`."""
    error = tailrace.call("check", tailrace.write_job_file(job)).expect(2).stderr
    (choices,) = re.findall(r"use one of: ([\w, ]+)", error)
    return set(choices.split(", "))


def test_the_schema_has_exactly_the_keys_that_a_job_may_have(tailrace: Tailrace, json_schema: Any) -> None:
    entry = json_schema["$defs"]["TableConfig"]
    assert json_schema["$schema"].startswith("https://json-schema.org/")
    assert set(json_schema["properties"]) == get_accepted_values(tailrace, {"z" * 30: 1})
    assert set(entry["properties"]) == get_accepted_values(tailrace, {"tables": [{"z" * 30: 1}]})
    assert json_schema["additionalProperties"] is entry["additionalProperties"] is False


@pytest.mark.parametrize("key", ["mode", "replace_by", "consistency", "storage", "load_path", "schema_changes"])
def test_the_schema_lists_a_keys_values(tailrace: Tailrace, json_schema: Any, key: str) -> None:
    (name,) = re.findall(r"#/\$defs/(\w+)", str(json_schema["$defs"]["TableConfig"]["properties"][key]))
    assert set(json_schema["$defs"][name]["enum"]) == get_accepted_values(tailrace, {"tables": [{key: "wrong"}]})


def test_every_table_key_is_described(json_schema: Any) -> None:
    keys = json_schema["$defs"]["TableConfig"]["properties"]
    assert [key for key, schema in keys.items() if not schema.get("description")] == []
