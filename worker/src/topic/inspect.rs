//! `plan`, `state` and `discover`, for a topic's tables.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tailrace_connector_api::{MessageHandler, OffsetsByPartition};
use tailrace_formats::message::TopicSample;
use tailrace_ledger::TargetState;
use tailrace_model::{Error, Position, Result, RunAction, TaskOutput, map_join};

use super::{TopicTask, parse_saved_checkpoint};

/// `discover` reads about this many of the newest messages, for at most `SAMPLE_TIMEOUT`.
const SAMPLE_MESSAGES: usize = 100_000;
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(20);

impl TopicTask<'_, '_> {
    pub async fn inspect_topic(&mut self, action: &RunAction) -> Result<TaskOutput> {
        if *action == RunAction::Describe {
            return Ok(TaskOutput::Inspected(self.sample_topic().await?, None));
        }
        if let Some(value) = action.get_position_override(&self.load.table) {
            self.set_offsets(value).await?;
        }
        let state = self.read_target_state().await?;
        let position = self.format_position(&state).await?;
        if *action != RunAction::Plan {
            return Ok(TaskOutput::Inspected(json!({"cursor": "offsets", "position": position}), None));
        }
        let mut detail = self.context.build_plan_summary(self.load, json!(position), &state.missing_grants)?;
        let planned = self.plan_load(&state).await;
        let plan_error = planned.map(|plan| detail["ddl"] = json!(plan.target.ddl)).err();
        self.context.build_plan_output(detail, &state, plan_error)
    }

    /// Formats the table's offsets in the syntax of `--offsets`.
    async fn format_position(&mut self, state: &TargetState) -> Result<Option<String>> {
        let checkpoint = parse_saved_checkpoint(state)?.filter(|saved| saved.topic_id == self.metadata.id);
        let Some(checkpoint) = checkpoint else { return Ok(None) };
        let saved = self.read_saved_offsets().await?;
        Ok(Some(map_join(saved.iter().enumerate(), ",", |(partition, offsets)| {
            let saved_offset = offsets.get(&checkpoint.checkpoint_id).copied();
            let offset = checkpoint.resolve_offset(saved_offset, partition, &self.metadata.offset_ranges[partition]);
            format!("{partition}={}", offset.next)
        })))
    }

    async fn set_offsets(&mut self, value: Option<&str>) -> Result<()> {
        let message = "forgetting offsets would duplicate the table's rows; set them to `earliest` instead";
        let offsets = value.ok_or_else(|| Error::usage(message))?.parse()?;
        self.context.check_writable()?;
        let state = self.read_target_state().await?;
        let mut checkpoint = self.build_checkpoint(&state, Some(&offsets)).await?;
        self.check_replay_supported(&mut checkpoint, true).await?;
        let position = Position::Checkpoint(serde_json::to_value(checkpoint)?);
        self.context.sessions.get_table_sink().await?.set_position(self.load, &self.metadata.id, Some(position)).await
    }

    async fn sample_topic(&mut self) -> Result<Value> {
        let Self { context, topic, metadata, .. } = self;
        let per_partition = SAMPLE_MESSAGES.div_ceil(metadata.offset_ranges.len()) as i64;
        let newest = metadata.offset_ranges.iter().map(|range| range.start.max(range.end - per_partition)..range.end);
        let mut ranges = newest.enumerate().collect();
        let mut sample = TopicSample::new(topic);
        let on_message: &mut MessageHandler = &mut |message, headers| {
            sample.add(message, headers);
            ControlFlow::Continue(())
        };
        let source = context.sessions.topics.get().await?;
        let deadline = Instant::now() + SAMPLE_TIMEOUT;
        let rewinds = OffsetsByPartition::new();
        source.read_messages(metadata, &mut ranges, &rewinds, deadline, on_message).await?;
        Ok(sample.to_json())
    }
}
