"""Roles with the settings that an administrator gives them."""

from collections.abc import Mapping

from harness import Database, Schema


def create_role(database: Schema, suffix: str, settings: Mapping[str, str] | None = None) -> Database:
    """Creates a role that may read and load `database`'s schema. It is not a superuser, so resource queues apply."""
    options = "createexttable createexttable (type = 'writable')" if database.is_greenplum else ""
    role = database.create_role(f"{database.schema}_{suffix}", options)
    database.execute(f"""
        grant create on database {database.database} to {role.user};
        grant all on schema {database.schema} to {role.user};
        grant all on all tables in schema {database.schema} to {role.user}
    """)
    for name, value in (settings or {}).items():
        database.execute(f"alter role {role.user} set {name} = '{value}'")
    return role
