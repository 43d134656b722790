"""Loads from a topic into the warehouse."""

from typing import Any

from compatibility.environment import SOURCE_FILE_TIME, Environment
from compatibility.scenarios.base import Job, Scenario, Target, get_values, index_by_target, read_rows
from harness import Message

TOPIC_KEYS = {"source": "bus", "topic": "compatibility_events", "route_by": "aggregate", "payload": "value"}
COLUMNS = {"id": "int", "status": "text"}
END_OFFSETS = "0=5,1=3"


def create_message(partition: int, second: int, key: str, value: Any) -> Message:
    return Message(value, key, partition, timestamp=int(SOURCE_FILE_TIME + second) * 1000)


def create_order(partition: int, second: int, id: int, status: str, operation: str = "UPSERT") -> Message:
    event = {"aggregate": "Order", "operation": operation, "value": {"id": id, "status": status}}
    return create_message(partition, second, f"order-{id}", event)


def create_payment(partition: int, id: int, amount: object) -> Message:
    event = {"aggregate": "Payment", "value": {"id": id, "status": "paid", "amount": amount}}
    return create_message(partition, 0, f"payment-{id}", event)


def define_payments(into: str, amount_type: str) -> Target:
    return Target(
        into,
        {"from": "Payment", "columns": {**COLUMNS, "amount": amount_type}},
        position=END_OFFSETS,
        first_rows=[(1, "paid")],
        next_rows=[(1, "paid"), (3, "paid")],
        max_row_count=1,
        untouched_ids=[1],
    )


class KafkaOffsets(Scenario):
    """Offsets, deleted keys and rejected messages."""

    name = "kafka_offsets"
    resources = ("topic", "warehouse")
    jobs = (
        Job(
            "events",
            [
                Target(
                    "raw.orders",
                    {
                        "from": "Order",
                        "mode": "merge",
                        "key": "id",
                        "columns": COLUMNS,
                        "paths": {"status": "status"},
                        "rename": {"_offset": "kafka_offset"},
                        "delete_when": {"operation": "DELETE"},
                        "epoch": "milliseconds",
                    },
                    position=END_OFFSETS,
                    first_rows=[(1, "новый")],
                    next_rows=[(1, "новый"), (4, "added")],
                    max_row_count=3,
                    untouched_ids=[1],
                ),
                define_payments("raw.payments", "int"),
            ],
            keys={**TOPIC_KEYS, "raw": "raw.events", "commit_interval": "1m", "group": "compatibility"},
            inactive_entries=[{"from": "Unused", "into": "raw.unused", "like": "raw.orders"}],
            first_arguments=["--offsets", "earliest"],
        ),
        Job(
            "state-set",
            [
                Target(
                    "raw.new_payments",
                    {"from": "Payment", "columns": COLUMNS},
                    position="0=5,1=0",
                    first_rows=[],
                    next_rows=[(2, "paid"), (3, "paid")],
                    max_row_count=2,
                    untouched_ids=[],
                )
            ],
            keys=TOPIC_KEYS,
            initial_position="0=5,1=0",
        ),
    )

    def fill_source(self, environment: Environment) -> None:
        environment.topic.produce(
            [
                create_order(0, 10, 2, "paid"),
                create_order(0, 10, 3, "sent"),
                create_order(0, 20, 2, "paid", operation="DELETE"),
                create_message(0, 20, "order-3", None),
                create_payment(0, 1, 100),
                create_order(1, 10, 1, "новый"),
                create_payment(1, 2, "not a number"),
                create_message(1, 10, "unrouted", {"aggregate": "Unrouted"}),
            ]
        )

    def change_source(self, environment: Environment) -> None:
        # Only `deleted_keys` shows that orders 2 and 3 were deleted later than these events.
        stale_events = [create_order(1, 15, 2, "stale"), create_order(1, 15, 3, "stale")]
        environment.topic.produce([*stale_events, create_order(0, 30, 4, "added"), create_payment(0, 3, 300)])

    def assert_continues(self, environment: Environment) -> None:
        super().assert_continues(environment)
        warehouse = environment.warehouse
        raw_rows = warehouse.fetch_rows("select _partition, _offset from raw.events order by 1, 2")
        assert raw_rows == [(0, offset) for offset in range(7)] + [(1, offset) for offset in range(5)]
        self._assert_reject_replays(environment)

    def _assert_reject_replays(self, environment: Environment) -> None:
        assert environment.warehouse.fetch_rows('select target, "partition", "offset" from tailrace.rejects') == [
            ("raw.payments", 1, 1)
        ]
        environment.warehouse.execute("alter table raw.payments alter amount type text")
        target = define_payments("raw.payments", "text")
        job = Job("rejects", [target], TOPIC_KEYS)
        report = environment.tailrace.run(job.definition, "--offsets", "rejects").expect().report
        assert index_by_target(report)[target.into]["rows"] == 1
        assert get_values(read_rows(environment, job, target)) == [(1, "paid"), (2, "paid"), (3, "paid")]
        assert environment.warehouse.count_rows("tailrace.rejects") == 0
