/* Validates native values. Any role can send any bytes, so a value passes only if its type's input function could have
 * returned it for the column. */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "mb/pg_wchar.h"

#include "values.h"

/* 0001-01-01 and 10000-01-01, in days since 2000. Values outside that range are sent as text. */
#define FIRST_DAY INT64CONST(-730119)
#define END_DAY INT64CONST(2921940)
#define MICROSECONDS_PER_DAY INT64CONST(86400000000)

static const int32 POWERS_OF_TEN[] = {1, 10, 100, 1000, 10000, 100000, 1000000};

static bool is_valid_time(int64 microseconds, int64 first_day, int64 end_day, int32 precision) {
    return microseconds >= first_day * MICROSECONDS_PER_DAY && microseconds < end_day * MICROSECONDS_PER_DAY &&
           (precision < 0 || precision >= 6 || microseconds % POWERS_OF_TEN[6 - precision] == 0);
}

/* `value` is the sign-extended value of a by-value type. */
bool tailrace_is_valid_fixed(Form_pg_attribute column, int64 value) {
    switch (column->atttypid) {
    case INT2OID:
    case INT4OID:
    case INT8OID:
    case FLOAT4OID:
    case FLOAT8OID:
    case UUIDOID:
        return true;
    case BOOLOID:
        return value == 0 || value == 1;
    case DATEOID:
        return value >= FIRST_DAY && value < END_DAY;
    case TIMEOID:
        return is_valid_time(value, 0, 1, column->atttypmod);
    case TIMESTAMPOID:
    case TIMESTAMPTZOID:
        return is_valid_time(value, FIRST_DAY, END_DAY, column->atttypmod);
    default:
        return false;
    }
}

/* Returns -1 unless `bytes` is UTF-8 with no NUL. pg_verifymbstr() makes two indirect calls for each character. */
int64 tailrace_count_characters(const uint8 *bytes, uint32 length) {
    const uint8 *end = bytes + length;
    int64 count = length;

    while (bytes < end) {
        uint64 word;
        int size;

        if (end - bytes >= 8 && bytes[0] < 0x80) {
            memcpy(&word, bytes, 8);
            /* A high bit is set only if one of the bytes is NUL or not ASCII. */
            if (((word | (word - UINT64CONST(0x0101010101010101))) & UINT64CONST(0x8080808080808080)) == 0) {
                bytes += 8;
                continue;
            }
        }
        if (bytes[0] >= 1 && bytes[0] < 0x80) {
            size = 1;
        } else if (bytes[0] >= 0xC2 && bytes[0] < 0xE0 && end - bytes >= 2 && (bytes[1] & 0xC0) == 0x80) {
            size = 2;
        } else {
            size = bytes[0] < 0xF0 ? 3 : 4;
            if (bytes[0] < 0xE0 || end - bytes < size || !pg_utf8_islegal(bytes, size))
                return -1;
        }
        bytes += size;
        count -= size - 1;
    }
    return count;
}

static int read_uint16(const uint8 *bytes) { return bytes[0] | bytes[1] << 8; }

/* Accepts the short format of numeric.c: a header with the bits 10, a sign bit, 6 bits of scale and 7 bits of weight,
 * and then base-10000 digits, of which the first and the last are not zero. */
static bool is_valid_numeric(const uint8 *bytes, uint32 length, int32 modifier) {
    int header, scale, weight, first, last, excess_scale, precision;
    uint32 offset;

    if (length < 2 || length > 256 || length % 2 != 0)
        return false;
    header = read_uint16(bytes);
    scale = header >> 7 & 0x3F;
    weight = (header & 0x3F) - (header & 0x40);
    if (header >> 14 != 2 || (modifier >= VARHDRSZ && scale != ((modifier - VARHDRSZ) & 0xFFFF)))
        return false;
    if (length == 2)
        return header == (0x8000 | scale << 7);
    for (offset = 2; offset < length; offset += 2) {
        if (read_uint16(bytes + offset) > 9999)
            return false;
    }
    first = read_uint16(bytes + 2);
    last = read_uint16(bytes + length - 2);
    /* A digit beyond the scale would not be printed, but would be compared. */
    excess_scale = ((int)length / 2 - 2 - weight) * 4 - scale;
    if (first == 0 || last == 0 || excess_scale > 3 || (excess_scale > 0 && last % POWERS_OF_TEN[excess_scale] != 0))
        return false;
    precision = weight * 4 + 1 + (first > 9) + (first > 99) + (first > 999) + scale;
    return modifier < VARHDRSZ || precision <= (modifier - VARHDRSZ) >> 16;
}

/* `bytes` is the value without its length header. */
bool tailrace_is_valid_varlena(Form_pg_attribute column, const uint8 *bytes, uint32 length) {
    int64 limit = (int64)column->atttypmod - VARHDRSZ;
    int64 count;

    switch (column->atttypid) {
    case BYTEAOID:
        return true;
    case NUMERICOID:
        return is_valid_numeric(bytes, length, column->atttypmod);
    case TEXTOID:
    case VARCHAROID:
    case BPCHAROID:
        count = tailrace_count_characters(bytes, length);
        return count >= 0 && (limit < 0 || count == limit || (count < limit && column->atttypid != BPCHAROID));
    default:
        return false;
    }
}
