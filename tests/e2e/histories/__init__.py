"""Seeded random histories of a PostgreSQL source, loaded incrementally and compared with a model of the target."""
