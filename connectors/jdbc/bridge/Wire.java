import java.io.BufferedInputStream;
import java.io.BufferedOutputStream;
import java.io.DataInputStream;
import java.io.FileDescriptor;
import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.sql.SQLDataException;
import java.util.Arrays;

/**
 * The protocol on stdin and stdout. Integers are 32-bit little-endian. A string is its length in bytes (-1 for null),
 * followed by its UTF-8 bytes. A request is a count, followed by that many strings. A reply is any number of 'B'
 * (batch) frames, followed by 'Z' (success) or 'E' (error):
 *
 * <pre>
 * 'B' rows columns, then for each column Arrow's Utf8 buffers: validity bits, rows + 1 offsets, data
 * 'Z'
 * 'E' kind message
 * </pre>
 */
final class Wire {
    private static final int BATCH_BYTES = 256 << 10;

    private final DataInputStream in =
            new DataInputStream(new BufferedInputStream(new FileInputStream(FileDescriptor.in)));
    private final OutputStream out = new BufferedOutputStream(new FileOutputStream(FileDescriptor.out), 64 << 10);

    String[] readRequest() throws IOException {
        String[] request = new String[Integer.reverseBytes(in.readInt())];
        for (int i = 0; i < request.length; i++) {
            int length = Integer.reverseBytes(in.readInt());
            if (length >= 0) {
                byte[] bytes = new byte[length];
                in.readFully(bytes);
                request[i] = new String(bytes, StandardCharsets.UTF_8);
            }
        }
        return request;
    }

    void sendDone() throws IOException {
        out.write('Z');
        out.flush();
    }

    void sendError(String kind, String message) throws IOException {
        out.write('E');
        for (String text : new String[] {kind, message}) {
            byte[] bytes = text.getBytes(StandardCharsets.UTF_8);
            writeInt(bytes.length);
            out.write(bytes);
        }
        out.flush();
    }

    private void writeInt(int value) throws IOException {
        for (int shift = 0; shift < 32; shift += 8) {
            out.write(value >>> shift);
        }
    }

    /** Buffers the rows of one reply, and sends them in batches of about BATCH_BYTES. */
    final class BatchWriter {
        final Column[] columns;
        private int rowCount;
        private long batchBytes;

        BatchWriter(int columnCount) {
            columns = new Column[columnCount];
            Arrays.setAll(columns, i -> new Column());
        }

        void addRow(String... row) throws IOException, SQLDataException {
            for (int i = 0; i < row.length; i++) {
                if (row[i] != null) {
                    columns[i].appendText(row[i]);
                }
                columns[i].endValue(row[i] != null);
            }
            endRow();
        }

        /** Call this after ending one value in each column. Returns the row's size in bytes. */
        long endRow() throws IOException {
            long previousBytes = batchBytes;
            rowCount++;
            batchBytes = 4L * rowCount * columns.length;
            for (Column column : columns) {
                batchBytes += column.size;
            }
            long rowBytes = batchBytes - previousBytes;
            if (batchBytes >= BATCH_BYTES) {
                flush();
            }
            return rowBytes;
        }

        void flush() throws IOException {
            if (rowCount == 0) {
                return;
            }
            out.write('B');
            writeInt(rowCount);
            writeInt(columns.length);
            for (Column column : columns) {
                column.writeBuffers(out);
            }
            out.flush();
            rowCount = 0;
            batchBytes = 0;
        }
    }

    /** One column of a batch. The append methods build a value, and `endValue` completes it. */
    static final class Column {
        private static final byte[] HEX_DIGITS = "0123456789abcdef".getBytes(StandardCharsets.US_ASCII);

        private byte[] validity = new byte[8];
        private int[] offsets = new int[65];
        private byte[] data = new byte[256];
        private int rowCount;
        private int size;

        void endValue(boolean isValid) {
            if (rowCount == validity.length * 8) {
                validity = Arrays.copyOf(validity, validity.length * 2);
                offsets = Arrays.copyOf(offsets, validity.length * 8 + 1);
            }
            if (isValid) {
                validity[rowCount >> 3] |= 1 << (rowCount & 7);
            }
            offsets[++rowCount] = size;
        }

        /** Returns the most recently completed value. */
        String getLastValue() {
            int start = offsets[rowCount - 1];
            return new String(data, start, offsets[rowCount] - start, StandardCharsets.UTF_8);
        }

        Column appendAscii(char c) {
            reserve(1);
            data[size++] = (byte) c;
            return this;
        }

        /** Throws if `text` has an unpaired surrogate, which Java's encoder would replace with '?'. */
        Column appendText(String text) throws SQLDataException {
            byte[] bytes = text.getBytes(StandardCharsets.UTF_8);
            if (contains(bytes, '?')) {
                checkSurrogatePairs(text);
            }
            return appendUtf8(bytes);
        }

        Column appendUtf8(byte[] bytes) {
            reserve(bytes.length);
            System.arraycopy(bytes, 0, data, size, bytes.length);
            size += bytes.length;
            return this;
        }

        private static boolean contains(byte[] bytes, char c) {
            for (byte b : bytes) {
                if (b == c) {
                    return true;
                }
            }
            return false;
        }

        private static void checkSurrogatePairs(String text) throws SQLDataException {
            for (int i = 0; i < text.length(); i++) {
                char c = text.charAt(i);
                if (Character.isSurrogate(c) && Character.isBmpCodePoint(text.codePointAt(i++))) {
                    throw new SQLDataException("its text has the unpaired surrogate U+"
                            + Integer.toHexString(c).toUpperCase() + ", which UTF-8 cannot hold");
                }
            }
        }

        /** Appends `value` in decimal, padded with leading zeros to `width` digits. */
        Column appendNumber(long value, int width) {
            // Works on the negative value, because Long.MIN_VALUE has no positive counterpart.
            long remainder = value < 0 ? value : -value;
            int digitCount = 1;
            for (long bound = -10; digitCount < 19 && remainder <= bound; bound *= 10) {
                digitCount++;
            }
            if (value < 0) {
                appendAscii('-');
            }
            digitCount = Math.max(digitCount, width);
            reserve(digitCount);
            for (int i = size + digitCount - 1; i >= size; i--, remainder /= 10) {
                data[i] = (byte) ('0' - remainder % 10);
            }
            size += digitCount;
            return this;
        }

        void appendHex(byte[] bytes) {
            reserve(Math.multiplyExact(bytes.length, 2));
            for (byte b : bytes) {
                data[size++] = HEX_DIGITS[b >> 4 & 15];
                data[size++] = HEX_DIGITS[b & 15];
            }
        }

        private void reserve(int additionalBytes) {
            if (additionalBytes > data.length - size) {
                data = Arrays.copyOf(data, Math.max(Math.addExact(size, additionalBytes), size + size / 2));
            }
        }

        private void writeBuffers(OutputStream out) throws IOException {
            ByteBuffer offsetBuffer = ByteBuffer.allocate(4 * (rowCount + 1)).order(ByteOrder.LITTLE_ENDIAN);
            offsetBuffer.asIntBuffer().put(offsets, 0, rowCount + 1);
            out.write(validity, 0, (rowCount + 7) / 8);
            out.write(offsetBuffer.array());
            out.write(data, 0, size);
            Arrays.fill(validity, (byte) 0);
            if (data.length > 4 * BATCH_BYTES) {
                data = new byte[256];
            }
            rowCount = 0;
            size = 0;
        }
    }
}
