"""Each CSV and JSON variant loads the same rows as the baseline file, or fails with an error that names the cause."""

import pytest

from e2e.files.batch import Batch
from e2e.files.format_variants import EQUIVALENT_CSV, EQUIVALENT_JSON, INVALID_CSV, INVALID_JSON, ROWS, TYPES

EQUIVALENT = EQUIVALENT_CSV | EQUIVALENT_JSON
REFUSED = INVALID_CSV | INVALID_JSON
FILES = EQUIVALENT | {case: file for case, (file, _) in REFUSED.items()}


@pytest.mark.parametrize("case", EQUIVALENT)
def test_a_variant_loads_the_baseline_rows_and_types(batch: Batch, case: str) -> None:
    file_source = batch.assert_loaded(case)
    assert file_source.get_column_types(case) == TYPES
    assert file_source.fetch_rows(case, ", ".join(TYPES)) == ROWS


@pytest.mark.parametrize("case", REFUSED)
def test_an_invalid_file_is_refused_with_the_cause(batch: Batch, case: str) -> None:
    batch.assert_failed(case, *REFUSED[case][1])


def test_the_report_names_an_excluded_column(batch: Batch) -> None:
    assert "remark" in " ".join(batch.reports["one_more_column"]["notes"])
