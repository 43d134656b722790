import java.io.ByteArrayOutputStream;
import java.io.PrintStream;
import java.net.URLDecoder;
import java.nio.charset.StandardCharsets;
import java.util.Collections;
import java.util.Comparator;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Redacts the passwords in the URL and the properties, because drivers include them in their messages. */
final class Secrets {
    private static final String SECRET_NAME = "(?i)[\\w.-]*(?:pass|pwd|secret|token|credential|key$|key(?==))[\\w.-]*";
    /** Matches `name=value`, `name={value}`, `user:password@host` and Oracle's `user/password@host`. */
    private static final Pattern SECRET_IN_URL = Pattern.compile(
            SECRET_NAME + "=(?:\\{((?:[^}]|}})*)}|([^;&]*))"
            + "|//[^/:@;?]*:([^/;?]*)@|^jdbc:oracle:\\w+:[^/@]*/\"?(.*?)\"?@[^@]*$");

    private final List<String> secrets = new CopyOnWriteArrayList<>();

    void collect(String url, Properties properties) {
        for (Matcher matcher = SECRET_IN_URL.matcher(url); matcher.find(); ) {
            for (int group = 1; group <= matcher.groupCount(); group++) {
                String secret = matcher.group(group);
                Collections.addAll(secrets, secret, Bridge.callOrNull(() -> URLDecoder.decode(secret, "UTF-8")));
            }
        }
        properties.stringPropertyNames().stream().filter(name -> name.matches(SECRET_NAME))
                .forEach(name -> secrets.add(properties.getProperty(name)));
        secrets.removeIf(secret -> secret == null || secret.isEmpty());
        secrets.sort(Comparator.comparing(String::length).reversed());
    }

    String redact(String text) {
        for (String secret : secrets) {
            text = text.replace(secret, "***");
        }
        return text;
    }

    PrintStream createRedactingStream(PrintStream log) {
        ByteArrayOutputStream lineBuffer = new ByteArrayOutputStream() {
            @Override
            public synchronized void flush() {
                if (count > 0 && buf[count - 1] == '\n') {
                    log.print(redact(toString(StandardCharsets.UTF_8)));
                    reset();
                }
            }
        };
        return new PrintStream(lineBuffer, true, StandardCharsets.UTF_8);
    }
}
