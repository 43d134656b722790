"""The steps of a Kafka batch at which a fault can be injected."""

from dataclasses import dataclass

from faults.injection_points import SENT, InjectionPoint
from harness.proxies.postgres import StatementMatcher

_OFFSETS_INSERT = r"^INSERT INTO \S+\.offsets "

# A reader queries its offsets before it fetches messages, and again before it inserts each ledger entry.
OFFSETS_READ = InjectionPoint("offsets_read", StatementMatcher(r"marks FROM \S+\.offsets ", holds_response=True))
LEDGER_INSERTING = InjectionPoint("ledger_inserting", StatementMatcher(_OFFSETS_INSERT))
LEDGER_INSERTED = InjectionPoint("ledger_inserted", StatementMatcher(_OFFSETS_INSERT, holds_response=True))
COMMITTING = InjectionPoint("committing", StatementMatcher("^COMMIT$", _OFFSETS_INSERT))
COMMITTED = InjectionPoint("committed", StatementMatcher("^COMMIT$", _OFFSETS_INSERT, holds_response=True))

COMMITS = (COMMITTING, COMMITTED)
ALL = (OFFSETS_READ, SENT, LEDGER_INSERTING, LEDGER_INSERTED, *COMMITS)

# The failpoints that a batch reaches in Greenplum and PostgreSQL.
BATCH_FAILPOINTS = ("batch.before_link", "batch.before_commit", "batch.after_commit")


@dataclass(frozen=True)
class Failpoint:
    """An injection point for ClickHouse and file targets, which the PostgreSQL proxy cannot intercept.

    The default `action` suspends the batch while the rest of the worker keeps running.
    """

    name: str
    action: str = "sleep(2500)"


TRANSFER_CHUNK = Failpoint("transfer.chunk")
BEFORE_COMMIT = Failpoint("batch.before_commit")
AFTER_COMMIT = Failpoint("batch.after_commit")
APPLY_STEP = Failpoint("apply.step")

NONTRANSACTIONAL_FAILPOINTS = (TRANSFER_CHUNK, BEFORE_COMMIT, AFTER_COMMIT, APPLY_STEP)
COMMIT_ERRORS = (Failpoint(BEFORE_COMMIT.name, "error"), Failpoint(AFTER_COMMIT.name, "error"))
