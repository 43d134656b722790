//! The commands that inspect a table without loading it.

use serde_json::{Value, json};
use tailrace_connector_api::PlanContext;
use tailrace_ledger::TargetState;
use tailrace_model::{
    Column, Error, ErrorKind, Load, LoadMode, LoadedTable, Plan, Position, Result, RetryOptions, RunAction,
    SourceTable, TaskOutput,
};

use crate::capture::CaptureTask;
use crate::load::{TaskContext, get_blocking_reason};
use crate::topic::{TopicTask, parse_saved_checkpoint};

impl TaskContext<'_> {
    pub async fn inspect_table(&mut self, load: &Load, action: &RunAction) -> Result<TaskOutput> {
        if let Some(subscription) = load.table.get_subscription().filter(|_| *action != RunAction::Catalog) {
            return TopicTask::new(self, load, &subscription.topic).await?.inspect_topic(action).await;
        }
        let to_output = |detail| TaskOutput::Inspected(detail, None);
        let is_captured = load.table.is_captured();
        match action {
            RunAction::Plan if is_captured => CaptureTask::new(self, load).await?.show_plan().await,
            RunAction::ShowState if is_captured => CaptureTask::new(self, load).await?.show_state().await,
            RunAction::DropCapture => CaptureTask::new(self, load).await?.drop_capture().await,
            RunAction::Describe => {
                let table = self.describe_source(load).await?;
                Ok(to_output(json!(SourceTable { can_capture: self.can_capture(load).await?, ..table })))
            }
            RunAction::Catalog => Ok(to_output(json!(self.read_catalog(load).await?))),
            RunAction::Plan => self.show_plan(load).await,
            RunAction::Verify => self.verify_table(load).await,
            RunAction::ShowState | RunAction::SetState(_) => {
                if let Some(value) = action.get_position_override(&load.table) {
                    self.set_state(load, value.map(str::to_owned)).await?;
                }
                let (_, state) = self.read_target_state(load, RetryOptions::default()).await?;
                let position = position_to_json(state.position.as_ref());
                Ok(to_output(json!({"cursor": load.table.config.cursor, "position": position})))
            }
            RunAction::Probe => {
                self.check_writable()?;
                let catalog = self.sessions.sink.get().await?.as_catalog();
                let message = "the target is not Greenplum, so it has no segments to reach a worker";
                let blocking_reason = catalog.ok_or_else(|| Error::usage(message))?.probe().await?;
                Ok(TaskOutput::Inspected(json!({"reached": blocking_reason.is_none()}), blocking_reason))
            }
            RunAction::Load | RunAction::Stream | RunAction::Resolve => {
                Err(Error::permanent("this is not an inspection"))
            }
        }
    }

    async fn describe_source(&mut self, load: &Load) -> Result<SourceTable> {
        self.sessions.source.get().await?.describe_table(&load.table).await
    }

    async fn can_capture(&mut self, load: &Load) -> Result<bool> {
        let Ok(log) = self.sessions.source.get().await?.as_log_source() else { return Ok(false) };
        Ok(log.inspect_table("tailrace", &load.table).await.is_ok_and(|requirements| !requirements.lacks_settings))
    }

    async fn read_catalog(&mut self, load: &Load) -> Result<LoadedTable> {
        let name = &load.table.into;
        let message = format!("{name} is not in Greenplum or PostgreSQL, so dbt models cannot be written for it");
        let catalog = self.sessions.sink.get().await?.as_catalog();
        let mut target = catalog.ok_or_else(|| Error::usage(message))?.describe(name).await?;
        let source = match load.table.get_subscription() {
            Some(_) => {
                let attempt = self.build_attempt(RetryOptions::default());
                let state = self.sessions.get_table_sink().await?.read_target_state(load, "", attempt).await?;
                let checkpoint = parse_saved_checkpoint(&state)?;
                target.is_topic_recreated = checkpoint.is_some_and(|saved| saved.is_topic_recreated);
                SourceTable::default()
            }
            None => self.describe_source(load).await?,
        };
        Ok(LoadedTable { table: load.table.clone(), source, target })
    }

    async fn show_plan(&mut self, load: &Load) -> Result<TaskOutput> {
        let (ref load, mut state) = self.read_target_state(load, RetryOptions::default()).await?;
        let mut grants = self.sessions.source.get().await?.list_missing_grants(&load.table).await?;
        grants.extend(state.missing_grants.iter().cloned());
        let position = position_to_json(state.position.as_ref().filter(|_| load.reread.is_none()));
        let mut detail = self.build_plan_summary(load, position, &grants)?;
        let mut planned = self.plan_load(load, &state, RetryOptions::default(), None).await;
        // A real run would also replan with widened types.
        if planned.as_ref().is_err_and(|error| error.kind == ErrorKind::ColumnTooNarrow) {
            let retry_options = RetryOptions { widen_columns: true, ..RetryOptions::default() };
            let (_, state) = self.read_target_state(load, retry_options).await?;
            planned = self.plan_load(load, &state, retry_options, None).await;
        }
        let plan_error = async { self.describe_plan(&planned?, &mut detail).await }.await.err();
        state.missing_grants = grants;
        self.build_plan_output(detail, &state, plan_error)
    }

    /// Returns `detail`, with the first error that would stop a run.
    pub fn build_plan_output(&self, detail: Value, state: &TargetState, error: Option<Error>) -> Result<TaskOutput> {
        let plan_error = match error {
            Some(error) if error.kind != ErrorKind::Permanent => return Err(error),
            error => self.check_writable().err().or(error).map(|error| error.message),
        };
        Ok(TaskOutput::Inspected(detail, get_blocking_reason(state).or(plan_error)))
    }

    /// Returns the fields that `tailrace plan` shows even if planning fails.
    pub fn build_plan_summary(&self, load: &Load, position: Value, missing_grants: &[String]) -> Result<Value> {
        Ok(json!({
            "source": self.sessions.source.get_connection()?.address.to_string(),
            "target": self.sessions.sink.get_connection()?.address.to_string(),
            "mode": load.table.get_configured_mode(),
            "position": position,
            "missing_grants": missing_grants,
        }))
    }

    pub async fn describe_plan(&mut self, plan: &Plan, detail: &mut Value) -> Result<()> {
        let Plan { source, target, .. } = plan;
        let column_pairs = source.columns.iter().zip(target.columns.iter().map(|target| &target.column));
        let find_source_name = |target_name: &String| {
            let (source_column, _) = column_pairs.clone().find(|(_, column)| column.name == *target_name)?;
            Some(source_column.name.clone())
        };
        let source_key: Option<Vec<_>> = target.distributed_by.iter().map(find_source_name).collect();
        let skew = match source_key.filter(|key| !key.is_empty() && target.segment_count > 1) {
            Some(key) => self.sessions.source.get().await?.estimate_skew(source, &key, target.segment_count).await?,
            None => None,
        };
        let type_changes = column_pairs.filter_map(|(Column { name, data_type }, Column { data_type: to, .. })| {
            let from = source.declared_types.get(name).cloned().unwrap_or_else(|| data_type.to_string());
            (from != to.to_string()).then(|| json!({"column": name, "from": from, "to": to}))
        });
        detail["splits"] = json!(source.splits.len());
        detail["expected_rows"] = json!(source.expected_rows);
        detail["expected_bytes"] = json!(source.expected_bytes);
        detail["consistency"] = json!(source.consistency);
        detail["staged"] = json!(target.is_staged);
        detail["load_path"] = json!(target.load_path);
        detail["ddl"] = json!(target.ddl);
        detail["type_changes"] = type_changes.collect();
        detail["distributed_by"] = json!(target.distributed_by);
        detail["skew"] = json!(skew);
        detail["expected_deleted_rows"] = json!(self.sessions.get_table_sink().await?.preview_load(plan).await?);
        Ok(())
    }

    async fn verify_table(&mut self, load: &Load) -> Result<TaskOutput> {
        let comparison = self.compare_table(load).await?;
        let keeps_history = load.table.mode != LoadMode::Replace && !load.table.propagates_deletes();
        let has_only_extra = !comparison.keys.is_empty() && comparison.keys.iter().all(|key| key.difference == "extra");
        let hint = match keeps_history && has_only_extra {
            _ if load.table.is_captured() => {
                "the source may have changed since the last batch; if it has not, `tailrace verify --repair` loads the rows that differ"
            }
            true => "the extra rows are history that this entry keeps, unless `merge` has `deletes: true`",
            false => "`tailrace verify --repair` loads the rows that differ",
        };
        let mismatch = comparison.describe_mismatch().map(|mismatch| format!("{mismatch}; {hint}"));
        Ok(TaskOutput::Inspected(serde_json::to_value(&comparison)?, mismatch))
    }

    async fn set_state(&mut self, load: &Load, value: Option<String>) -> Result<()> {
        if load.table.config.cursor.is_none() {
            return Err(Error::usage("the table has no `cursor`, so it has no position"));
        }
        self.check_writable()?;
        let position = value.map(Position::From);
        // A position replaces the one saved under the former source key; `--forget` makes the entry a separate source.
        let load = &match position {
            Some(_) => self.read_target_state(load, RetryOptions::default()).await?.0,
            None => load.clone(),
        };
        let (source, sink) = self.sessions.get_source_and_sink().await?;
        // Planning from `position` validates that the source can parse the value, before a scheduled run depends on it.
        source.plan_read(&load.table, PlanContext { position: position.as_ref(), ..PlanContext::default() }).await?;
        sink.as_table_sink()?.set_position(load, &source.get_server_id(), position).await
    }
}

/// For a checkpoint, only its `value` field is shown to users.
fn position_to_json(position: Option<&Position>) -> Value {
    match position {
        None => Value::Null,
        Some(Position::From(value)) => json!(value),
        Some(Position::Checkpoint(checkpoint)) => checkpoint["value"].clone(),
    }
}
