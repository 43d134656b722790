/* A libFuzzer target that calls the formatter as the scan of an external table with a reject limit does. */
#include "fuzzer.h"

#include <locale.h>

/* The start of a fuzzer input. The rest is the table's data. */
typedef struct {
    uint8 column_count;
    /* If odd, the data is one row and gets its length added, so that most mutations keep the framing valid. */
    uint8 is_single_row;
    /* Used in turn. 0 selects all remaining data. */
    uint8 chunk_sizes[4];
    struct {
        uint8 type;
        uint8 precision;
        uint8 scale;
    } columns[MAX_COLUMNS];
} InputHeader;

enum { DROPPED_OID = 0, DOMAIN_OID = 16384 };

static const struct {
    Oid oid;
    int16 length;
} TYPES[] = {
    {BOOLOID, 1},      {INT2OID, 2},        {INT4OID, 4},     {INT8OID, 8},     {FLOAT4OID, 4}, {FLOAT8OID, 8},
    {DATEOID, 4},      {TIMEOID, 8},        {UUIDOID, 16},    {BYTEAOID, -1},   {TEXTOID, -1},  {VARCHAROID, -1},
    {TIMESTAMPOID, 8}, {TIMESTAMPTZOID, 8}, {BPCHAROID, -1},  {NUMERICOID, -1}, {JSONBOID, -1}, {INTERVALOID, 16},
    {UNKNOWNOID, -2},  {MACADDROID, 6},     {DROPPED_OID, 4}, {DOMAIN_OID, 4},
};

/* Returns a type modifier that the server could store for `type`. */
static int32 choose_modifier(Oid type, int precision, int scale) {
    if (precision == 0)
        return -1;
    if (type == NUMERICOID)
        return (precision << 16 | scale % (precision + 1)) + VARHDRSZ;
    if (type == VARCHAROID || type == BPCHAROID)
        return precision + VARHDRSZ;
    return type == TIMEOID || type == TIMESTAMPOID || type == TIMESTAMPTZOID ? precision % 7 : -1;
}

static void define_columns(FormatterData *formatter, const InputHeader *header) {
    static FmgrInfo input_functions[MAX_COLUMNS];
    static Oid input_parameters[MAX_COLUMNS];
    int column_count = header->column_count % (MAX_COLUMNS + 1);
    TupleDesc columns = calloc(1, sizeof(*columns) + column_count * sizeof(FormData_pg_attribute));

    assert(columns != NULL);
    columns->natts = column_count;
#if PG_VERSION_NUM < 110000
    static Form_pg_attribute pointers[MAX_COLUMNS];

    columns->attrs = pointers;
    for (int index = 0; index < column_count; index++)
        pointers[index] = (Form_pg_attribute)(columns + 1) + index;
#endif
    for (int index = 0; index < column_count; index++) {
        Form_pg_attribute column = TupleDescAttr(columns, index);
        size_t type = header->columns[index].type % lengthof(TYPES);

        column->atttypid = TYPES[type].oid;
        column->attlen = TYPES[type].length;
        column->attbyval = column->attlen > 0 && 8 % column->attlen == 0;
        column->attisdropped = column->atttypid == DROPPED_OID;
        column->atttypmod =
            choose_modifier(column->atttypid, header->columns[index].precision, header->columns[index].scale);
        input_functions[index].fn_strict = column->atttypid != DOMAIN_OID;
    }
    formatter->fmt_tupDesc = columns;
    formatter->fmt_conv_funcs = input_functions;
    formatter->fmt_typioparams = input_parameters;
}

/* Replaces the buffer with one of the exact size of its unread bytes and `chunk`. */
static void append_chunk(StringInfo buffer, const uint8 *chunk, int size) {
    int unread_size = buffer->len - buffer->cursor;
    char *data = malloc(unread_size + size);

    assert(data != NULL);
    if (unread_size > 0)
        memcpy(data, buffer->data + buffer->cursor, unread_size);
    memcpy(data + unread_size, chunk, size);
    free(buffer->data);
    *buffer = (StringInfoData){.data = data, .len = unread_size + size};
}

/* Returns the SQLSTATE of the formatter's error, or 0. */
static int call_formatter(FormatterData *formatter) {
    typeof(*(FunctionCallInfo)NULL) call = {.context = (Node *)formatter};

    reset_row_context();
    CurrentMemoryContext = NULL;
    formatter->fmt_notification = FMT_NONE;
    formatter->fmt_tuple = NULL;
    if (setjmp(server.error_handler) != 0)
        return server.error_code;
    tailrace_read_row(&call);
    assert(CurrentMemoryContext == NULL);
    return 0;
}

static void scan_rows(FormatterData *formatter, const InputHeader *header, const uint8 *data, const uint8 *end) {
    StringInfo buffer = &formatter->fmt_databuf;
    const uint8 *row = data;

    for (size_t chunk_index = 0; data < end; chunk_index++) {
        int size = header->chunk_sizes[chunk_index % lengthof(header->chunk_sizes)];

        if (size == 0 || size > end - data)
            size = (int)(end - data);
        append_chunk(buffer, data, size);
        data += size;
        formatter->fmt_saw_eof = data == end;
        do {
            int error_code = call_formatter(formatter);
            uint32 length;

            if (ERRCODE_TO_CATEGORY(error_code) == ERRCODE_DATA_EXCEPTION) {
                memcpy(&length, row, 4);
                row += 4 + length;
            } else if (error_code != 0) {
                return;
            } else if (formatter->fmt_notification == FMT_NONE) {
                assert(formatter->fmt_tuple != NULL);
                row = assert_valid_row(formatter, row);
            }
            /* The cursor is at a row boundary, so a rejected row is not read again. */
            assert(buffer->cursor <= buffer->len && buffer->len - buffer->cursor == data - row);
        } while (formatter->fmt_notification == FMT_NONE);
    }
    assert(row == end);
}

int LLVMFuzzerInitialize(int *argument_count, char ***arguments) {
    static char row_context;
    const char *locale = setlocale(LC_CTYPE, "C.UTF-8");

    assert(locale != NULL);
    server.row_context = (MemoryContext)&row_context;
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8 *input, size_t size) {
    FormatterData formatter = {.type = T_FormatterData, .fmt_perrow_ctx = server.row_context};
    const InputHeader *header = (const InputHeader *)input;
    uint32 length;
    size_t prefix_size;
    uint8 *data;

    if (size <= sizeof(InputHeader))
        return -1;
    length = size - sizeof(InputHeader);
    prefix_size = header->is_single_row % 2 == 1 ? 4 : 0;
    data = malloc(prefix_size + length);
    assert(data != NULL);
    memcpy(data, &length, prefix_size);
    memcpy(data + prefix_size, input + sizeof(InputHeader), length);

    define_columns(&formatter, header);
    scan_rows(&formatter, header, data, data + prefix_size + length);
    reset_row_context();
    free(formatter.fmt_databuf.data);
    free(formatter.fmt_tupDesc);
    free(data);
    return 0;
}
