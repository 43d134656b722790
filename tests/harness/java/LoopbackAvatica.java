import java.net.InetAddress;
import java.net.InetSocketAddress;
import org.apache.calcite.avatica.jdbc.JdbcMeta;
import org.apache.calcite.avatica.remote.LocalService;
import org.apache.calcite.avatica.remote.Service;
import org.apache.calcite.avatica.server.AvaticaProtobufHandler;
import org.eclipse.jetty.server.Server;

/** Avatica's server, which its own launcher opens on every interface. Arguments: a port, and the JDBC URL behind. */
public final class LoopbackAvatica {
    public static void main(String[] arguments) throws Exception {
        var handler = new AvaticaProtobufHandler(new LocalService(new JdbcMeta(arguments[1])));
        handler.setServerRpcMetadata(new Service.RpcMetadataResponse("localhost:" + arguments[0]));
        int port = Integer.parseInt(arguments[0]);
        Server server = new Server(new InetSocketAddress(InetAddress.getLoopbackAddress(), port));
        server.setHandler(handler);
        server.start();
    }
}
