"""The steps of a captured table's snapshot, and of a batch, at which a fault can be injected."""

from dataclasses import replace

from faults import injection_points as load
from faults.capture.model import SAVINGS
from faults.injection_points import InjectionPoint
from faults.kafka.injection_points import BATCH_FAILPOINTS, COMMITTED, COMMITTING, LEDGER_INSERTED, LEDGER_INSERTING
from harness.proxies.postgres import StatementMatcher

__all__ = ["COMMITTED", "COMMITTING", "LEDGER_INSERTED", "LEDGER_INSERTING"]


def _build_source_point(name: str, pattern: str) -> InjectionPoint:
    return InjectionPoint(name, StatementMatcher(pattern, holds_response=True), on_source=True)


SLOT_CREATED = _build_source_point("slot_created", r"pg_create_logical_replication_slot")
SNAPSHOT_EXPORTED = _build_source_point("snapshot_exported", r"^CREATE_REPLICATION_SLOT ")
SNAPSHOT_READING = replace(load.READING, name="snapshot_reading")
SNAPSHOT_SENT = replace(load.SENT, name="snapshot_sent")
SNAPSHOT_COMMITTING = replace(load.COMMITTING, name="snapshot_committing")
SNAPSHOT_COMMITTED = replace(load.COMMITTED, name="snapshot_committed")

REPLICATION_STARTED = _build_source_point("replication_started", r"^START_REPLICATION ")
# The batch has written the first table, and has begun on the second.
BETWEEN_TABLES = InjectionPoint("between_tables", StatementMatcher(rf"^UPDATE \S+_{SAVINGS}\b", holds_response=True))

SNAPSHOT = (SLOT_CREATED, SNAPSHOT_EXPORTED, SNAPSHOT_READING, SNAPSHOT_SENT, SNAPSHOT_COMMITTING, SNAPSHOT_COMMITTED)
# No batch reaches these.
LATER_SNAPSHOT = (SNAPSHOT_EXPORTED, SNAPSHOT_READING, SNAPSHOT_COMMITTING, SNAPSHOT_COMMITTED)
BATCH = (REPLICATION_STARTED, BETWEEN_TABLES, LEDGER_INSERTING, LEDGER_INSERTED, COMMITTING, COMMITTED)
ALL = (*SNAPSHOT, *BATCH)
COMMITS = (SNAPSHOT_COMMITTING, SNAPSHOT_COMMITTED, COMMITTING, COMMITTED)

SNAPSHOT_FAILPOINTS = ("transfer.chunk", "publish.before_link", "publish.before_commit", "publish.after_commit")
LOG_FAILPOINTS = (*BATCH_FAILPOINTS, "capture.before_acknowledge")
