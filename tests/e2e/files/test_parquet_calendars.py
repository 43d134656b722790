"""Parquet dates in Spark's legacy Julian calendar, and in the far future."""

from datetime import date

import pyarrow as pa
import pytest

from e2e.files.batch import Batch, File
from harness.file_formats import encode_parquet

DAY_MICROSECONDS = 86_400 * 10**6
NOON_MICROSECONDS = DAY_MICROSECONDS // 2
GREGORIAN_CYCLE_DAYS = 146_097
# The day numbers that Spark's legacy calendar stores. It is Julian up to 1582-10-04.
LEGACY_DAYS = {
    "0001-01-01": -719_164,
    "1000-01-01": -354_280,
    "1582-10-04": -141_428,
    "1582-10-15": -141_427,
    "2024-01-31": 19_753,
}
LEGACY_TIMES = [day * DAY_MICROSECONDS + NOON_MICROSECONDS for day in LEGACY_DAYS.values()]
SPARK_2 = {"org.apache.spark.version": "2.4.8"}
SPARK_3 = {"org.apache.spark.version": "3.3.0"}
LEGACY = SPARK_3 | {"org.apache.spark.legacyDateTime": "", "org.apache.spark.timeZone": "UTC"}
LEGACY_INT96 = SPARK_3 | {"org.apache.spark.legacyINT96": "", "org.apache.spark.timeZone": "UTC"}
LEGACY_MOSCOW = LEGACY | {"org.apache.spark.timeZone": "Europe/Moscow"}
UTC_TIMESTAMP = pa.timestamp("us", "UTC")


def build_file(
    values: list, arrow_type: pa.DataType, metadata: dict | None = None, keys: dict | None = None, int96: bool = False
) -> File:
    table = pa.table({"id": range(len(values)), "v": pa.array(values, arrow_type)}, metadata=metadata)
    return File(encode_parquet(table, use_deprecated_int96_timestamps=int96), keys or {}, "a.parquet")


def count_days_to(year: int) -> int:
    """Returns the number of days from 1970-01-01 to January 1 of `year`, which must be a multiple of 400."""
    return (date(2000, 1, 1) - date(1970, 1, 1)).days + (year - 2000) // 400 * GREGORIAN_CYCLE_DAYS


DAYS = list(LEGACY_DAYS.values())
NOON_TIMESTAMPS = [f"{day} 12:00:00" for day in LEGACY_DAYS]
FAR_FUTURE_MICROSECONDS = count_days_to(290_000) * DAY_MICROSECONDS

# Case name to (file, expected values as text in UTC).
LOADED = {
    "legacy_dates": (build_file(DAYS, pa.date32(), LEGACY), list(LEGACY_DAYS)),
    "legacy_dates_in_moscow": (build_file(DAYS, pa.date32(), LEGACY_MOSCOW), list(LEGACY_DAYS)),
    "spark_2_dates": (build_file(DAYS, pa.date32(), SPARK_2), list(LEGACY_DAYS)),
    "proleptic_dates": (build_file([date(1, 1, 1)], pa.date32(), SPARK_3), ["0001-01-01"]),
    "legacy_date_list": (build_file([DAYS[:2]], pa.list_(pa.date32()), LEGACY), ["{0001-01-01,1000-01-01}"]),
    "legacy_date_struct": (
        build_file([{"d": DAYS[0]}], pa.struct({"d": pa.date32()}), LEGACY),
        ['{"d": "0001-01-01"}'],
    ),
    # The row group's statistics are in the legacy calendar too.
    "legacy_date_filter": (build_file(DAYS[:1], pa.date32(), LEGACY, {"where": "v = '0001-01-01'"}), ["0001-01-01"]),
    "legacy_timestamps": (build_file(LEGACY_TIMES, UTC_TIMESTAMP, LEGACY), NOON_TIMESTAMPS),
    "legacy_milliseconds": (
        build_file([time // 1000 for time in LEGACY_TIMES], pa.timestamp("ms", "UTC"), LEGACY),
        NOON_TIMESTAMPS,
    ),
    "legacy_int96": (build_file(LEGACY_TIMES, pa.timestamp("us"), LEGACY_INT96, int96=True), NOON_TIMESTAMPS),
    "recent_timestamp_in_moscow": (build_file(LEGACY_TIMES[-1:], UTC_TIMESTAMP, LEGACY_MOSCOW), NOON_TIMESTAMPS[-1:]),
    "far_int96": (build_file([FAR_FUTURE_MICROSECONDS], pa.timestamp("us"), int96=True), ["290000-01-01 00:00:00"]),
    "far_timestamp": (build_file([FAR_FUTURE_MICROSECONDS], UTC_TIMESTAMP), ["290000-01-01 00:00:00"]),
    "far_date": (build_file([count_days_to(300_000)], pa.date32()), ["300000-01-01"]),
}
PAST_MAXIMUM_MILLISECONDS = count_days_to(600_000) * DAY_MICROSECONDS // 1000
FILES = {case: file for case, (file, _) in LOADED.items()} | {
    "old_timestamp_in_moscow": build_file(LEGACY_TIMES[:1], UTC_TIMESTAMP, LEGACY_MOSCOW),
    "overflow_int96": build_file([PAST_MAXIMUM_MILLISECONDS], pa.timestamp("ms"), int96=True),
    "overflow_trimmed_int96": build_file(
        [PAST_MAXIMUM_MILLISECONDS], pa.timestamp("ms"), keys={"trim_times": True}, int96=True
    ),
    "overflow_milliseconds": build_file([PAST_MAXIMUM_MILLISECONDS], pa.timestamp("ms")),
}


@pytest.mark.parametrize("case", LOADED)
def test_dates_are_decoded_in_the_writers_calendar(batch: Batch, case: str) -> None:
    texts = batch.assert_loaded(case).fetch_text_values("v", case)
    assert [text.removesuffix("+00") for text in texts] == LOADED[case][1]


def test_an_old_legacy_timestamp_outside_utc_is_refused(batch: Batch) -> None:
    """Before 1900, Spark's rebasing depends on the JVM's own offsets for the zone."""
    batch.assert_failed("old_timestamp_in_moscow", '"v"', "1900")


@pytest.mark.parametrize("case", ["overflow_int96", "overflow_trimmed_int96", "overflow_milliseconds"])
def test_a_year_past_the_targets_range_is_refused(batch: Batch, case: str) -> None:
    batch.assert_failed(case, '"v"')
