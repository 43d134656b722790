import java.io.CharConversionException;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.UTFDataFormatException;
import java.nio.charset.CharacterCodingException;
import java.sql.SQLException;
import java.sql.SQLNonTransientConnectionException;
import java.sql.SQLRecoverableException;
import java.sql.SQLTransientException;
import java.util.ArrayList;
import java.util.List;
import java.util.Objects;

/** The error kind and message that are sent to the worker for an exception. */
final class Failure {
    static final class NoDriver extends Exception {
        NoDriver() {
            super("no driver takes the URL");
        }
    }

    final String kind;
    final String message;

    Failure(Throwable thrown, boolean isConnecting) {
        List<Throwable> causes = new ArrayList<>();
        for (Throwable cause = thrown; cause != null && !causes.contains(cause); cause = cause.getCause()) {
            causes.add(cause);
        }
        Throwable rootCause = causes.getLast();
        if (rootCause instanceof ClassNotFoundException) {
            kind = "no_class";
            message = Objects.toString(rootCause.getMessage());
            return;
        }
        if (thrown instanceof NoDriver) {
            kind = "no_driver";
        } else if (causes.stream().anyMatch(cause -> isNetworkError(cause, isConnecting))) {
            kind = isConnecting ? "unreachable" : "transient";
        } else {
            kind = causes.stream().anyMatch(Failure::isTransient) ? "transient" : "permanent";
        }
        StringBuilder text = new StringBuilder();
        for (Throwable cause : causes) {
            boolean isSelfDescribing = cause instanceof SQLException || cause instanceof NoDriver;
            // Avatica appends the server's stack trace.
            String causeMessage = Objects.toString(cause.getMessage(), "").split("\n\n|\n\tat ", 2)[0].strip();
            if (text.isEmpty() || text.indexOf(causeMessage) < 0) {
                text.append(text.isEmpty() ? "" : ": ");
                text.append(isSelfDescribing ? "" : cause.getClass().getSimpleName() + ": ").append(causeMessage);
            }
        }
        message = text.toString();
    }

    private static boolean isNetworkError(Throwable cause, boolean isConnecting) {
        if (cause instanceof IOException) {
            // Drivers and their HTTP clients define their own IOException subclasses for a broken stream, so this lists
            // the subclasses that are not network errors.
            return !(cause instanceof CharConversionException || cause instanceof CharacterCodingException
                    || cause instanceof UTFDataFormatException || cause instanceof FileNotFoundException);
        }
        // SQLSTATE 08004 means that the server rejected the connection, for example because of a wrong password.
        return getSqlState(cause).startsWith("08") && !getSqlState(cause).equals("08004")
                || cause instanceof SQLNonTransientConnectionException && !isConnecting;
    }

    private static boolean isTransient(Throwable cause) {
        return cause instanceof SQLTransientException || cause instanceof SQLRecoverableException
                || getSqlState(cause).matches("40...|57...|53300|HYT0.");
    }

    private static String getSqlState(Throwable cause) {
        return cause instanceof SQLException sqlError ? Objects.toString(sqlError.getSQLState(), "") : "";
    }
}
