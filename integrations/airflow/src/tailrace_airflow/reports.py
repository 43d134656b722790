"""Converts report messages to the dictionaries that `--json` prints, which tasks push to XCom.

The keys, their order, and which of them are null or omitted match the serde attributes in crates/model/src/report.rs.
protobuf's `json_format` does not: it converts 64-bit integers to strings and omits unset fields.
"""

from typing import Any

from tailrace_airflow.contract import get_enum_names

# The output of `tailrace submit --json`: a run's summary, and its table reports under "tables".
Report = dict[str, Any]


def convert_summary(summary: Any) -> dict[str, Any]:
    """Converts a `RunSummary`. Omits "refused" if it is false, and "topic" and "capture" if they are unset."""
    result = {
        "run_id": summary.run_id,
        "job": _get_optional(summary, "job"),
        "state": _convert_enum("State", summary.state),
        "started_at": summary.started_at,
        "seconds": summary.seconds,
        "rows": summary.rows,
        "error": _get_optional(summary, "error"),
    }
    if summary.refused:
        result["refused"] = True
    if summary.HasField("topic"):
        result["topic"] = _convert_topic(summary.topic)
    if summary.HasField("capture"):
        result["capture"] = _convert_capture(summary.capture)
    return result


def convert_table(table: Any) -> dict[str, Any]:
    """Converts a `TableReport`. Omits "detail" if it is null."""
    result = {
        "from": getattr(table, "from"),
        "into": table.into,
        "state": _convert_enum("State", table.state),
        "rows": table.rows,
        "rejected": table.rejected,
        "deleted": table.deleted,
        "expected_rows": _get_optional(table, "expected_rows"),
        "splits": table.splits,
        "splits_done": table.splits_done,
        "retries": table.retries,
        "load_path": _convert_enum("LoadPath", _get_optional(table, "load_path")),
        "consistency": _convert_enum("Consistency", _get_optional(table, "consistency")),
        "bottleneck": _convert_enum("Bottleneck", _get_optional(table, "bottleneck")),
        "workers": list(table.workers),
        "seconds": table.seconds,
        "notes": list(table.notes),
        "waiting": _get_optional(table, "waiting"),
        "error": _get_optional(table, "error"),
    }
    if (detail := _convert_value(table.detail)) is not None:
        result["detail"] = detail
    return result


def _convert_topic(topic: Any) -> dict[str, Any]:
    return {
        "name": topic.name,
        "follow": topic.follow,
        "partitions": [
            {"partition": report.partition, "offset": report.offset, "end": report.end, "lag": report.lag}
            for report in topic.partitions
        ],
        # A protobuf map is unordered, and `--json` sorts these keys.
        "unrouted": dict(sorted(topic.unrouted.items())),
        "rejected": topic.rejected,
    }


def _convert_capture(capture: Any) -> dict[str, Any]:
    return {
        "name": capture.name,
        "follow": capture.follow,
        "position": _get_optional(capture, "position"),
        "lag_bytes": capture.lag_bytes,
        "lag_seconds": capture.lag_seconds,
        "retained_bytes": capture.retained_bytes,
    }


def _convert_value(value: Any) -> Any:
    match value.WhichOneof("kind"):
        case None:
            return None
        case "list":
            return [_convert_value(item) for item in value.list.values]
        case "object":
            return {field.name: _convert_value(field.value) for field in value.object.fields}
        case scalar_kind:
            return getattr(value, scalar_kind)


def _convert_enum(enum_name: str, number: int | None) -> str | None:
    """Returns "unknown_NUMBER" for a value that a newer cluster has added to the enum."""
    return None if number is None else get_enum_names(enum_name).get(number, f"unknown_{number}")


def _get_optional(message: Any, field_name: str) -> Any:
    return getattr(message, field_name) if message.HasField(field_name) else None
