import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.URLEncoder;
import java.nio.charset.StandardCharsets;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Statement;
import java.util.Arrays;

/**
 * Runs a server's main class, and lets the tests, which have no JDBC, post SQL to it over HTTP.
 * Arguments: the console's port, a JDBC URL, the class, and the class's own.
 */
public final class SqlConsole {
    private static Connection connection;

    public static void main(String[] arguments) throws Exception {
        System.setProperty("sun.net.httpserver.nodelay", "true");
        var address = new InetSocketAddress(InetAddress.getLoopbackAddress(), Integer.parseInt(arguments[0]));
        HttpServer console = HttpServer.create(address, 0);
        console.createContext("/", exchange -> answer(exchange, arguments[1]));
        console.start();
        try {
            Object rest = Arrays.copyOfRange(arguments, 3, arguments.length);
            Class.forName(arguments[2]).getMethod("main", String[].class).invoke(null, rest);
        } catch (ReflectiveOperationException failure) {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
    }

    /** Takes statements with NUL between them. Gives a line for each row: percent-encoded texts, or ! for null. */
    private static void answer(HttpExchange exchange, String url) throws IOException {
        StringBuilder reply = new StringBuilder();
        int status = 200;
        try {
            if (connection == null) {
                connection = DriverManager.getConnection(url);
                connection.setAutoCommit(true);
            }
            String statements = new String(exchange.getRequestBody().readAllBytes(), StandardCharsets.UTF_8);
            for (String sql : statements.split("\0")) {
                try (Statement statement = connection.createStatement()) {
                    if (statement.execute(sql)) {
                        print(statement.getResultSet(), reply);
                    }
                }
            }
        } catch (Throwable failure) {
            failure.printStackTrace();
            status = 400;
            reply = new StringBuilder(failure + ", caused by " + failure.getCause());
        }
        exchange.sendResponseHeaders(status, 0);
        exchange.getResponseBody().write(reply.toString().getBytes(StandardCharsets.UTF_8));
        exchange.close();
    }

    private static void print(ResultSet rows, StringBuilder reply) throws SQLException {
        int width = rows.getMetaData().getColumnCount();
        while (rows.next()) {
            for (int i = 1; i <= width; i++) {
                String text = rows.getString(i);
                reply.append(text == null ? "!" : URLEncoder.encode(text, StandardCharsets.UTF_8));
                reply.append(i == width ? '\n' : '\t');
            }
        }
    }
}
