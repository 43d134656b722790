//! Exports a server's activity as Prometheus metrics.

use std::fmt;
use std::sync::Arc;

use axum::http::header;
use axum::response::IntoResponse;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use tailrace_model::{CaptureReport, PartitionReport, ProcessMetrics};

/// A gauge's name, its help text, and the function that reads its value.
type CaptureGauge = (&'static str, &'static str, fn(&CaptureReport) -> f64);

const CAPTURE_GAUGES: [CaptureGauge; 3] = [
    ("capture_lag_bytes", "Bytes of the log that a capture has yet to apply", |report| report.lag_bytes as f64),
    ("capture_lag_seconds", "Age of the oldest transaction that a capture has yet to apply", |report| {
        report.lag_seconds
    }),
    ("capture_retained_bytes", "Bytes of the log that a source keeps for a capture", |report| {
        report.retained_bytes as f64
    }),
];

#[derive(Clone)]
pub struct MetricsExporter {
    pub activity: Arc<dyn Fn() -> ProcessMetrics + Send + Sync>,
    pub is_coordinator: bool,
}

impl MetricsExporter {
    pub fn render(&self) -> impl IntoResponse + use<> {
        let mut registry = Registry::with_prefix("tailrace");
        registry.register_collector(Box::new(self.clone()));
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a String cannot fail");
        ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
    }
}

impl Collector for MetricsExporter {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let activity = (self.activity)();
        let mut counters = vec![
            ("rows", "Rows read by finished tasks", activity.task_metrics.row_count as f64),
            ("bytes", "Bytes sent to targets", activity.task_metrics.byte_count as f64),
            ("source_wait_seconds", "Time spent waiting on sources", activity.task_metrics.source_time.as_secs_f64()),
            ("target_wait_seconds", "Time spent waiting on targets", activity.task_metrics.target_time.as_secs_f64()),
        ];
        let mut gauges = vec![("busy_slots", "Tasks under way", activity.busy_slots)];
        if self.is_coordinator {
            counters.push(("retries", "Tasks that had to be repeated", activity.retries as f64));
            counters.push(("etcd_writes", "Transactions sent to etcd", activity.etcd_writes as f64));
            gauges.push(("leader", "1 while this coordinator leads", activity.is_leader.into()));
            gauges.push(("workers", "Workers that hold a lease", activity.workers));
            gauges.push(("active_runs", "Runs under way", activity.active_runs));
            gauges.push(("queued_tables", "Tables that have not started", activity.queued_tables));
        }
        for (name, help, value) in counters {
            let mut counter = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            counter.encode_counter::<Vec<(&str, &str)>, _, f64>(&value, None)?;
        }
        for (name, help, value) in gauges {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&(value as i64))?;
        }
        if !activity.topics.is_empty() {
            let help = "Offsets that the slowest table of a run has yet to load";
            let mut lags = encoder.encode_descriptor("kafka_lag", help, None, MetricType::Gauge)?;
            for (run, topic) in &activity.topics {
                for PartitionReport { partition, lag, .. } in &topic.partitions {
                    let labels = [("run", run.as_str()), ("topic", &topic.name), ("partition", &partition.to_string())];
                    lags.encode_family(&labels)?.encode_gauge(lag)?;
                }
            }
        }
        for (name, help, get_value) in CAPTURE_GAUGES.into_iter().filter(|_| !activity.captures.is_empty()) {
            let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (run, report) in &activity.captures {
                gauge
                    .encode_family(&[("run", run.as_str()), ("capture", &report.name)])?
                    .encode_gauge(&get_value(report))?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for MetricsExporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.activity)().fmt(f)
    }
}
