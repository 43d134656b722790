/* Stubs of the server functions that the extension calls. */
#include "fuzzer.h"

ServerState server;
MemoryContext CurrentMemoryContext;

static void *allocations[MAX_COLUMNS];
static int allocation_count;

/* Each allocation has its exact size, so that AddressSanitizer detects an overrun of one byte. */
void *palloc(Size size) {
    assert(CurrentMemoryContext == server.row_context && allocation_count < MAX_COLUMNS);
    allocations[allocation_count] = malloc(size);
    return allocations[allocation_count++];
}

void reset_row_context(void) {
    while (allocation_count > 0)
        free(allocations[--allocation_count]);
}

#if PG_VERSION_NUM >= 130000
bool errstart(int level, const char *domain) { return true; }
bool errstart_cold(int level, const char *domain) { return true; }
void errcode(int code) { server.error_code = code; }
void errmsg(const char *format, ...) {}
void errfinish(const char *file, int line, const char *function) { longjmp(server.error_handler, 1); }
#else
bool errstart(int level, const char *file, int line, const char *function, const char *domain) { return true; }
int errcode(int code) { return server.error_code = code; }
int errmsg(const char *format, ...) { return 0; }
void errfinish(int unused, ...) { longjmp(server.error_handler, 1); }
#endif

int GetDatabaseEncoding(void) { return PG_UTF8; }

/* Supports only characters of 3 and 4 bytes, since the extension validates the shorter ones itself. */
bool pg_utf8_islegal(const unsigned char *bytes, int length) {
    uint32 code_point = bytes[0] & 0x0F;

    assert(bytes[0] >= 0xE0 && length == (bytes[0] < 0xF0 ? 3 : 4));
    for (int index = 1; index < length; index++) {
        if (bytes[index] >> 6 != 2)
            return false;
        code_point = code_point << 6 | (bytes[index] & 0x3F);
    }
    if (length == 3)
        return code_point >= 0x800 && (code_point < 0xD800 || code_point > 0xDFFF);
    return code_point >= 0x10000 && code_point <= 0x10FFFF;
}

/* Returns `text` itself, or raises a data error if its first byte is odd. */
Datum InputFunctionCall(FmgrInfo *function, char *text, Oid parameter, int32 modifier) {
    assert(CurrentMemoryContext == server.row_context);
    if (text != NULL && (text[0] & 1) != 0)
        ereport(ERROR, (errcode(ERRCODE_INVALID_TEXT_REPRESENTATION)));
    return PointerGetDatum(text);
}

HeapTuple heaptuple_form_to(TupleDesc columns, Datum *values, bool *nulls, HeapTuple destination, uint32 *length) {
    static HeapTupleData tuple;

    /* The server resets the row context before it uses the tuple. */
    assert(CurrentMemoryContext != server.row_context);
    memcpy(server.values, values, columns->natts * sizeof(Datum));
    memcpy(server.nulls, nulls, columns->natts * sizeof(bool));
    return &tuple;
}
