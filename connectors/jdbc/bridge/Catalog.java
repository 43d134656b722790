import java.io.IOException;
import java.sql.Connection;
import java.sql.DatabaseMetaData;
import java.sql.ResultSet;
import java.sql.ResultSetMetaData;
import java.sql.SQLException;
import java.sql.SQLFeatureNotSupportedException;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.TreeMap;

/** Sends the driver's metadata about the server, its tables and a query's columns to the worker. */
final class Catalog {
    private static final Set<String> TABLE_TYPES = Set.of("TABLE", "BASE TABLE", "PARTITIONED TABLE");
    private static final Set<String> VIEW_TYPES =
            Set.of("VIEW", "MATERIALIZED VIEW", "MATERIALIZED QUERY TABLE", "FOREIGN TABLE", "EXTERNAL TABLE");
    /** Drivers report the tables in these system schemas as ordinary tables. */
    private static final Set<String> SYSTEM_SCHEMAS =
            Set.of("INFORMATION_SCHEMA", "PG_CATALOG", "SYS", "SYSIBM", "SYSCAT");
    private static final Set<String> ORACLE_SYSTEM_SCHEMAS = Set.of(
            "APPQOSSYS", "AUDSYS", "CTXSYS", "DBSFWUSER", "DBSNMP", "DVF", "DVSYS", "GSMADMIN_INTERNAL", "LBACSYS",
            "MDSYS", "OJVMSYS", "OLAPSYS", "ORDDATA", "ORDSYS", "OUTLN", "SYSTEM", "WMSYS", "XDB");

    private record Column(String name, boolean isNotNull, String comment) {}

    private final Wire wire;
    private final DatabaseMetaData metadata;
    private final String productName;
    private final String catalog;
    private final String currentSchema;

    Catalog(Wire wire, Connection connection) throws SQLException {
        this.wire = wire;
        metadata = connection.getMetaData();
        productName = Objects.toString(metadata.getDatabaseProductName(), "");
        catalog = emptyToNull(Bridge.callOrNull(connection::getCatalog));
        currentSchema = emptyToNull(Bridge.callOrNull(connection::getSchema));
    }

    /** Sends one row: product name, catalog, identifier quote, current schema. */
    void sendServerInfo() throws SQLException, IOException {
        Wire.BatchWriter reply = wire.new BatchWriter(4);
        String quote = Objects.toString(Bridge.callOrNull(metadata::getIdentifierQuoteString), "\"");
        reply.addRow(productName, catalog, quote, currentSchema);
        reply.flush();
    }

    /** Sends one row for each table or view: schema, name, whether it is a table. */
    void sendTableList() throws SQLException, IOException {
        Wire.BatchWriter reply = wire.new BatchWriter(3);
        try (ResultSet rows = metadata.getTables(catalog, null, "%", null)) {
            while (rows.next()) {
                String schema = emptyToNull(rows.getString("TABLE_SCHEM"));
                String name = rows.getString("TABLE_NAME");
                String type = toUpperCase(rows.getString("TABLE_TYPE"));
                boolean isSystem = SYSTEM_SCHEMAS.contains(toUpperCase(schema))
                        || productName.startsWith("Oracle") && ORACLE_SYSTEM_SCHEMAS.contains(toUpperCase(schema));
                if (!isSystem && (TABLE_TYPES.contains(type) || VIEW_TYPES.contains(type))) {
                    reply.addRow(schema, name, formatBoolean(TABLE_TYPES.contains(type)));
                }
            }
        }
        reply.flush();
    }

    /**
     * Sends one row for each column: name, NOT NULL, 1-based position in the primary key, column comment, table
     * comment, whether the table is a view.
     */
    void sendTableMetadata(String requestedSchema, String name) throws SQLException, IOException {
        String schema = requestedSchema == null ? currentSchema : requestedSchema;
        Map<Integer, Column> columns = new TreeMap<>();
        Map<Integer, String> key = new TreeMap<>();
        try (ResultSet rows = metadata.getColumns(catalog, toLikePattern(schema), toLikePattern(name), "%")) {
            // Phoenix adds KEY_SEQ to the standard columns. Its thin driver reports the primary key in no other way.
            Integer keySeqIndex = Bridge.callOrNull(() -> rows.findColumn("KEY_SEQ"));
            while (advanceToTable(rows, schema, name)) {
                String column = rows.getString("COLUMN_NAME");
                boolean isNotNull = rows.getInt("NULLABLE") == DatabaseMetaData.columnNoNulls;
                Column definition = new Column(column, isNotNull, emptyToNull(rows.getString("REMARKS")));
                columns.put(rows.getInt("ORDINAL_POSITION"), definition);
                if (keySeqIndex != null && rows.getInt(keySeqIndex) > 0) {
                    key.put(rows.getInt(keySeqIndex), column);
                }
            }
        }
        if (columns.isEmpty()) {
            return;
        }
        List<String> keyColumns = new ArrayList<>((key.isEmpty() ? readPrimaryKey(schema, name) : key).values());
        String tableComment = null;
        boolean isView = false;
        try (ResultSet rows = metadata.getTables(catalog, toLikePattern(schema), toLikePattern(name), null)) {
            if (advanceToTable(rows, schema, name)) {
                isView = VIEW_TYPES.contains(toUpperCase(rows.getString("TABLE_TYPE")));
                tableComment = emptyToNull(rows.getString("REMARKS"));
            }
        }
        Wire.BatchWriter reply = wire.new BatchWriter(6);
        for (Column column : columns.values()) {
            int keyPosition = keyColumns.indexOf(column.name) + 1;
            reply.addRow(column.name, formatBoolean(column.isNotNull),
                    keyPosition == 0 ? null : String.valueOf(keyPosition),
                    column.comment, tableComment, formatBoolean(isView));
        }
        reply.flush();
    }

    private Map<Integer, String> readPrimaryKey(String schema, String name) throws SQLException {
        Map<Integer, String> columnsByPosition = new TreeMap<>();
        try (ResultSet rows = metadata.getPrimaryKeys(catalog, schema, name)) {
            while (advanceToTable(rows, schema, name)) {
                String column = rows.getString("COLUMN_NAME");
                columnsByPosition.put(rows.getInt("KEY_SEQ"), column);
            }
        } catch (SQLFeatureNotSupportedException unsupported) {
            return Map.of();
        }
        return columnsByPosition;
    }

    /** Sends one row for each result column: label, JDBC type, type name, precision, scale, whether it is signed. */
    void sendResultColumns(ResultSetMetaData result) throws SQLException, IOException {
        Wire.BatchWriter reply = wire.new BatchWriter(6);
        for (int i = 1; i <= result.getColumnCount(); i++) {
            int column = i;
            boolean isSigned = !Boolean.FALSE.equals(Bridge.callOrNull(() -> result.isSigned(column)));
            reply.addRow(result.getColumnLabel(i), String.valueOf(result.getColumnType(i)),
                    Objects.toString(result.getColumnTypeName(i), ""), String.valueOf(result.getPrecision(i)),
                    String.valueOf(result.getScale(i)), formatBoolean(isSigned));
        }
        reply.flush();
    }

    /**
     * Drivers escape LIKE patterns differently, so this replaces each special character in `name` with `_`. The pattern
     * can match other names too, which `advanceToTable` skips.
     */
    private static String toLikePattern(String name) {
        return name == null ? null : name.replaceAll("[%\\\\\\[\\]*?']", "_");
    }

    private static boolean advanceToTable(ResultSet rows, String schema, String name) throws SQLException {
        while (rows.next()) {
            String rowSchema = emptyToNull(rows.getString("TABLE_SCHEM"));
            if (Objects.equals(rowSchema, schema) && name.equals(rows.getString("TABLE_NAME"))) {
                return true;
            }
        }
        return false;
    }

    private static String emptyToNull(String text) {
        return text == null || text.isEmpty() ? null : text;
    }

    private static String toUpperCase(String text) {
        return text == null ? "" : text.trim().toUpperCase(Locale.ROOT);
    }

    private static String formatBoolean(boolean value) {
        return value ? "t" : "f";
    }
}
