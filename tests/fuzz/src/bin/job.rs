#![no_main]

use tailrace_config::{Job, JobExpansion};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(job) = Job::parse(text) {
        let _ = JobExpansion::new(&job, &Default::default());
    }
    if let Ok(mut connections) = tailrace_config::connections::Connections::new(Some(text), Default::default()) {
        let _ = connections.get("a");
        let _ = connections.add_url(text);
    }
});
