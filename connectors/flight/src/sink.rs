//! A sink that sends rows to reading Flight clients. It stores no state, and delivers each split as it is written.

use arrow_array::RecordBatch;
use async_trait::async_trait;
use futures::channel::mpsc;
use futures::{SinkExt, TryStreamExt};
use tailrace_codec::typed::{self, TypedBatchConverter};
use tailrace_connector_api::{RowStream, Sink};
use tailrace_ledger::TargetState;
use tailrace_model::{
    Attempt, Error, Load, LoadPath, Plan, Result, RetryOptions, SourcePlan, SplitCommit, TargetColumn, TargetPlan,
};
use tailrace_proto::flight::SplitTicket;

use crate::{BatchMessage, FlightService};

fn build_disconnected_error() -> Error {
    Error::permanent("the client has stopped reading")
}

/// Sends the rows to `client`, and returns the row count.
async fn send_rows(client: &mut mpsc::Sender<BatchMessage>, plan: &Plan, rows: RowStream) -> Result<u64> {
    let RowStream { mut batches, meter } = rows;
    let converter = TypedBatchConverter::new(&plan.target.list_columns(), &plan.source.key);
    let mut row_count = 0;
    // An empty batch first, so that a split with zero rows still sends its schema.
    let empty_batch = RecordBatch::new_empty(converter.schema.clone());
    client.send(Ok(Some(empty_batch))).await.map_err(|_| build_disconnected_error())?;
    while let Some(row_batch) = batches.try_next().await.map_err(|error| Error::permanent(error.message))? {
        let (batch, rejects) = meter.measure_worker_time(|| converter.convert(row_batch));
        if let Some(reject) = rejects.first() {
            return Err(Error::permanent(format!("cannot read {}", reject.describe())));
        }
        row_count += batch.num_rows() as u64;
        client.send(Ok(Some(batch))).await.map_err(|_| build_disconnected_error())?;
    }
    Ok(row_count)
}

#[async_trait]
impl Sink for FlightService {
    async fn plan_write(
        &mut self,
        load: &Load,
        _: &TargetState,
        source: &SourcePlan,
        _: RetryOptions,
    ) -> Result<TargetPlan> {
        let columns = load.table.apply_configured_types(&source.columns);
        let columns = columns.into_iter().map(|column| TargetColumn { column, may_widen: false }).collect();
        let plan = TargetPlan { columns, is_staged: true, load_path: LoadPath::Copy, ..TargetPlan::default() };
        // The coordinator has no codec, so it gives clients this encoded schema as it is.
        let info = arrow_flight::FlightInfo::new().try_with_schema(&typed::build_schema(&plan.list_columns()));
        let schema = info.map_err(|error| Error::permanent(error.to_string()))?.schema;
        Ok(TargetPlan { detail: serde_json::to_string(&schema[..])?, ..plan })
    }

    /// Rows sent to a client cannot be retracted, so no error here is retried.
    async fn write_split(&mut self, plan: &Plan, index: usize, rows: RowStream, _: Attempt) -> Result<SplitCommit> {
        let ticket = SplitTicket { run_id: plan.load.run_id.clone(), split: index };
        let mut client = self.lock_waiting_clients().remove(&ticket).ok_or_else(build_disconnected_error)?;
        let send_result = send_rows(&mut client, plan, rows).await;
        let end_result = client.send(send_result.clone().map(|_| None)).await;
        let commit = SplitCommit { rows: send_result?, rejected: 0, load_path: LoadPath::Copy };
        end_result.map(|()| commit).map_err(|_| build_disconnected_error())
    }
}
