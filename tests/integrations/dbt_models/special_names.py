"""Names and comments that Jinja, YAML or SQL would interpret if they were not escaped."""

from psycopg import sql

from harness import quote

COMMENT = "Счёт: {{ 1 / 0 }} {% endraw %} {# it's \"so\" #} \\n\n- x: [y] # {{ env_var('HOME') }}"
TAG = 'it\'s-{{1/0}}-"метка"'
SCHEMA = 'Схема {{ x }}."y"'
TABLE = 'it\'s {% a %} "T" {#'
ENTITY = "../Odd {{ entity }}"
MODEL = "odd_entity"
KEY = "{{ 'Key\" }}"
# Maps each column to its staging view name. A name is unchanged if its snake case is empty or already used.
COLUMNS = {
    KEY: "key",
    "select": "select",
    "lastName": "lastName",
    "last_name": "last_name",
    "{{%}}": "{{%}}",
    "a'); drop table x; --": "a_drop_table_x",
    "Сумма, ₽": "сумма",
}
# These differ only after the maximum length of a view name.
LONG_TABLES = ["очень_длинное_имя_этой_таблицы_1", "очень_длинное_имя_этой_таблицы_2"]
QUALIFIED_TABLE = f"{quote(SCHEMA)}.{quote(TABLE)}"

_COMMENT = sql.Literal(COMMENT).as_string()
SOURCE_SQL = f"""
    create schema {quote(SCHEMA)};
    create table {QUALIFIED_TABLE} ({", ".join(f"{quote(name)} text" for name in COLUMNS)}, primary key ({quote(KEY)}));
    insert into {QUALIFIED_TABLE} values ('1', 'loaded'), ('2', 'loaded');
    comment on table {QUALIFIED_TABLE} is {_COMMENT};
    comment on column {QUALIFIED_TABLE}."select" is {_COMMENT};
""" + "".join(f"create table {name} as select {index} as id;" for index, name in enumerate(LONG_TABLES))

TABLE_ENTRIES = [
    # In a job, braces would be a parameter.
    {"from": "Схема*.*", "entity": ENTITY, "tags": [TAG]},
    *({"from": f"public.{name}", "into": f"raw.{name}", "entity": name} for name in LONG_TABLES),
]
AGGREGATE_ENTRY = {
    "from": "odd",
    "into": 'bus."it\'s %s odd"',
    "entity": ENTITY,
    "columns": {"key": "text", "select": "text"},
    "mode": "merge",
    "key": "key",
}
