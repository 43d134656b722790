"""A ClickHouse server for the tests, built on chdb.

It may run on Python 3.11, which cannot import `harness`. It therefore runs as a top-level package, and uses only the
standard library and relative imports.
"""
