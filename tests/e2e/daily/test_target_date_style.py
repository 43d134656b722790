"""The role's `DateStyle` affects neither audit timestamps nor the evaluation of the target's constraints."""

from typing import Any

import pytest

from e2e.daily.orders import Orders

pytestmark = pytest.mark.parametrize("keys", [{}, {"split_rows": 4, "split_by": "id"}], ids=["direct", "staged"])


def load_with_dmy_date_style(orders: Orders, **keys: Any) -> Any:
    """This style prints 1 February as 01/02, and India's zone as IST, which is read back as Israel's."""
    role = orders.target.create_role(f"{orders.target.schema}_loader", "superuser")
    orders.target.execute(f"""
        alter role {role.user} set datestyle = 'SQL, DMY';
        alter role {role.user} set timezone = 'Asia/Kolkata'
    """)
    orders.tailrace.connections["dwh"] = role.url
    return orders.load(**keys)


def test_the_audit_column_has_the_time_of_the_load(orders: Orders, keys: dict[str, object]) -> None:
    orders.create(audit_columns=["_loaded_at"])
    start = orders.target.fetch_value("select clock_timestamp()")
    load_with_dmy_date_style(orders, **keys)
    assert orders.target.fetch_rows("select count(*) from orders where _loaded_at between %s and now()", [start]) == [
        (10,)
    ]


def test_a_date_check_constraint_rejects_only_violating_rows(orders: Orders, keys: dict[str, object]) -> None:
    orders.create("id int primary key, day date", "select n, date '2024-01-22' + n from generate_series(1, 10) n")
    orders.create_target("id int, day date check (day < '2024-02-01')")
    assert load_with_dmy_date_style(orders, max_rejects=1, **keys)["rejected"] == 1
    assert orders.fetch_ids() == list(range(1, 10))


def test_partition_bounds_reject_only_out_of_range_rows(orders: Orders, keys: dict[str, object]) -> None:
    orders.create(max_rejects=1)
    orders.create_partitioned_target()
    orders.source.execute("""
        insert into orders values (11, 'last', '2024-02-29 23:59:59+00'), (12, 'too late', '2024-03-01 00:00+00')
    """)
    assert load_with_dmy_date_style(orders, **keys)["rejected"] == 1
    assert orders.fetch_ids() == list(range(1, 12))
