# Builds with the server's own compiler and C dialect: Greenplum 6's headers define `bool`, which C23 reserves.
EXTENSION = tailrace
MODULE_big = tailrace
OBJS = formatter.o values.o
DATA = $(wildcard tailrace--*.sql)

PG_CONFIG ?= pg_config
PGXS := $(shell $(PG_CONFIG) --pgxs)
include $(PGXS)

$(OBJS): values.h
