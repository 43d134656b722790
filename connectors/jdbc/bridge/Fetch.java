import java.sql.ResultSet;
import java.sql.ResultSetMetaData;
import java.sql.SQLException;
import java.sql.Statement;
import java.sql.Types;

/** Adjusts the driver's fetch size to about TARGET_BYTES, based on the size of the rows read so far. */
final class Fetch {
    private static final Integer CONFIGURED_SIZE = Integer.getInteger("tailrace.fetch_rows");
    private static final int INITIAL_SIZE = 8;
    private static final int MAX_SIZE = 4096;
    private static final long TARGET_BYTES = 4 << 20;

    private final ResultSet rows;
    private boolean isAdaptive;
    private boolean hasUnboundedColumn;
    private int fetchSize = INITIAL_SIZE;
    private long totalRowCount;
    private long recentRowCount;
    private long recentBytes;

    static void setInitialSize(Statement statement) {
        String statementClass = statement.getClass().getName();
        if (CONFIGURED_SIZE != null) {
            Bridge.tryRun(() -> statement.setFetchSize(CONFIGURED_SIZE));
        } else if (statementClass.startsWith("com.mysql.")) {
            // Integer.MIN_VALUE makes MySQL's driver stream rows. With any other size it buffers the whole result.
            Bridge.tryRun(() -> statement.setFetchSize(Integer.MIN_VALUE));
        } else if (!statementClass.contains(".avatica.")) {
            // Avatica ignores later changes of the fetch size, so it keeps its own default.
            Bridge.tryRun(() -> statement.setFetchSize(INITIAL_SIZE));
        }
    }

    Fetch(ResultSet rows) throws SQLException {
        this.rows = rows;
        isAdaptive = CONFIGURED_SIZE == null && !rows.getClass().getName().startsWith("com.mysql.");
        ResultSetMetaData metadata = rows.getMetaData();
        for (int i = 1; i <= metadata.getColumnCount(); i++) {
            int width = metadata.getColumnDisplaySize(i);
            hasUnboundedColumn |= width <= 0 || width > 32_000 || metadata.getColumnType(i) == Types.ARRAY;
        }
    }

    void adjustSize(long rowBytes) {
        recentRowCount++;
        recentBytes += rowBytes;
        if (!isAdaptive || recentRowCount < fetchSize && recentBytes < TARGET_BYTES) {
            return;
        }
        totalRowCount += recentRowCount;
        // In a column of unbounded length, small values do not predict the next ones, so the limit grows slowly.
        long sizeLimit = Math.min(MAX_SIZE, hasUnboundedColumn ? Math.max(100, totalRowCount / 100) : fetchSize * 8L);
        int nextSize = Math.clamp(TARGET_BYTES * recentRowCount / recentBytes, 1, (int) sizeLimit);
        isAdaptive = nextSize == fetchSize || Bridge.tryRun(() -> rows.setFetchSize(nextSize));
        fetchSize = nextSize;
        recentRowCount = 0;
        recentBytes = 0;
    }
}
