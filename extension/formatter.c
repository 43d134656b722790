/* An external table formatter that forms tuples from native values. docs/extension.md defines the row format. */
#include "postgres.h"

#include "access/formatter.h"
#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "fmgr.h"
#include "utils/memutils.h"

#include "values.h"

#if defined(WORDS_BIGENDIAN) || !defined(USE_FLOAT8_BYVAL) || !defined(HAVE_INT64_TIMESTAMP)
#error "the native format needs a little-endian 64-bit server with integer timestamps"
#endif

#define FORMAT_VERSION 1

/* Not a data error, which a reject limit would skip, nor a connection error, which a client would retry. */
#define ERRCODE_MALFORMED_ROW ERRCODE_EXTERNAL_ROUTINE_EXCEPTION

/* The first byte of a value. A tag from 1 to 127 is the size of a short varlena, including the tag. */
enum { TAG_NULL = 0, TAG_FIXED = 128, TAG_VARLENA = 129, TAG_TEXT = 130 };

/* The unread part of a row. */
typedef struct {
    uint8 *next;
    uint8 *end;
} RowReader;

PG_MODULE_MAGIC;
PG_FUNCTION_INFO_V1(tailrace_get_format_version);
PG_FUNCTION_INFO_V1(tailrace_read_row);

static inline void require(bool condition, const char *message) {
    if (!condition)
        ereport(ERROR, (errcode(ERRCODE_MALFORMED_ROW), errmsg("tailrace_read_row: %s", message)));
}

static inline void require_for_column(bool condition, Form_pg_attribute column, const char *message) {
    if (!condition)
        ereport(ERROR, (errcode(ERRCODE_MALFORMED_ROW),
                        errmsg("tailrace_read_row: column \"%s\" has %s", NameStr(column->attname), message)));
}

static inline uint8 *read_bytes(RowReader *row, uint32 length) {
    require(length <= row->end - row->next, "a value extends past the end of its row");
    row->next += length;
    return row->next - length;
}

static inline uint32 read_length(RowReader *row) {
    uint32 length;

    memcpy(&length, read_bytes(row, 4), 4);
    return length;
}

static inline Datum read_fixed(RowReader *row, Form_pg_attribute column) {
    uint8 *bytes = read_bytes(row, (uint32)Max(column->attlen, 0));
    int64 value = 0;
    int32 value32;
    int16 value16;

    /* NaNs are canonicalized: Greenplum 6 hashes their bits, so equal keys would go to different segments. */
    if (column->attlen == 8) {
        memcpy(&value, bytes, 8);
        if (column->atttypid == FLOAT8OID && (value & INT64CONST(0x7FFFFFFFFFFFFFFF)) > INT64CONST(0x7FF0000000000000))
            value = INT64CONST(0x7FF8000000000000);
    } else if (column->attlen == 4) {
        memcpy(&value32, bytes, 4);
        value = column->atttypid == FLOAT4OID && (value32 & 0x7FFFFFFF) > 0x7F800000 ? 0x7FC00000 : value32;
    } else if (column->attlen == 2) {
        memcpy(&value16, bytes, 2);
        value = value16;
    } else if (column->attlen == 1) {
        value = bytes[0];
    }
    require_for_column(tailrace_is_valid_fixed(column, value), column, "an invalid fixed-size value");
    return column->attbyval ? Int64GetDatum(value) : PointerGetDatum(bytes);
}

static inline Datum read_varlena(RowReader *row, Form_pg_attribute column, uint8 tag) {
    uint32 length = tag == TAG_VARLENA ? read_length(row) : tag - 1U;
    uint8 *bytes = read_bytes(row, length);
    struct varlena *value;

    require_for_column(tailrace_is_valid_varlena(column, bytes, length), column, "an invalid variable-size value");
    if (tag != TAG_VARLENA) {
        /* A short header needs no alignment, so it replaces the tag in the buffer. */
        SET_VARSIZE_1B(bytes - 1, tag);
        return PointerGetDatum(bytes - 1);
    }
    value = palloc((Size)length + VARHDRSZ);
    SET_VARSIZE(value, length + VARHDRSZ);
    memcpy(VARDATA(value), bytes, length);
    return PointerGetDatum(value);
}

static char *read_text(RowReader *row, Form_pg_attribute column) {
    uint32 length = read_length(row);
    uint8 *bytes = read_bytes(row, length);
    char *text = palloc((Size)length + 1);

    /* A data error, as in the text format, so that the loader can reject the row. */
    if (tailrace_count_characters(bytes, length) < 0)
        ereport(ERROR, (errcode(ERRCODE_CHARACTER_NOT_IN_REPERTOIRE),
                        errmsg("column \"%s\" has text with a NUL or invalid UTF-8", NameStr(column->attname))));
    memcpy(text, bytes, length);
    text[length] = '\0';
    return text;
}

static void read_values(FormatterData *formatter, RowReader *row, Datum *values, bool *nulls) {
    int index;

    for (index = 0; index < formatter->fmt_tupDesc->natts; index++) {
        Form_pg_attribute column = TupleDescAttr(formatter->fmt_tupDesc, index);
        FmgrInfo *input = &formatter->fmt_conv_funcs[index];
        uint8 tag;

        require(!column->attisdropped, "the external table has a dropped column");
        tag = *read_bytes(row, 1);
        nulls[index] = tag == TAG_NULL;
        if (tag == TAG_FIXED) {
            values[index] = read_fixed(row, column);
        } else if (tag != TAG_NULL && tag < TAG_TEXT) {
            values[index] = read_varlena(row, column, tag);
        } else if (tag != TAG_NULL || !input->fn_strict) {
            /* A domain's input function is not strict, since it must check NULL too. */
            require_for_column(tag <= TAG_TEXT, column, "an unknown tag");
            values[index] = InputFunctionCall(input, tag == TAG_NULL ? NULL : read_text(row, column),
                                              formatter->fmt_typioparams[index], column->atttypmod);
        }
    }
    require(row->next == row->end, "a row has more values than the table has columns");
}

Datum tailrace_get_format_version(PG_FUNCTION_ARGS) { PG_RETURN_INT32(FORMAT_VERSION); }

Datum tailrace_read_row(PG_FUNCTION_ARGS) {
    FormatterData *formatter = (FormatterData *)fcinfo->context;
    StringInfo data;
    Datum values[MaxTupleAttributeNumber];
    bool nulls[MaxTupleAttributeNumber];
    RowReader row;
    MemoryContext caller_context;
    uint32 length = 0;

    require(CALLED_AS_FORMATTER(fcinfo), "only an external table can call this function");
    require(GetDatabaseEncoding() == PG_UTF8, "the database's encoding is not UTF8");
    data = &formatter->fmt_databuf;
    row.next = (uint8 *)data->data + data->cursor;
    row.end = (uint8 *)data->data + data->len;
    if (row.end - row.next >= 4)
        length = read_length(&row);
    if (4 + (int64)length > data->len - data->cursor) {
        /* The server would buffer 1 GB before it failed. */
        require(length < MaxAllocSize, "a row's length is 1 GB or more");
        require(!formatter->fmt_saw_eof || data->cursor == data->len, "the data ends inside a row");
        FORMATTER_RETURN_NOTIFICATION(fcinfo, FMT_NEED_MORE_DATA);
    }
    row.end = row.next + length;
    /* Advanced first, so that a table with a reject limit skips a row whose input function fails. */
    data->cursor += 4 + (int)length;

    caller_context = MemoryContextSwitchTo(formatter->fmt_perrow_ctx);
    read_values(formatter, &row, values, nulls);
    MemoryContextSwitchTo(caller_context);
    formatter->fmt_tuple = heap_form_tuple(formatter->fmt_tupDesc, values, nulls);
    /* The server takes the tuple from `fmt_tuple`, and ignores the result. */
    PG_RETURN_VOID();
}
