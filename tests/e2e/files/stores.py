"""Marks that parametrize the `file_store` fixture."""

import pytest

_SLOW_S3, _SLOW_AZURE = (pytest.param(store, marks=pytest.mark.slow) for store in ("s3", "azure"))

all_stores = pytest.mark.parametrize("file_store", ["local", "s3", _SLOW_AZURE], indirect=True)
buckets_only = pytest.mark.parametrize("file_store", ["s3", _SLOW_AZURE], indirect=True)
s3_only = pytest.mark.parametrize("file_store", ["s3"], indirect=True)
buckets_when_slow = pytest.mark.parametrize("file_store", ["local", _SLOW_S3, _SLOW_AZURE], indirect=True)
