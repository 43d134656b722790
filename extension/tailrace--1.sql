\echo Use "CREATE EXTENSION tailrace" to load this file. \quit

-- The server accepts only a STABLE formatter.
CREATE FUNCTION tailrace_read_row() RETURNS record AS 'MODULE_PATHNAME' LANGUAGE C STABLE;

-- VOLATILE, so that each segment answers for its own copy of the library.
CREATE FUNCTION tailrace_get_format_version() RETURNS integer AS 'MODULE_PATHNAME' LANGUAGE C VOLATILE;
