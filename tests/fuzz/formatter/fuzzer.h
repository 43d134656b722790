#ifndef TAILRACE_FUZZER_H
#define TAILRACE_FUZZER_H

#include "postgres.h"

#include <assert.h>
#include <setjmp.h>

#include "access/formatter.h"
#include "access/htup_details.h"
#include "catalog/pg_type.h"
#include "fmgr.h"

#define MAX_COLUMNS 4

/* What the stubs of the server's functions share with the scan. */
typedef struct {
    jmp_buf error_handler;
    int error_code;
    MemoryContext row_context;
    /* The arguments of the last heap_form_tuple(). */
    Datum values[MAX_COLUMNS];
    bool nulls[MAX_COLUMNS];
} ServerState;

extern ServerState server;

extern Datum tailrace_read_row(PG_FUNCTION_ARGS);
extern void reset_row_context(void);
extern const uint8 *assert_valid_row(const FormatterData *formatter, const uint8 *row);

#endif
