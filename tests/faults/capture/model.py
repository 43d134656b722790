"""A deterministic sequence of transfers between two tables, with their SQL and each table's rows after each one.

Transfers are numbered from 1. Each writes its number into a row of both tables, so a table's highest number identifies
the source state that the table must equal.
"""

import itertools
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from random import Random

CHECKING = "checking"
SAVINGS = "savings"
TABLES = (CHECKING, SAVINGS)
OPENING_ACCOUNT_COUNT = 400
_OPENING_BALANCE = 1000
TOTAL_AMOUNT = len(TABLES) * OPENING_ACCOUNT_COUNT * _OPENING_BALANCE
# PostgreSQL stores a longer value out of line, and omits it from the log of an update that does not change it.
_LARGE_MEMO_BYTES = 2400


@dataclass(frozen=True, order=True)
class Account:
    id: int
    amount: int
    transfer: int
    memo: str = field(repr=False)

    def format_values(self) -> str:
        return f"({self.id}, {self.amount}, {self.transfer}, '{self.memo}')"


@dataclass(frozen=True)
class Summary:
    last_transfer: int
    row_count: int
    total_amount: int


class TableModel:
    def __init__(self, name: str) -> None:
        self.name = name
        self.accounts: dict[int, Account] = {}
        # Every version of every account, with the transfer that has replaced or deleted it.
        self.versions: dict[Account, int | None] = {}
        # Indexed by transfer.
        self.summaries: list[Summary] = []
        self.free_ids: list[int] = []

    def list_versions(self, transfers: list[int]) -> list[tuple[Account, int, int | None]]:
        """Returns each version that was current after one of the sorted `transfers`.

        It comes with the first of them after which it was current, and the first after which it no longer was.
        """

        def round_up(transfer: int | None) -> int | None:
            return None if transfer is None or transfer > transfers[-1] else transfers[bisect_left(transfers, transfer)]

        # A copy, since the writer thread adds versions.
        versions = [(each, round_up(each.transfer), round_up(end)) for each, end in self.versions.copy().items()]
        return [(account, start, end) for account, start, end in versions if start is not None and start != end]

    def insert_accounts(self, accounts: list[Account]) -> str:
        for account in accounts:
            self.accounts[account.id] = account
            self.versions[account] = None
        return f"insert into {self.name} values {', '.join(account.format_values() for account in accounts)}"

    def delete_account(self, account: Account, transfer: int) -> str:
        self.versions[self.accounts.pop(account.id)] = transfer
        return f"delete from {self.name} where id = {account.id}"

    def update_account(self, old: Account, new: Account) -> str:
        self.delete_account(old, new.transfer)
        self.insert_accounts([new])
        assignments = f"id = {new.id}, amount = {new.amount}, transfer = {new.transfer}"
        return f"update {self.name} set {assignments} where id = {old.id}"

    def record_summary(self) -> None:
        total_amount = sum(account.amount for account in self.accounts.values())
        self.summaries.append(Summary(len(self.summaries), len(self.accounts), total_amount))


class BankModel:
    def __init__(self, prefix: str, seed: int) -> None:
        self.tables = {kind: TableModel(f"{prefix}_{kind}") for kind in TABLES}
        self._random = Random(f"transfers {seed}")
        self._new_ids = itertools.count(1)
        # Indexed by transfer. The first inserts the opening accounts.
        self._transactions = [[self._open_accounts(table) for table in self.tables.values()]]

    def build_transaction_sql(self, transfer: int) -> str:
        """Returns the same SQL each time, so that a writer can repeat a transfer that the source has rolled back."""
        while len(self._transactions) <= transfer:
            self._transactions.append(self._generate_transfer(len(self._transactions)))
        return "; ".join(["begin", *self._transactions[transfer], "commit"])

    def _open_accounts(self, table: TableModel) -> str:
        accounts = [self._generate_account(table, _OPENING_BALANCE, 0) for _ in range(OPENING_ACCOUNT_COUNT)]
        statement = table.insert_accounts(accounts)
        table.record_summary()
        return statement

    def _generate_account(self, table: TableModel, amount: int, transfer: int) -> Account:
        memo = self._random.randbytes(_LARGE_MEMO_BYTES // 2 if self._random.random() < 0.2 else 4).hex()
        return Account(self._allocate_id(table), amount, transfer, memo)

    def _allocate_id(self, table: TableModel) -> int:
        return table.free_ids.pop() if table.free_ids and self._random.random() < 0.5 else next(self._new_ids)

    def _generate_transfer(self, transfer: int) -> list[str]:
        random = self._random
        payer_table, payee_table = random.sample(list(self.tables.values()), 2)
        # Recently written accounts come last. Preferring them gives a batch several changes to one row.
        payer, closed = random.sample(list(payer_table.accounts.values())[-random.choice([5, 1000]) :], 2)
        payee = random.choice(list(payee_table.accounts.values())[-random.choice([5, 1000]) :])
        amount = random.randint(1, 99)
        new_payer = replace(payer, amount=payer.amount - amount, transfer=transfer)
        new_payee = replace(payee, amount=payee.amount + amount, transfer=transfer)
        statements = []
        match random.choice(["update", "update", "insert", "delete", "change key"]):
            case "insert":
                statements.append(payee_table.insert_accounts([self._generate_account(payee_table, amount, transfer)]))
                new_payer = replace(new_payer, amount=new_payer.amount - amount)
            case "delete":
                statements.append(payer_table.delete_account(closed, transfer))
                payer_table.free_ids.append(closed.id)
                new_payee = replace(new_payee, amount=new_payee.amount + closed.amount)
            case "change key":
                new_payee = replace(new_payee, id=self._allocate_id(payee_table))
                payee_table.free_ids.append(payee.id)
        statements += [payer_table.update_account(payer, new_payer), payee_table.update_account(payee, new_payee)]
        for table in self.tables.values():
            table.record_summary()
        return statements
