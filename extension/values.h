#ifndef TAILRACE_VALUES_H
#define TAILRACE_VALUES_H

#include "catalog/pg_attribute.h"

extern bool tailrace_is_valid_fixed(Form_pg_attribute column, int64 value);
extern bool tailrace_is_valid_varlena(Form_pg_attribute column, const uint8 *bytes, uint32 length);
extern int64 tailrace_count_characters(const uint8 *bytes, uint32 length);

#endif
