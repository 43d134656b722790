import java.io.IOException;
import java.sql.Connection;
import java.sql.Driver;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.ResultSetMetaData;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.Arrays;
import java.util.Properties;
import java.util.ServiceConfigurationError;
import java.util.ServiceLoader;
import java.util.TimeZone;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Callable;
import java.util.concurrent.LinkedBlockingQueue;

/** One JDBC session. It serves a worker's requests until stdin closes. `Wire` documents the protocol. */
public final class Bridge {
    private final Wire wire = new Wire();
    private final Secrets secrets = new Secrets();
    private volatile Connection connection;
    private volatile Statement activeStatement;
    private Catalog catalog;

    static void main() {
        // UTC has no daylight saving gaps. The java.sql types would shift a time that falls in such a gap.
        TimeZone.setDefault(TimeZone.getTimeZone("UTC"));
        new Bridge().serveRequests();
    }

    private void serveRequests() {
        // Drivers write to stdout and stderr, and their output may include the URL with its password.
        System.setErr(secrets.createRedactingStream(System.err));
        System.setOut(System.err);
        BlockingQueue<String[]> requests = new LinkedBlockingQueue<>();
        new Thread(() -> repeatUntilClosed(() -> requests.add(wire.readRequest())), "requests").start();
        repeatUntilClosed(() -> handleRequest(requests.take()));
    }

    private void repeatUntilClosed(ThrowingRunnable action) {
        try {
            while (true) {
                action.run();
            }
        } catch (Exception closed) {
            Thread cleanupThread = new Thread(() -> {
                tryRun(() -> activeStatement.cancel());
                // PostgreSQL's driver needs cancelQuery to cancel a query that has already returned rows.
                if (activeStatement != null) {
                    tryRun(() -> connection.getClass().getMethod("cancelQuery").invoke(connection));
                }
                tryRun(() -> connection.rollback());
                tryRun(() -> connection.close());
            });
            cleanupThread.start();
            tryRun(() -> cleanupThread.join(1000));
        } finally {
            Runtime.getRuntime().halt(0);
        }
    }

    private void handleRequest(String[] request) throws IOException {
        try {
            switch (request[0]) {
                case "connect" -> connect(request[1], request[2], Arrays.copyOfRange(request, 3, request.length));
                case "tables" -> catalog.sendTableList();
                case "table" -> catalog.sendTableMetadata(request[1], request[2]);
                case "describe" -> executeQuery(request[1], rows -> catalog.sendResultColumns(rows.getMetaData()));
                case "query" -> executeQuery(
                        request[1], rows -> sendRows(rows, Arrays.copyOfRange(request, 2, request.length)));
                case "release" -> tryRun(connection::rollback);
                default -> throw new IllegalArgumentException("unknown request " + request[0]);
            }
            wire.sendDone();
        } catch (Throwable thrown) {
            Failure failure = new Failure(thrown, request[0].equals("connect"));
            wire.sendError(failure.kind, secrets.redact(failure.message));
            // Some databases reject every statement in a failed transaction until it is rolled back.
            tryRun(() -> connection.rollback());
        }
    }

    private void connect(String url, String driverClass, String[] propertyPairs) throws Throwable {
        Properties properties = new Properties();
        for (int i = 0; i < propertyPairs.length; i += 2) {
            properties.setProperty(propertyPairs[i], propertyPairs[i + 1]);
        }
        secrets.collect(url, properties);
        Driver driver = driverClass == null ? findDriverForUrl(url) : loadDriverClass(driverClass);
        connection = driver.connect(url, properties);
        if (connection == null) {
            throw new Failure.NoDriver();
        }
        // Avatica sends a setting to the server only with the next call, so the getter forces that call. If the server
        // rejects the setting, Avatica resends it with every call until it is reverted.
        if (!tryRun(() -> { connection.setReadOnly(true); connection.isReadOnly(); })) {
            tryRun(() -> connection.setReadOnly(false));
        }
        if (!tryRun(() -> { connection.setAutoCommit(false); connection.getAutoCommit(); })) {
            tryRun(() -> connection.setAutoCommit(true));
        }
        catalog = new Catalog(wire, connection);
        catalog.sendServerInfo();
    }

    private static Driver loadDriverClass(String name) throws Exception {
        Class<? extends Driver> driverClass = Class.forName(name).asSubclass(Driver.class);
        Driver registered = DriverManager.drivers().filter(driverClass::isInstance).findFirst().orElse(null);
        return registered != null ? registered : driverClass.getConstructor().newInstance();
    }

    /** Avoids DriverManager, which hides the error of a driver that fails to load and skips the remaining drivers. */
    private static Driver findDriverForUrl(String url) throws Throwable {
        Throwable failure = new Failure.NoDriver();
        var drivers = ServiceLoader.load(Driver.class).iterator();
        for (int failureCount = 0; failureCount < 100; failureCount++) {
            try {
                while (drivers.hasNext()) {
                    Driver driver = drivers.next();
                    if (driver.acceptsURL(url)) {
                        return driver;
                    }
                }
                break;
            } catch (ServiceConfigurationError | LinkageError loadError) {
                failure = loadError;
            }
        }
        throw failure;
    }

    private void executeQuery(String sql, ResultHandler handler) throws SQLException, IOException {
        Statement statement = connection.createStatement();
        activeStatement = statement;
        try {
            Fetch.setInitialSize(statement);
            handler.handle(statement.executeQuery(sql));
        } finally {
            activeStatement = null;
            tryRun(statement::close);
        }
    }

    private void sendRows(ResultSet rows, String[] kinds) throws SQLException, IOException {
        ResultSetMetaData metadata = rows.getMetaData();
        Values[] values = new Values[metadata.getColumnCount()];
        if (kinds.length != 0 && kinds.length != values.length) {
            throw new SQLException("the query now has " + values.length + " columns instead of " + kinds.length);
        }
        Arrays.setAll(values, i -> new Values(kinds.length == 0 ? "text" : kinds[i], rows, i + 1));
        Wire.BatchWriter reply = wire.new BatchWriter(values.length);
        Fetch fetch = new Fetch(rows);
        while (rows.next()) {
            int i = 0;
            try {
                for (; i < values.length; i++) {
                    values[i].copyValue(rows, i + 1, reply.columns[i]);
                }
            } catch (SQLException | RuntimeException cause) {
                String rowDescription = i == 0 ? "" : String.format(
                        " of the row with %s=%.80s", metadata.getColumnLabel(1), reply.columns[0].getLastValue());
                throw new SQLException(
                        "cannot read column \"" + metadata.getColumnLabel(i + 1) + '"' + rowDescription, cause);
            }
            fetch.adjustSize(reply.endRow());
        }
        reply.flush();
    }

    /** Returns the result of `call`, or null if it throws, as it does when the driver does not support the method. */
    static <T> T callOrNull(Callable<T> call) {
        try {
            return call.call();
        } catch (Exception | AbstractMethodError unsupported) {
            return null;
        }
    }

    /** Returns false if `action` throws. A broken connection is reported by the next call that is not optional. */
    static boolean tryRun(ThrowingRunnable action) {
        return callOrNull(() -> { action.run(); return true; }) != null;
    }

    interface ThrowingRunnable {
        void run() throws Exception;
    }

    private interface ResultHandler {
        void handle(ResultSet rows) throws SQLException, IOException;
    }
}
