//! `plan`, `state show` and `state drop-capture` for a captured table.

use serde_json::{Value, json};
use tailrace_ledger::TargetState;
use tailrace_model::{CaptureCheckpoint, Result, RetryOptions, RowOverlap, TaskOutput};

use super::{CaptureTask, NextStep, format_snapshot_note};

impl CaptureTask<'_, '_> {
    pub async fn show_plan(mut self) -> Result<TaskOutput> {
        let (_, mut state) = self.context.read_target_state(self.load, RetryOptions::default()).await?;
        state
            .missing_grants
            .extend(self.context.sessions.source.get().await?.list_missing_grants(&self.load.table).await?);
        let mut detail = self.context.build_plan_summary(self.load, Value::Null, &[])?;
        detail["capture"] = json!(self.name);
        let plan_error = self.describe_plan(&mut state, &mut detail).await.err();
        detail["missing_grants"] = json!(state.missing_grants);
        self.context.build_plan_output(detail, &state, plan_error)
    }

    async fn describe_plan(&mut self, state: &mut TargetState, detail: &mut Value) -> Result<()> {
        let load = self.load;
        let retry_options = RetryOptions::default();
        let requirements = self.context.sessions.get_log_source().await?.inspect_table(&self.name, &load.table).await?;
        state.missing_grants.extend(requirements.missing_sql.iter().cloned());
        detail["source_ddl"] = json!(requirements.setup_sql);
        match self.choose_next_step(state, &requirements).await? {
            NextStep::Snapshot(reason) => {
                self.context.meter.add_notes(reason.as_deref().map(format_snapshot_note));
                state.position = None;
                let mut source = self.context.plan_source(load, state, retry_options, None).await?;
                source.overlap = RowOverlap::Complete;
                let plan = self.context.plan_target(load, state, source, retry_options).await?;
                self.context.describe_plan(&plan, detail).await
            }
            NextStep::Resume(resumption) => {
                detail["position"] = self.describe_state(Some(&resumption.checkpoint)).await?["position"].take();
                detail["ddl"] = json!(self.plan_batches(state, *resumption, retry_options).await?.target.ddl);
                Ok(())
            }
        }
    }

    pub async fn show_state(mut self) -> Result<TaskOutput> {
        let saved = self.read_checkpoint().await?;
        let invalidation = saved.as_ref().and_then(|saved| saved.invalidation.as_ref());
        self.context
            .meter
            .add_notes(invalidation.map(|reason| format!("the next run takes a snapshot, since {reason}")));
        Ok(TaskOutput::Inspected(self.describe_state(saved.as_ref()).await?, None))
    }

    /// The source is cleaned up first, so that its log is released even if the target no longer exists.
    pub async fn drop_capture(mut self) -> Result<TaskOutput> {
        self.context.sessions.get_log_source().await?.drop_capture(&self.name).await?;
        self.context.meter.add_notes(["the capture is removed from the source".to_owned()]);
        if self.read_checkpoint().await?.is_some_and(|saved| saved.capture == self.name) {
            self.context.check_writable()?;
            self.context.save_checkpoint(self.load, None).await?;
        }
        Ok(TaskOutput::Inspected(self.describe_state(None).await?, None))
    }

    async fn read_checkpoint(&mut self) -> Result<Option<CaptureCheckpoint>> {
        let (_, state) = self.context.read_target_state(self.load, RetryOptions::default()).await?;
        CaptureCheckpoint::from_position(state.position.as_ref())
    }

    async fn describe_state(&mut self, saved: Option<&CaptureCheckpoint>) -> Result<Value> {
        let Some(saved) = saved else { return Ok(json!({"capture": self.name, "position": null})) };
        let position = saved.resolve_position(&self.context.read_capture_offsets(&saved.capture, &[self.load]).await?);
        let log = self.context.sessions.get_log_source().await?;
        let status = log.read_status(&saved.capture, position).await?;
        self.context.meter.add_notes(status.start_offset.err());
        Ok(json!({
            "capture": saved.capture,
            "position": log.format_offset(position.offset),
            "lag_bytes": status.lag_bytes,
            "retained_bytes": status.retained_bytes,
        }))
    }
}
