//! Conversions between the model's reports and their messages.

use serde_json::Value as Json;
use tailrace_model::{Error, Result, RunAction, job, report};

use crate::value::{Field, Kind, List, Object};

/// A model type that has a protobuf form `W`.
trait Wire<W>: Sized {
    fn encode(self) -> W;
    fn decode(wire: W) -> Self;
}

macro_rules! convert_scalars {
    ($($type:ty),*) => {$(
        impl Wire<$type> for $type {
            fn encode(self) -> Self { self }
            fn decode(wire: Self) -> Self { wire }
        }
    )*};
}

/// A value that a newer coordinator has added is decoded as the first one.
macro_rules! convert_enums {
    ($($module:ident::$model:ident => $name:ident { $($variant:ident),* })*) => {$(
        impl Wire<i32> for $module::$model {
            fn encode(self) -> i32 {
                match self { $(Self::$variant => crate::$name::$variant.into()),* }
            }
            fn decode(wire: i32) -> Self {
                match crate::$name::try_from(wire).unwrap_or_default() { $(crate::$name::$variant => Self::$variant),* }
            }
        }
    )*};
}

/// The compiler checks that both structs have exactly the listed fields.
macro_rules! convert_structs {
    ($($model:ident => $message:ident { $($field:ident),* })*) => {$(
        impl From<report::$model> for crate::$message {
            fn from(model: report::$model) -> Self { Self { $($field: model.$field.encode()),* } }
        }
        impl From<crate::$message> for report::$model {
            fn from(message: crate::$message) -> Self { Self { $($field: Wire::decode(message.$field)),* } }
        }
        impl Wire<crate::$message> for report::$model {
            fn encode(self) -> crate::$message { self.into() }
            fn decode(wire: crate::$message) -> Self { wire.into() }
        }
    )*};
}

macro_rules! convert_with {
    ($($(<$($generic:ident),*>)? [$model:ty => $wire:ty] $encode:expr, $decode:expr;)*) => {$(
        impl$(<W, $($generic: Wire<W>),*>)? Wire<$wire> for $model {
            fn encode(self) -> $wire { (($encode) as fn(Self) -> $wire)(self) }
            fn decode(wire: $wire) -> Self { (($decode) as fn($wire) -> Self)(wire) }
        }
    )*};
}

convert_scalars!(bool, u32, u64, i64, f64, String);

convert_enums! {
    report::ExecutionState => State { Pending, Running, Succeeded, Superseded, Failed, Cancelled }
    report::Bottleneck => Bottleneck { Source, Worker, Target }
    job::LoadPath => LoadPath { Auto, Copy, Segments, Native }
    job::Consistency => Consistency { Snapshot, PerSplit }
}

convert_structs! {
    RunUpdate => RunUpdate { summary, version, table_count, tables }
    RunSummary => RunSummary { run_id, job, state, started_at, seconds, rows, error, refused, topic, capture }
    CaptureReport => CaptureReport { name, follow, position, lag_bytes, lag_seconds, retained_bytes }
    TopicReport => TopicReport { name, follow, partitions, unrouted, rejected }
    PartitionReport => PartitionReport { partition, offset, end, lag }
    WorkerReport => WorkerReport { name, id, slots, busy, draining, tasks }
    TableReport => TableReport {
        from, into, state, rows, rejected, deleted, expected_rows, splits, splits_done, retries, load_path, consistency,
        bottleneck, workers, seconds, notes, waiting, error, detail
    }
}

convert_with! {
    <T> [Option<T> => Option<W>] |model| model.map(T::encode), |wire| wire.map(T::decode);
    <T> [Vec<T> => Vec<W>] |model| model.into_iter().map(T::encode).collect(), |wire| wire.into_iter().map(T::decode).collect();
    [usize => u64] |model| model as u64, |wire| wire as usize;
    [std::collections::BTreeMap<String, u64> => std::collections::HashMap<String, u64>] FromIterator::from_iter, FromIterator::from_iter;
    [report::RunSummary => Option<crate::RunSummary>] |model| Some(model.into()), |wire| wire.unwrap_or_default().into();
    [(usize, report::TableReport) => crate::TableUpdate]
        |(index, report)| crate::TableUpdate { index: index as u64, report: Some(report.into()) },
        |wire| (wire.index as usize, wire.report.unwrap_or_default().into());
    [Json => Option<crate::Value>] |json| (!json.is_null()).then(|| encode_value(json)), |wire| decode_value(wire.unwrap_or_default());
}

fn encode_value(json: Json) -> crate::Value {
    let encode_field = |(name, value)| Field { name, value: Some(encode_value(value)) };
    let kind = match json {
        Json::Null => None,
        Json::Bool(value) => Some(Kind::Boolean(value)),
        Json::Number(number) => number.as_i64().map(Kind::Integer).or(number.as_f64().map(Kind::Number)),
        Json::String(text) => Some(Kind::Text(text)),
        Json::Array(values) => Some(Kind::List(List { values: values.into_iter().map(encode_value).collect() })),
        Json::Object(fields) => Some(Kind::Object(Object { fields: fields.into_iter().map(encode_field).collect() })),
    };
    crate::Value { kind }
}

fn decode_value(value: crate::Value) -> Json {
    let decode_field = |field: Field| (field.name, Json::decode(field.value));
    match value.kind {
        None => Json::Null,
        Some(Kind::Boolean(value)) => value.into(),
        Some(Kind::Integer(value)) => value.into(),
        Some(Kind::Number(value)) => value.into(),
        Some(Kind::Text(text)) => text.into(),
        Some(Kind::List(list)) => list.values.into_iter().map(decode_value).collect(),
        Some(Kind::Object(object)) => object.fields.into_iter().map(decode_field).collect(),
    }
}

/// The arguments are the actions that have no data, and the same name in the model and in the message.
macro_rules! convert_actions {
    ($($variant:ident),*) => {
        pub fn encode_action(action: &RunAction) -> crate::Action {
            match action {
                $(RunAction::$variant => crate::Action::$variant,)*
                RunAction::SetState(_) => crate::Action::SetState,
                RunAction::Stream => unreachable!("only the coordinator's Flight service starts such a run"),
            }
        }

        pub fn decode_action(request: &crate::SubmitRequest) -> Result<RunAction> {
            let positions = request.positions.iter().map(|position| (position.table.clone(), position.value.clone()));
            let unknown = |_| Error::usage(format!("`action` has the unknown value {}", request.action));
            Ok(match crate::Action::try_from(request.action).map_err(unknown)? {
                $(crate::Action::$variant => RunAction::$variant,)*
                crate::Action::SetState => RunAction::SetState(positions.collect()),
            })
        }
    };
}

convert_actions!(Load, Resolve, Plan, Describe, Catalog, Verify, ShowState, Probe, DropCapture);
