import java.lang.reflect.Array;
import java.math.BigDecimal;
import java.sql.ResultSet;
import java.sql.ResultSetMetaData;
import java.sql.SQLDataException;
import java.sql.SQLException;
import java.sql.Timestamp;
import java.sql.Types;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.LocalTime;
import java.time.OffsetDateTime;
import java.time.OffsetTime;
import java.time.ZoneOffset;
import java.util.Calendar;
import java.util.Date;
import java.util.GregorianCalendar;
import java.util.Locale;
import java.util.TimeZone;

/** Writes the values of one result column in PostgreSQL's text format. */
final class Values {
    private enum Kind {
        TEXT(null), INTEGER(null), NUMERIC(null), REAL(null), DOUBLE(null), BOOLEAN(null), BYTEA(null), UUID(null),
        /** A timestamp that is read as a decimal number of milliseconds since 1970. */
        MILLIS(null),
        /** SQL Server's datetimeoffset, read as a string: otherwise drivers before 12.10 shift values before 1582. */
        DATETIMEOFFSET(null),
        DATE(LocalDate.class), TIME(LocalTime.class), TIMETZ(OffsetTime.class),
        TIMESTAMP(LocalDateTime.class), TIMESTAMPTZ(OffsetDateTime.class);

        final Class<?> javaTime;

        Kind(Class<?> javaTime) {
            this.javaTime = javaTime;
        }
    }

    private static final GregorianCalendar JULIAN_THEN_GREGORIAN = new GregorianCalendar(TimeZone.getTimeZone("UTC"));
    private static final GregorianCalendar GREGORIAN = new GregorianCalendar(TimeZone.getTimeZone("UTC"));
    /** The Gregorian cutover plus ten days, because a driver shifts the ten dates that the cutover skipped forward. */
    private static final long CUTOVER_MILLIS =
            JULIAN_THEN_GREGORIAN.getGregorianChange().getTime() + 10 * 86_400_000L;

    static {
        GREGORIAN.setGregorianChange(new Date(Long.MIN_VALUE));
    }

    private final Kind kind;
    private final boolean isArray;
    private final boolean readsUtf8Bytes;
    private boolean lacksJavaTime;

    Values(String kindName, ResultSet rows, int index) {
        Kind requestedKind = Kind.valueOf(kindName.replace("[]", "").toUpperCase(Locale.ROOT));
        boolean isPostgres = rows.getClass().getName().startsWith("org.postgresql.");
        // PostgreSQL's driver returns the server's text. Only that text preserves infinities, 24:00 and array bounds.
        boolean readsAsText = isPostgres
                && (kindName.endsWith("[]") || requestedKind == Kind.NUMERIC || requestedKind.javaTime != null);
        isArray = kindName.endsWith("[]") && !readsAsText;
        kind = readsAsText ? Kind.TEXT : requestedKind;
        readsUtf8Bytes = isPostgres && (kind == Kind.TEXT || kind == Kind.INTEGER) && hasTextAsBytes(rows, index);
    }

    /** In PostgreSQL's driver, getBytes returns a value's text, unless the value is a bytea or was sent in binary. */
    private static boolean hasTextAsBytes(ResultSet rows, int index) {
        return Boolean.TRUE.equals(Bridge.callOrNull(() -> {
            ResultSetMetaData metadata = rows.getMetaData();
            Object format = metadata.getClass().getMethod("getFormat", int.class).invoke(metadata, index);
            return format.equals(0) && metadata.getColumnType(index) != Types.BINARY;
        }));
    }

    void copyValue(ResultSet row, int index, Wire.Column out) throws SQLException {
        if (readsUtf8Bytes) {
            byte[] text = row.getBytes(index);
            (text == null ? out : out.appendUtf8(text)).endValue(text != null);
            return;
        }
        Object value = isArray ? readArray(row, index) : readValue(row, index);
        if (value != null) {
            writeValue(value, out);
        }
        out.endValue(value != null);
    }

    private Object readValue(ResultSet row, int index) throws SQLException {
        return switch (kind) {
            case TEXT -> {
                String text = row.getString(index);
                // For vendor-specific types, some drivers return null from getString although the value is not NULL.
                yield text != null || row.wasNull() ? text : row.getObject(index);
            }
            case INTEGER -> nullIfWasNull(row.getLong(index), row);
            case NUMERIC -> readNumeric(row, index);
            case REAL -> nullIfWasNull(row.getFloat(index), row);
            case DOUBLE -> nullIfWasNull(row.getDouble(index), row);
            case BOOLEAN -> nullIfWasNull(row.getBoolean(index), row);
            case BYTEA -> row.getBytes(index);
            case UUID -> row.getString(index) instanceof String uuid ? uuid.toLowerCase(Locale.ROOT) : null;
            case MILLIS -> convertEpochMillis(row.getBigDecimal(index));
            case DATETIMEOFFSET -> row.getString(index) instanceof String time
                    ? OffsetDateTime.parse(time.replaceFirst(" ", "T").replace(" ", ""))
                    : null;
            case DATE, TIME, TIMETZ, TIMESTAMP, TIMESTAMPTZ -> readTime(row, index);
        };
    }

    private static Object nullIfWasNull(Object value, ResultSet row) throws SQLException {
        return row.wasNull() ? null : value;
    }

    private static Object readNumeric(ResultSet row, int index) throws SQLException {
        try {
            return row.getBigDecimal(index);
        } catch (SQLException | NumberFormatException error) {
            String text = row.getString(index);
            if (text != null && text.matches("NaN|-?Infinity")) {
                return text;
            }
            throw error;
        }
    }

    private static LocalDateTime convertEpochMillis(BigDecimal millis) {
        if (millis == null) {
            return null;
        }
        BigDecimal[] parts = millis.divideAndRemainder(BigDecimal.valueOf(1000));
        return LocalDateTime.ofEpochSecond(parts[0].longValueExact(), 0, ZoneOffset.UTC)
                .plusNanos(parts[1].movePointRight(6).longValueExact());
    }

    private Object readTime(ResultSet row, int index) throws SQLException {
        if (!lacksJavaTime) {
            try {
                Object value = row.getObject(index, kind.javaTime);
                if (value == null || kind.javaTime.isInstance(value)) {
                    return value;
                }
            } catch (SQLException | RuntimeException | AbstractMethodError error) {
                // Fall back to the java.sql getters. If the value itself is invalid, they fail too.
            }
            lacksJavaTime = true;
        }
        Date value = readSqlTime(row, index, JULIAN_THEN_GREGORIAN);
        if (value != null && value.getTime() < CUTOVER_MILLIS) {
            // If the driver uses the Calendar argument, the proleptic calendar gives the database's own date.
            Date proleptic = readSqlTime(row, index, GREGORIAN);
            if (proleptic.getTime() != value.getTime()) {
                return convertToKind(toUtcDateTime(proleptic));
            }
        }
        return value;
    }

    private Date readSqlTime(ResultSet row, int index, Calendar calendar) throws SQLException {
        return switch (kind) {
            case DATE -> row.getDate(index, calendar);
            case TIME -> row.getTime(index, calendar);
            // java.sql.Time cannot represent a time zone.
            case TIMETZ -> throw new SQLDataException(
                    "the driver cannot give a time with its zone; cast it to text in `query`");
            default -> row.getTimestamp(index, calendar);
        };
    }

    private Object readArray(ResultSet row, int index) throws SQLException {
        java.sql.Array array = row.getArray(index);
        if (array == null) {
            return null;
        }
        if (kind.javaTime != null && array.getClass().getName().contains(".avatica.")) {
            throw new SQLDataException("this driver garbles the times in an array; select its elements in `query`");
        }
        Object elements = array.getArray();
        // The array's ResultSet returns java.time values, if the driver supports them.
        if (kind.javaTime != null && array.getBaseType() != Types.ARRAY && !lacksJavaTime) {
            Object[] times = new Object[Array.getLength(elements)];
            try (ResultSet rows = array.getResultSet()) {
                for (int i = 0; rows.next(); i++) {
                    times[i] = kind.javaTime.cast(rows.getObject(2, kind.javaTime));
                }
                elements = times;
            } catch (SQLException | RuntimeException | AbstractMethodError error) {
                lacksJavaTime = true;
            }
        }
        return formatArray(elements);
    }

    private String formatArray(Object elements) throws SQLException {
        StringBuilder text = new StringBuilder("{");
        Wire.Column elementBuffer = new Wire.Column();
        for (int i = 0; i < Array.getLength(elements); i++) {
            Object element = Array.get(elements, i);
            text.append(i == 0 ? "" : ",");
            if (element == null) {
                text.append("NULL");
            } else if (element instanceof java.sql.Array nested) {
                text.append(formatArray(nested.getArray()));
            } else if (element.getClass().isArray() && !(element instanceof byte[])) {
                text.append(formatArray(element));
            } else {
                writeValue(element, elementBuffer);
                elementBuffer.endValue(true);
                text.append(quoteElement(elementBuffer.getLastValue()));
            }
        }
        return text.append('}').toString();
    }

    private static String quoteElement(String text) {
        boolean isPlain = !text.isEmpty() && !text.equalsIgnoreCase("NULL")
                && text.chars().noneMatch(c -> "{},\"\\ \t\n\r\f\013".indexOf(c) >= 0);
        return isPlain ? text : '"' + text.replace("\\", "\\\\").replace("\"", "\\\"") + '"';
    }

    private void writeValue(Object value, Wire.Column out) throws SQLException {
        switch (value) {
            case String text -> out.appendText(text);
            case Long number -> out.appendNumber(number, 1);
            case BigDecimal number -> out.appendText(number.toPlainString());
            case LocalDate date -> {
                writeDate(date, out);
                writeEra(date, out);
            }
            case LocalDateTime time -> writeTimestamp(time, "", out);
            case OffsetDateTime time ->
                    writeTimestamp(LocalDateTime.ofInstant(time.toInstant(), ZoneOffset.UTC), "+00", out);
            case LocalTime time -> writeTime(time, out);
            case OffsetTime time -> {
                writeTime(time.toLocalTime(), out);
                out.appendText(time.getOffset().getId().replace("Z", "+00").replaceFirst(":00$", ""));
            }
            case Date time when kind.javaTime != null -> writeValue(convertToKind(toCalendarDateTime(time)), out);
            case Double number when kind == Kind.REAL -> writeValue(number.floatValue(), out);
            case Boolean flag -> out.appendAscii(flag ? 't' : 'f');
            case byte[] bytes -> out.appendAscii('\\').appendAscii('x').appendHex(bytes);
            case java.sql.Clob text -> out.appendText(text.getSubString(1, Math.toIntExact(text.length())));
            case java.sql.Blob bytes -> writeValue(bytes.getBytes(1, Math.toIntExact(bytes.length())), out);
            default -> out.appendText(formatObject(value));
        }
    }

    /** Rejects a value with the default Object.toString, such as an Oracle object, which gives only class and hash. */
    private static String formatObject(Object value) throws SQLException {
        String text = value.toString();
        if (text.startsWith(value.getClass().getName() + "@")) {
            throw new SQLDataException("the driver has no text for it; convert it in `select`");
        }
        return text;
    }

    private static LocalDateTime toUtcDateTime(Date value) {
        long millis = value.getTime();
        int nanos = (value instanceof Timestamp timestamp ? timestamp : new Timestamp(millis)).getNanos();
        return LocalDateTime.ofEpochSecond(Math.floorDiv(millis, 1000), nanos, ZoneOffset.UTC);
    }

    /** Keeps the year, month and day of `value`. The java.sql types use the Julian calendar before October 1582. */
    private static LocalDateTime toCalendarDateTime(Date value) {
        LocalDateTime time = toUtcDateTime(value);
        if (value.getTime() >= CUTOVER_MILLIS) {
            return time;
        }
        Calendar calendar = JULIAN_THEN_GREGORIAN;
        calendar.setTime(value);
        int yearOfEra = calendar.get(Calendar.YEAR);
        int year = calendar.get(Calendar.ERA) == GregorianCalendar.AD ? yearOfEra : 1 - yearOfEra;
        return LocalDate.of(year, calendar.get(Calendar.MONTH) + 1, calendar.get(Calendar.DATE))
                .atTime(time.toLocalTime());
    }

    private Object convertToKind(LocalDateTime time) {
        return switch (kind) {
            case DATE -> time.toLocalDate();
            case TIME -> time.toLocalTime();
            case TIMESTAMP -> time;
            default -> time.atOffset(ZoneOffset.UTC);
        };
    }

    private static void writeTimestamp(LocalDateTime time, String zone, Wire.Column out) throws SQLException {
        writeDate(time.toLocalDate(), out);
        writeTime(time.toLocalTime(), out.appendAscii(' '));
        writeEra(time.toLocalDate(), out.appendText(zone));
    }

    private static void writeDate(LocalDate date, Wire.Column out) {
        out.appendNumber(date.getYear() > 0 ? date.getYear() : 1 - date.getYear(), 4);
        out.appendAscii('-').appendNumber(date.getMonthValue(), 2);
        out.appendAscii('-').appendNumber(date.getDayOfMonth(), 2);
    }

    private static void writeEra(LocalDate date, Wire.Column out) throws SQLException {
        if (date.getYear() <= 0) {
            out.appendText(" BC");
        }
    }

    private static void writeTime(LocalTime time, Wire.Column out) {
        out.appendNumber(time.getHour(), 2);
        out.appendAscii(':').appendNumber(time.getMinute(), 2);
        out.appendAscii(':').appendNumber(time.getSecond(), 2);
        int fraction = time.getNano();
        if (fraction != 0) {
            int digitCount = 9;
            for (; fraction % 10 == 0; fraction /= 10) {
                digitCount--;
            }
            out.appendAscii('.').appendNumber(fraction, digitCount);
        }
    }
}
