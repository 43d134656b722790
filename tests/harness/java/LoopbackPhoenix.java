import java.io.File;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.util.List;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.hbase.HBaseConfiguration;
import org.apache.hadoop.hbase.LocalHBaseCluster;
import org.apache.phoenix.queryserver.server.QueryServer;
import org.apache.phoenix.queryserver.server.ServerCustomizersFactory;
import org.apache.phoenix.shaded.org.apache.zookeeper.server.ServerCnxnFactory;
import org.apache.phoenix.shaded.org.apache.zookeeper.server.ZooKeeperServer;
import org.apache.phoenix.util.InstanceResolver;
import org.eclipse.jetty.server.ServerConnector;

/** ZooKeeper, HBase and Phoenix's query server, as hbase-site.xml sets them up, with no port on another interface. */
public final class LoopbackPhoenix {
    public static void main(String[] arguments) throws Exception {
        Configuration settings = HBaseConfiguration.create();
        InetAddress loopback = InetAddress.getLoopbackAddress();

        File data = new File(settings.get("hbase.tmp.dir"), "zookeeper");
        var address = new InetSocketAddress(loopback, settings.getInt("hbase.zookeeper.property.clientPort", 0));
        ServerCnxnFactory.createFactory(address, 100).startup(new ZooKeeperServer(data, data, 10_000));

        LocalHBaseCluster hbase = new LocalHBaseCluster(settings, 1);
        hbase.startup();
        while (hbase.getActiveMaster() == null || !hbase.getActiveMaster().isInitialized()) {
            Thread.sleep(100);
        }

        ServerCustomizersFactory onLoopback = (unused, security) ->
                List.of(server -> ((ServerConnector) server.getConnectors()[0]).setHost(loopback.getHostAddress()));
        InstanceResolver.getSingleton(ServerCustomizersFactory.class, onLoopback);
        QueryServer queryServer = new QueryServer(arguments, settings);
        queryServer.run(arguments);
        throw new IllegalStateException("the query server has stopped", queryServer.getThrowable());
    }
}
