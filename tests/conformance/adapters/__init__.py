"""One adapter module per connector, which gives the suite access to the connector's server."""
