import io.debezium.embedded.Connect;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.DebeziumEngine.RecordCommitter;
import io.debezium.engine.RecordChangeEvent;
import io.debezium.engine.format.ChangeEventFormat;
import io.debezium.time.MicroTimestamp;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.time.LocalDateTime;
import java.time.ZoneOffset;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.stream.Collectors;
import org.apache.kafka.connect.data.Field;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.source.SourceRecord;
import org.postgresql.PGConnection;

/**
 * Debezium's embedded engine with a batching writer. Takes a properties file, and exits once it has committed
 * {@code loader.change.count} changes.
 *
 * <p>Records are not serialized, and no broker is involved. Each batch is compacted by key, copied into staging tables,
 * and applied with DELETE and INSERT in one transaction, while the engine reads the next batch. A batch may split a
 * source transaction. Keys must have one column; TRUNCATE and unchanged TOAST values are not supported.
 */
public final class DebeziumLoader implements DebeziumEngine.ChangeConsumer<RecordChangeEvent<SourceRecord>> {
    /** {@code rows} has the newest row of each key, or null for a deleted key. */
    private record TableBatch(String table, String key, Schema rowSchema, Map<Object, Struct> rows) {}

    private final Connection target;
    private final String schema;
    private final long expectedChangeCount;
    private final int batchSize;
    private final ExecutorService writer = Executors.newSingleThreadExecutor();
    private final Set<String> stagingTables = new HashSet<>();
    private final CompletableFuture<Void> completion = new CompletableFuture<>();

    private Map<String, TableBatch> batchesByTopic = new HashMap<>();
    /** Yields the last event of the batch that the writer has committed. */
    private CompletableFuture<RecordChangeEvent<SourceRecord>> pendingWrite = CompletableFuture.completedFuture(null);
    private long changeCount;
    private long firstChangeMillis;

    private DebeziumLoader(Properties properties) throws SQLException {
        schema = properties.getProperty("loader.schema");
        expectedChangeCount = Long.parseLong(properties.getProperty("loader.change.count"));
        batchSize = Integer.parseInt(properties.getProperty("loader.batch.size"));
        target = DriverManager.getConnection(properties.getProperty("loader.url"));
        execute("set work_mem = '256MB'");
        target.setAutoCommit(false);
    }

    public static void main(String[] arguments) {
        int status = 0;
        try {
            var properties = new Properties();
            try (var reader = Files.newBufferedReader(Path.of(arguments[0]))) {
                properties.load(reader);
            }
            new DebeziumLoader(properties).runEngine(properties);
        } catch (Exception error) {
            error.printStackTrace();
            status = 1;
        }
        // Skips the engine's shutdown, which is no part of the load.
        System.exit(status);
    }

    private void runEngine(Properties properties) {
        var engine = DebeziumEngine.create(ChangeEventFormat.of(Connect.class))
                .using(properties)
                .using((isSuccess, message, error) -> completion.completeExceptionally(new IOException(message, error)))
                .notifying(this)
                .build();
        Thread.ofPlatform().start(engine);
        completion.join();
        long startupMillis = firstChangeMillis - ManagementFactory.getRuntimeMXBean().getStartTime();
        long loadMillis = System.currentTimeMillis() - firstChangeMillis;
        System.out.println("start-up seconds: " + startupMillis / 1000.0);
        System.out.println("Rows a second, once started: " + changeCount * 1000.0 / loadMillis);
    }

    @Override
    public void handleBatch(
            List<RecordChangeEvent<SourceRecord>> events, RecordCommitter<RecordChangeEvent<SourceRecord>> committer)
            throws InterruptedException {
        for (var event : events) {
            if (!addChange(event.record())) {
                continue;
            }
            if (++changeCount == 1) {
                firstChangeMillis = System.currentTimeMillis();
            }
            if (changeCount % batchSize == 0 || changeCount == expectedChangeCount) {
                waitForWrite(committer);
                var batches = batchesByTopic;
                batchesByTopic = new HashMap<>();
                pendingWrite = CompletableFuture.runAsync(() -> writeBatches(batches.values()), writer)
                        .thenApply(_ -> event);
            }
            if (changeCount == expectedChangeCount) {
                waitForWrite(committer);
                completion.complete(null);
            }
        }
    }

    /** Returns false if {@code record} is not a row change, such as a logical decoding message. */
    private boolean addChange(SourceRecord record) {
        if (!(record.value() instanceof Struct envelope) || envelope.schema().field("after") == null) {
            return false;
        }
        var key = (Struct) record.key();
        Field keyField = key.schema().fields().getFirst();
        var batch = batchesByTopic.computeIfAbsent(record.topic(), topic -> new TableBatch(
                topic.substring(topic.lastIndexOf('.') + 1),
                keyField.name(),
                envelope.schema().field("after").schema(),
                new LinkedHashMap<>()));
        batch.rows().put(key.get(keyField), envelope.getStruct("after"));
        return true;
    }

    private void waitForWrite(RecordCommitter<RecordChangeEvent<SourceRecord>> committer) throws InterruptedException {
        var lastEvent = pendingWrite.join();
        if (lastEvent != null) {
            committer.markProcessed(lastEvent);
            committer.markBatchFinished();
        }
    }

    private void writeBatches(Iterable<TableBatch> batches) {
        try {
            for (var batch : batches) {
                writeTable(batch);
            }
            target.commit();
        } catch (SQLException | IOException error) {
            throw new IllegalStateException("cannot write a batch to schema " + schema, error);
        }
    }

    private void writeTable(TableBatch batch) throws SQLException, IOException {
        String table = schema + "." + batch.table();
        String staging = "staging_" + batch.table();
        if (stagingTables.add(staging)) {
            // In Greenplum, LIKE also copies the distribution key, so the statements below move no rows.
            execute("create temporary table %s (like %s, is_deleted boolean)".formatted(staging, table));
        }
        var input = new ByteArrayInputStream(formatRows(batch).getBytes(StandardCharsets.UTF_8));
        target.unwrap(PGConnection.class).getCopyAPI().copyIn("copy " + staging + " from stdin", input);
        String columns = batch.rowSchema().fields().stream().map(Field::name).collect(Collectors.joining(", "));
        execute("""
                delete from %1$s t using %2$s s where t.%3$s = s.%3$s;
                insert into %1$s select %4$s from %2$s where not is_deleted;
                truncate %2$s
                """.formatted(table, staging, batch.key(), columns));
    }

    /** Returns the rows in COPY's text format. */
    private static String formatRows(TableBatch batch) {
        var text = new StringBuilder(batch.rows().size() * 128);
        batch.rows().forEach((key, row) -> {
            for (Field field : batch.rowSchema().fields()) {
                appendValue(text, field, row != null ? row.get(field) : field.name().equals(batch.key()) ? key : null);
                text.append('\t');
            }
            text.append(row == null ? "t\n" : "f\n");
        });
        return text.toString();
    }

    private static void appendValue(StringBuilder text, Field field, Object value) {
        switch (value) {
            case null -> text.append("\\N");
            case Integer number -> text.append(number.intValue());
            case Long micros when MicroTimestamp.SCHEMA_NAME.equals(field.schema().name()) ->
                text.append(LocalDateTime.ofEpochSecond(
                        Math.floorDiv(micros, 1_000_000), Math.floorMod(micros, 1_000_000) * 1000, ZoneOffset.UTC));
            case Long number -> text.append(number.longValue());
            case String string ->
                text.append(string.replace("\\", "\\\\").replace("\t", "\\t").replace("\n", "\\n").replace("\r", "\\r"));
            default -> throw new IllegalArgumentException("column " + field.name() + " has an unsupported type");
        }
    }

    private void execute(String sql) throws SQLException {
        try (var statement = target.createStatement()) {
            statement.execute(sql);
        }
    }
}
