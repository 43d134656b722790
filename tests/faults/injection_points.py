"""The points in a load at which a fault can be injected, each identified by a SQL statement."""

from dataclasses import dataclass

from harness.proxies.postgres import END_OF_COPY, StatementMatcher

READ = r"(?s)^COPY .* TO STDOUT$"
RANGE_READ = r"(?s)^COPY .*\bctid\b.* TO STDOUT$"
NEW_SNAPSHOT = r"txid_current_snapshot"
NEW_STAGING = r"INSERT INTO \S+\.stages "
# An `after` hook, which runs after the target's rows have changed and before the ledger entry is inserted.
AFTER_HOOK = "select 'applied'"
_SPLIT_COMMIT_INSERT = r"^INSERT INTO \S+\.receipts "
_LEDGER_INSERT = r"^INSERT INTO \S+\.ledger \([^)]*outcome"


@dataclass(frozen=True)
class InjectionPoint:
    name: str
    matcher: StatementMatcher
    on_source: bool = False
    # Whether a staged load passes it once for each split.
    per_split: bool = False
    staged_only: bool = False


READING = InjectionPoint("reading", StatementMatcher(READ, holds_response=True), on_source=True, per_split=True)
SENT = InjectionPoint("sent", StatementMatcher(f"^({END_OF_COPY}|DROP EXTERNAL TABLE)"), per_split=True)
SPLIT_COMMITTING = InjectionPoint(
    "split_committing", StatementMatcher("^COMMIT$", _SPLIT_COMMIT_INSERT), per_split=True, staged_only=True
)
SPLIT_COMMITTED = InjectionPoint(
    "split_committed",
    StatementMatcher("^COMMIT$", _SPLIT_COMMIT_INSERT, holds_response=True),
    per_split=True,
    staged_only=True,
)
APPLIED = InjectionPoint("applied", StatementMatcher(AFTER_HOOK))
LEDGER_INSERTED = InjectionPoint("linked", StatementMatcher(_LEDGER_INSERT, holds_response=True))
COMMITTING = InjectionPoint("committing", StatementMatcher("^COMMIT$", _LEDGER_INSERT))
COMMITTED = InjectionPoint("committed", StatementMatcher("^COMMIT$", _LEDGER_INSERT, holds_response=True))

BEFORE_PUBLISH = (READING, SENT, SPLIT_COMMITTING, SPLIT_COMMITTED)
COMMITS = (SPLIT_COMMITTING, SPLIT_COMMITTED, COMMITTING, COMMITTED)
ALL = (*BEFORE_PUBLISH, APPLIED, LEDGER_INSERTED, COMMITTING, COMMITTED)
