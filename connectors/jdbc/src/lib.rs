//! Any JDBC driver as a source. Each session is a JVM that runs the program in `bridge/`.

mod bridge;
mod dialect;
mod java;
mod types;

use std::sync::Arc;

use async_trait::async_trait;
use bridge::JdbcBridge;
use dialect::{DatabaseProduct, JdbcDialect};
use tailrace_codec::text;
use tailrace_config::Connection;
use tailrace_connector_api::{Connector, RowBatchStream, Session, Source, TaskMeter, produce_batches};
use tailrace_model::{Column, ListedTable, Result, TableName, map_join, parenthesize};
use tailrace_sql_source::{Attribute, Dialect, RelationMetadata, SqlEngine, SqlSource};
use tokio::sync::Mutex;

pub struct JdbcConnector;

#[async_trait]
impl Connector for JdbcConnector {
    async fn connect_source(&self, connection: &Connection, _id: &str) -> Result<Box<dyn Source>> {
        let client = JdbcClient::connect(connection).await;
        Ok(Box::new(SqlSource(Box::new(client.map_err(|error| error.with_connection_context(&connection.name))?))))
    }
}

struct JdbcClient {
    bridge: Arc<Mutex<JdbcBridge>>,
    dialect: Arc<JdbcDialect>,
    server: String,
    catalog: Option<String>,
    schema: Option<String>,
}

impl JdbcClient {
    async fn connect(connection: &Connection) -> Result<Self> {
        let Connection { address, settings, .. } = connection;
        let configured_product = settings.dialect.as_deref().map(DatabaseProduct::from_name).transpose()?;
        let mut bridge = JdbcBridge::start(connection).await?;
        let properties = settings.properties.iter().flat_map(|(name, value)| [Some(name.as_str()), Some(value)]);
        let request = [Some("connect"), address.jdbc_url.as_deref(), settings.driver.as_deref()];
        let request = Vec::from_iter(request.into_iter().chain(properties));
        let [product, catalog, quote, schema] = bridge.connect(&request).await?;
        let dialect = JdbcDialect::new(configured_product, &product.unwrap_or_default(), &quote.unwrap_or_default());
        let bridge = Arc::new(Mutex::new(bridge));
        Ok(Self { bridge, dialect: Arc::new(dialect), server: address.to_string(), catalog, schema })
    }

    async fn call_bridge<const N: usize>(&self, request: &[Option<&str>]) -> Result<Vec<[Option<String>; N]>> {
        self.bridge.lock().await.call(request).await
    }
}

#[async_trait]
impl Session for JdbcClient {
    fn is_broken(&self) -> bool {
        !self.bridge.try_lock().is_ok_and(|bridge| bridge.is_ready)
    }

    async fn close(self: Box<Self>) {
        self.bridge.lock().await.stop().await;
    }
}

#[async_trait]
impl SqlEngine for JdbcClient {
    fn dialect(&self) -> Arc<dyn Dialect> {
        self.dialect.clone()
    }

    fn server_id(&self) -> String {
        self.server.clone()
    }

    fn database_name(&self) -> String {
        map_join(self.catalog.iter().chain(&self.schema), ".", String::clone)
    }

    async fn list_tables(&mut self) -> Result<Vec<ListedTable>> {
        let build_entry = |[schema, table, is_table]: [Option<String>; 3]| ListedTable {
            in_search_path: schema.is_none() || schema == self.schema,
            stores_rows: is_true(&is_table),
            name: TableName { schema, table: table.unwrap_or_default() },
        };
        Ok(self.call_bridge(&[Some("tables")]).await?.into_iter().map(build_entry).collect())
    }

    async fn read_table_metadata(&mut self, name: &TableName) -> Result<Option<RelationMetadata>> {
        let columns = self.call_bridge::<6>(&[Some("table"), name.schema.as_deref(), Some(&name.table)]).await?;
        let Some([.., comment, is_view]) = columns.first() else { return Ok(None) };
        let select_list =
            map_join(&columns, ", ", |[name, ..]| self.dialect.quote_identifier(name.as_deref().unwrap_or_default()));
        let query = format!("SELECT {select_list} FROM {}", self.dialect.quote_table_name(name));
        let attributes = self.describe_query(&query).await?;
        let mut metadata = RelationMetadata { attributes, comment: comment.clone(), ..RelationMetadata::default() };
        let is_view = is_true(is_view);
        let mut key = Vec::new();
        for (attribute, [name, not_null, key_position, comment, ..]) in metadata.attributes.iter_mut().zip(columns) {
            let name = name.unwrap_or_default();
            attribute.column.name = name.clone();
            attribute.not_null = is_true(&not_null);
            key.extend(key_position.map(|key_position| (key_position.parse().unwrap_or(0), name.clone())));
            metadata.column_comments.extend(comment.map(|comment| (name, comment)));
        }
        key.sort();
        metadata.primary_key = key.into_iter().map(|(_, name): (u32, _)| name).collect();
        // A view in Phoenix has a key, and is split like a table.
        metadata.is_view = is_view && metadata.primary_key.is_empty();
        Ok(Some(metadata))
    }

    async fn describe_query(&mut self, query: &str) -> Result<Vec<Attribute>> {
        let query = format!("SELECT * FROM {} q WHERE 1 = 0", parenthesize(&self.dialect.escape_backslashes(query)));
        let columns = self.call_bridge(&[Some("describe"), Some(&query)]).await?;
        Ok(columns.into_iter().map(|column| types::build_attribute(self.dialect.product, column)).collect())
    }

    async fn stream_query(&mut self, query: &str, columns: &[Column], _: &Arc<TaskMeter>) -> Result<RowBatchStream> {
        let mut bridge = self.bridge.clone().lock_owned().await;
        let schema = text::build_schema(columns);
        let (query, kinds) = self.dialect.build_read_query(query, columns);
        let arguments = [&query].into_iter().chain(&kinds).map(|argument| Some(argument.as_str()));
        bridge.send_request(&Vec::from_iter([Some("query")].into_iter().chain(arguments))).await?;
        Ok(produce_batches(async move |mut sender| {
            while let Some(batch) = bridge.next_batch(&schema).await? {
                sender.send(batch).await;
            }
            // End the transaction, so that the next statement sees later commits at any isolation level.
            bridge.call::<1>(&[Some("release")]).await.map(drop)
        }))
    }
}

fn is_true(flag: &Option<String>) -> bool {
    flag.as_deref() == Some("t")
}
