//! Named points at which tests can fail, pause or kill a process. They do nothing without the `failpoints` feature.
//!
//! `TAILRACE_FAILPOINTS=name=action[@n],...` runs the action on the nth hit (the first by default; `@*` means every
//! hit). The actions are `error` (a transient one), `kill` (SIGKILL), `stop` (SIGSTOP), `sleep(ms)` and `skip`.

use tailrace_model::Result;

#[cfg(not(feature = "failpoints"))]
pub async fn reach(_name: &str) -> Result<()> {
    Ok(())
}

/// Whether a test has disabled the named safeguard, to verify that the suite detects its absence.
pub fn is_skipped(name: &str) -> bool {
    cfg!(feature = "failpoints") && get_action(name).is_some_and(|action| action == "skip")
}

/// Returns the size that a test has put in the environment variable `name`, to reach a code path with few rows.
pub fn get_size_override(name: &str) -> Option<u64> {
    std::env::var(name).ok().filter(|_| cfg!(feature = "failpoints"))?.parse().ok()
}

#[cfg(feature = "failpoints")]
pub async fn reach(name: &str) -> Result<()> {
    use nix::sys::signal::{Signal, raise};

    let Some(action) = get_action(name) else { return Ok(()) };
    eprintln!("failpoint {name}: {action}");
    let pause = action.strip_circumfix("sleep(", ')').and_then(|pause| pause.parse().ok());
    match (action.as_str(), pause) {
        ("error", _) => return Err(tailrace_model::Error::transient(format!("failpoint {name}"))),
        ("kill", _) => raise(Signal::SIGKILL).expect("a process can signal itself"),
        ("stop", _) => raise(Signal::SIGSTOP).expect("a process can signal itself"),
        (_, Some(milliseconds)) => tokio::time::sleep(std::time::Duration::from_millis(milliseconds)).await,
        _ => panic!("unknown failpoint action {action}"),
    }
    Ok(())
}

fn get_action(name: &str) -> Option<String> {
    static HIT_COUNTS: std::sync::Mutex<std::collections::BTreeMap<String, u32>> =
        std::sync::Mutex::new(std::collections::BTreeMap::new());

    let settings = std::env::var("TAILRACE_FAILPOINTS").ok()?;
    let hit_count = *HIT_COUNTS.lock().ok()?.entry(name.to_owned()).and_modify(|count| *count += 1).or_insert(1);
    settings.split(',').filter_map(|setting| setting.strip_prefix(name)?.strip_prefix('=')).find_map(|setting| {
        let (action, when) = setting.split_once('@').unwrap_or((setting, "1"));
        (when == "*" || when.parse() == Ok(hit_count)).then(|| action.to_owned())
    })
}
