/* Checks an accepted row against its input bytes. It shares no code with the extension, and uses other algorithms. */
#include "fuzzer.h"

#include <math.h>
#include <time.h>
#include <wchar.h>

#define SECONDS_FROM_1970_TO_2000 946684800

static int64 load_integer(const uint8 *bytes, int size) {
    int64 value = bytes[size - 1] - (bytes[size - 1] < 128 ? 0 : 256);

    for (int index = size - 2; index >= 0; index--)
        value = value * 256 + bytes[index];
    return value;
}

/* Asserts that `bytes` is UTF-8 with no NUL. The locale must be a UTF-8 one. */
static int count_valid_characters(const uint8 *bytes, size_t length) {
    int count = 0;

    for (size_t offset = 0; offset < length; count++) {
        mbstate_t state = {0};
        wchar_t character;
        size_t size = mbrtowc(&character, (const char *)bytes + offset, length - offset, &state);

        assert(size >= 1 && size <= 4 && character <= 0x10FFFF);
        offset += size;
    }
    return count;
}

static void assert_valid_year(int64 seconds_since_2000) {
    time_t seconds = seconds_since_2000 + SECONDS_FROM_1970_TO_2000;
    struct tm fields;
    const struct tm *result = gmtime_r(&seconds, &fields);

    assert(result != NULL && result->tm_year + 1900 >= 1 && result->tm_year + 1900 <= 9999);
}

static void assert_rounded(int64 microseconds, int precision) {
    for (int digit = 6; precision >= 0 && digit > precision; digit--, microseconds /= 10)
        assert(microseconds % 10 == 0);
}

static void assert_valid_fixed(Form_pg_attribute column, Datum datum, const uint8 *bytes) {
    const float float4_nan = NAN;
    const double float8_nan = NAN;
    float float4_value;
    double float8_value;
    int64 value;

    if (column->atttypid == UUIDOID) {
        assert(memcmp(DatumGetPointer(datum), bytes, 16) == 0);
        return;
    }
    assert(column->attbyval);
    value = load_integer(bytes, column->attlen);
    switch (column->atttypid) {
    case BOOLOID:
        assert(bytes[0] <= 1);
        break;
    case FLOAT4OID:
        memcpy(&float4_value, bytes, 4);
        if (isnan(float4_value))
            bytes = (const uint8 *)&float4_nan;
        break;
    case FLOAT8OID:
        memcpy(&float8_value, bytes, 8);
        if (isnan(float8_value))
            bytes = (const uint8 *)&float8_nan;
        break;
    case DATEOID:
        assert_valid_year(value * 86400);
        break;
    case TIMEOID:
        assert(value >= 0 && value <= INT64CONST(86400000000));
        assert_rounded(value, column->atttypmod);
        break;
    case TIMESTAMPOID:
    case TIMESTAMPTZOID:
        assert_valid_year(value / 1000000 - (value % 1000000 < 0));
        assert_rounded(value, column->atttypmod);
        break;
    default:
        assert(column->atttypid == INT2OID || column->atttypid == INT4OID || column->atttypid == INT8OID);
    }
    assert(memcmp(&datum, bytes, column->attlen) == 0);
}

static void assert_valid_numeric(const uint8 *bytes, int length, int32 modifier) {
    struct {
        signed int weight : 7;
        unsigned int scale : 6;
        unsigned int is_negative : 1;
        unsigned int format : 2;
    } header = {0};
    int group_count = length / 2 - 1;
    int precision = modifier < 0 ? 1000 : (modifier - VARHDRSZ) / 65536;

    assert(length >= 2 && length % 2 == 0);
    memcpy(&header, bytes, 2);
    assert(header.format == 2 && (modifier < 0 || header.scale == (modifier - VARHDRSZ) % 65536));
    assert(group_count > 0 || (header.weight == 0 && !header.is_negative));
    for (int index = 0; index < group_count; index++) {
        int64 group = load_integer(&bytes[2 + 2 * index], 2);

        assert(group >= 0 && group <= 9999 && (group != 0 || (index > 0 && index < group_count - 1)));
        for (int exponent = 4 * (header.weight - index); group > 0; group /= 10, exponent++)
            assert(group % 10 == 0 || (exponent >= -header.scale && exponent < precision - header.scale));
    }
}

static void assert_valid_varlena(Form_pg_attribute column, Datum datum, const uint8 *bytes, int length) {
    const struct varlena *value = (const struct varlena *)DatumGetPointer(datum);
    int character_count;

    assert(!VARATT_IS_EXTERNAL(value) && !VARATT_IS_COMPRESSED(value));
    assert((int)VARSIZE_ANY_EXHDR(value) == length && memcmp(VARDATA_ANY(value), bytes, length) == 0);
    if (column->atttypid == NUMERICOID) {
        assert_valid_numeric(bytes, length, column->atttypmod);
    } else if (column->atttypid != BYTEAOID) {
        assert(column->atttypid == TEXTOID || column->atttypid == VARCHAROID || column->atttypid == BPCHAROID);
        character_count = count_valid_characters(bytes, length);
        if (column->atttypmod >= 0 && column->atttypid == BPCHAROID)
            assert(character_count == column->atttypmod - VARHDRSZ);
        else if (column->atttypmod >= 0)
            assert(character_count <= column->atttypmod - VARHDRSZ);
    }
}

/* `row` points to the row's length in the unmodified input. Returns the end of the row. */
const uint8 *assert_valid_row(const FormatterData *formatter, const uint8 *row) {
    const uint8 *next = row + 4;

    for (int index = 0; index < formatter->fmt_tupDesc->natts; index++) {
        Form_pg_attribute column = TupleDescAttr(formatter->fmt_tupDesc, index);
        Datum value = server.values[index];
        int tag = *next++;
        int length = 0;

        assert(!column->attisdropped && tag <= 130 && server.nulls[index] == (tag == 0));
        if (tag == 128) {
            length = column->attlen;
            assert_valid_fixed(column, value, next);
        } else if (tag > 128) {
            length = (int)load_integer(next, 4);
            next += 4;
        } else if (tag > 0) {
            length = tag - 1;
        }
        if (tag == 130) {
            assert(strlen(DatumGetCString(value)) == (size_t)length &&
                   memcmp(DatumGetCString(value), next, length) == 0);
            count_valid_characters(next, length);
        } else if (tag != 0 && tag != 128) {
            assert_valid_varlena(column, value, next, length);
        }
        next += length;
    }
    assert(next == row + 4 + load_integer(row, 4));
    return next;
}
