"""`verify` names the columns that differ, and prints ranges only in place of keys."""

from e2e.daily.orders import Orders
from harness.assertions import assert_contains


def test_each_changed_key_names_its_columns(orders: Orders) -> None:
    rows = "select n, 'Анна', 1.5, null from generate_series(1, 500) n"
    orders.create('id int primary key, name text, total numeric(9,2), "Заметка" text', rows)
    orders.load()
    orders.target.execute("""
        update orders set name = 'Аня', total = 2 where id = 7; update orders set "Заметка" = '' where id = 8;
        delete from orders where id = 400
    """)

    keys = orders.call("verify", "--json").expect(1).table["detail"]["keys"]
    text = orders.call("verify").expect(1).stdout

    assert {key["key"]: (key["difference"], key.get("columns", [])) for key in keys} == {
        "id=7": ("changed", ["name", "total"]),
        "id=8": ("changed", ["Заметка"]),
        "id=400": ("missing", []),
    }
    assert_contains(text, "changed: id=7 (name, total)\n", "changed: id=8 (Заметка)\n", "missing: id=400\n")
    assert "range" not in text
