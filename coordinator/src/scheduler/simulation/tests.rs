//! Scheduling properties, checked against the simulated cluster.

use super::*;

#[test]
fn every_table_is_published_once_within_connection_and_slot_limits() {
    for seed in 0..150 {
        let config = SimulationConfig {
            worker_count: 1 + seed % 4,
            max_connections: [1, 2, 3, 8, 20][seed as usize % 5],
            split_count: 8,
            failure_one_in: 12,
            leader_changes: 3,
        };
        let mut simulation = Simulation::new(seed, config);
        simulation.submit_job("one", "a", "big", 4);
        simulation.submit_job("two", "b", "small", 20);
        simulation.submit_job("three", "b", "big", 4);
        simulation.submit_job("four", "b", "parallel", 6);
        simulation.advance_time(Duration::from_secs(seed % 20));
        simulation.scheduler.cancel_run("three");
        simulation.run_to_completion();
        assert_eq!(
            ["one", "two", "four"].map(|run_id| simulation.get_run_state(run_id)),
            [Some(ExecutionState::Succeeded); 3],
            "seed {seed}"
        );
    }
}

#[test]
fn a_parallel_read_takes_the_free_connections_and_returns_one_for_a_waiting_table() {
    let mut simulation = Simulation::new(1, BASE_CONFIG);
    let list_reader_counts = |simulation: &Simulation| -> Vec<u32> {
        simulation.workers.values().flat_map(BTreeMap::values).map(|executor| executor.state.reader_count).collect()
    };
    simulation.submit_job("one", "a", "parallel", 1);
    simulation.advance_time(3 * TICK_INTERVAL);
    assert_eq!(list_reader_counts(&simulation), [7]);
    simulation.submit_job("two", "a", "small", 1);
    simulation.advance_time(4 * TICK_INTERVAL);
    assert_eq!(list_reader_counts(&simulation), [6, 0]);
}

#[test]
fn a_stream_reaches_its_end_beside_table_loads_within_the_limits() {
    for seed in 0..100 {
        let max_connections = [1, 2, 3, 8, 20][seed as usize % 5];
        let config = SimulationConfig {
            worker_count: 1 + seed % 4,
            max_connections,
            split_count: 8,
            failure_one_in: 12,
            leader_changes: 3,
        };
        let mut simulation = Simulation::new(seed, config);
        simulation.submit_stream("stream", "dwh");
        simulation.submit_job("tables", "b", "big", 2);
        simulation.run_to_completion();
        assert_eq!(
            [simulation.get_run_state("stream"), simulation.get_run_state("tables")],
            [Some(ExecutionState::Succeeded); 2],
            "seed {seed}"
        );
    }
}

#[test]
fn a_target_without_transactions_gets_one_stream_reader() {
    for (target, expected_readers) in [("dwh", 4), ("b", 1)] {
        let config = SimulationConfig { worker_count: 2, ..BASE_CONFIG };
        let mut simulation = Simulation::new(1, config);
        simulation.submit_stream("stream", target);
        let mut max_readers = 0;
        while simulation.scheduler.has_runs() {
            simulation.advance_time(TICK_INTERVAL);
            let tasks =
                simulation.workers.values().flat_map(BTreeMap::values).filter_map(|executor| executor.task.as_ref());
            max_readers = max_readers.max(tasks.filter(|task| matches!(task.payload, TaskPayload::Consume(_))).count());
        }
        assert_eq!(
            (simulation.get_run_state("stream"), max_readers),
            (Some(ExecutionState::Succeeded), expected_readers)
        );
    }
}

#[test]
fn large_job_does_not_starve_small_job() {
    for (max_connections, source) in [(2, "a"), (2, "b"), (8, "a"), (8, "b")] {
        let config = SimulationConfig { worker_count: 3, max_connections, split_count: 1000, ..BASE_CONFIG };
        let mut simulation = Simulation::new(1, config);
        simulation.submit_job("large", "a", "big", 3);
        simulation.advance_time(Duration::from_secs(10));
        simulation.submit_job("small", source, "small", 2);
        simulation.advance_time(Duration::from_secs(10));
        assert_eq!(
            (simulation.get_run_state("small"), simulation.get_run_state("large")),
            (Some(ExecutionState::Succeeded), None)
        );
    }
}

#[test]
fn snapshot_survives_leader_failover_and_loss_of_one_worker() {
    for lost_worker in 1..=3 {
        let config =
            SimulationConfig { worker_count: 3, max_connections: 2, split_count: 50, leader_changes: 2, ..BASE_CONFIG };
        let mut simulation = Simulation::new(lost_worker, config);
        simulation.submit_job("one", "a", "big", 1);
        simulation.advance_time(Duration::from_secs(8));
        simulation
            .workers
            .remove(&lost_worker)
            .unwrap()
            .into_values()
            .for_each(|executor| simulation.drop_executor(executor));
        simulation.scheduler.handle_worker_lost(lost_worker);
        simulation.run_to_completion();
        assert_eq!(
            (simulation.get_run_state("one"), simulation.holder_counts.len()),
            (Some(ExecutionState::Succeeded), 1)
        );
    }
}

#[test]
fn unschedulable_load_fails_if_submitted_before_workers_join() {
    let config = SimulationConfig { worker_count: 0, max_connections: 1, ..BASE_CONFIG };
    let mut simulation = Simulation::new(1, config);
    simulation.submit_entries("one", "dwh", "{from: shop.orders, into: shop.copy}");
    simulation.advance_time(Duration::from_secs(1));
    simulation.add_worker();
    simulation.run_to_completion();
    assert!(simulation.reports[0].tables[0].error.as_ref().unwrap().ends_with("`max_connections` of at least 2"));
}

#[test]
fn loads_differing_only_in_target_keep_separate_plans_after_failover() {
    let config = SimulationConfig { worker_count: 2, split_count: 50, ..BASE_CONFIG };
    let mut simulation = Simulation::new(1, config);
    simulation.submit_entries(
        "one",
        "a",
        "{from: shop.big, into: raw.big}, {from: shop.big, into: raw.big, target: b}",
    );
    simulation.advance_time(Duration::from_secs(3));
    simulation.change_leader();
    simulation.run_to_completion();
    assert_eq!(
        simulation.publish_counts,
        HashMap::from(["dwh/raw.big", "b/raw.big"].map(|table| (table.to_owned(), 1)))
    );
    assert_eq!((simulation.get_run_state("one"), simulation.holder_counts.len()), (Some(ExecutionState::Succeeded), 2));
}

#[test]
fn cancel_reports_tables_published_before_catalog_response_was_saved() {
    let config = SimulationConfig { max_connections: 1, ..BASE_CONFIG };
    let mut simulation = Simulation::new(1, config);
    simulation.submit_entries("one", "a", "{from: 'shop.*'}");
    let initial_record = simulation.scheduler.build_run_record("one").unwrap();
    simulation.run_to_completion();
    simulation.reports.clear();
    simulation.elect_leader_with(vec![initial_record]);
    while simulation.scheduler.build_run_record("one").unwrap().report.tables.is_empty() {
        simulation.advance_time(TICK_INTERVAL);
    }
    simulation.scheduler.cancel_run("one");
    simulation.run_to_completion();
    assert_eq!(
        Vec::from_iter(simulation.reports[0].tables.iter().map(|table| table.state)),
        [ExecutionState::Succeeded; 3]
    );
}

#[test]
fn wrong_password_on_one_worker_fails_table_without_retry() {
    let config = SimulationConfig { worker_count: 2, split_count: 50, ..BASE_CONFIG };
    let mut simulation = Simulation::new(1, config);
    simulation.injected_errors.insert(2, Error::permanent("wrong password").with_connection("a"));
    simulation.submit_job("one", "a", "big", 1);
    simulation.run_to_completion();
    assert_eq!(
        (simulation.reports[0].tables[0].error.as_deref(), simulation.injected_error_count),
        (Some("wrong password"), 1)
    );
}

#[test]
fn outage_timeout_fails_table_whose_executors_fail_alternately() {
    let config = SimulationConfig { worker_count: 2, split_count: 100, ..BASE_CONFIG };
    let mut simulation = Simulation::new(1, config);
    simulation.submit_job("one", "a", "big", 1);
    simulation.advance_time(Duration::from_secs(5));
    simulation.injected_errors = [1, 2].map(|worker| (worker, Error::transient("down").with_connection("dwh"))).into();
    simulation.advance_time(Duration::from_mins(4));
    assert_eq!(simulation.get_run_state("one"), None);
    simulation.advance_time(Duration::from_mins(2));
    assert_eq!(simulation.get_run_state("one"), Some(ExecutionState::Failed));
}

#[test]
fn load_fails_if_no_worker_has_both_connections() {
    let config = SimulationConfig { worker_count: 0, ..BASE_CONFIG };
    let mut simulation = Simulation::new(1, config);
    simulation.missing_connections = [(1, "a"), (2, "dwh")].into();
    (0..2).for_each(|_| simulation.add_worker());
    simulation.submit_job("divided", "a", "small", 1);
    simulation.submit_job("whole", "b", "small", 1);
    simulation.run_to_completion();
    assert_eq!(
        [simulation.get_run_state("divided"), simulation.get_run_state("whole")],
        [Some(ExecutionState::Failed), Some(ExecutionState::Succeeded)]
    );
    assert!(
        simulation.reports[0].tables[0].error.as_ref().unwrap().starts_with(r#"no worker knows both "a" and "dwh""#)
    );
}

#[test]
fn splits_are_distributed_evenly_over_workers_with_free_slots() {
    let config = SimulationConfig { worker_count: 4, max_connections: 32, split_count: 8, ..BASE_CONFIG };
    let mut simulation = Simulation::new(1, config);
    simulation.submit_job("one", "a", "big", 1);
    while simulation.holder_counts.is_empty() && simulation.scheduler.has_runs() {
        simulation.advance_time(TICK_INTERVAL);
    }
    assert_eq!(Vec::from_iter(simulation.workers.values().map(BTreeMap::len)), [2; 4]);
}

#[test]
fn large_cluster_loads_every_split() {
    let size = std::env::var("TAILRACE_SIMULATE").unwrap_or_else(|_| "100,20000".to_owned());
    let (workers, splits) = size.split_once(',').unwrap();
    let workers: u64 = workers.parse().unwrap();
    let splits: usize = splits.parse().unwrap();
    let started = Instant::now();
    let max_connections = workers as u32 * SLOTS;
    let config = SimulationConfig {
        worker_count: workers,
        max_connections,
        split_count: 1000,
        failure_one_in: 1000,
        leader_changes: 2,
    };
    let mut simulation = Simulation::new(1, config);
    (0..10).for_each(|run| simulation.submit_job(&format!("run{run}"), ["a", "b"][run % 2], "big", splits / 10_000));
    simulation.run_to_completion();
    assert_eq!(simulation.publish_counts.len(), splits / 1000);
    let retries: u32 = simulation.reports.iter().flat_map(|report| &report.tables).map(|table| table.retries).sum();
    println!("{workers} workers, {splits} splits, {retries} retries: {:.1?}", started.elapsed());
}
