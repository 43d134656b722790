use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tailrace_model::{CatalogResponse, ListedTable, LoadMode, RejectLimit, SqlRegion, TableName, split_regions};

use super::*;

fn expand_job(tables: &str, param_overrides: &[(&str, &str)]) -> Result<JobExpansion> {
    let param_overrides = param_overrides.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
    JobExpansion::new(&Job::parse(&format!("source: a\ntarget: b\n{tables}"))?, &param_overrides)
}

fn get_error_message(tables: &str) -> String {
    expand_job(tables, &[]).unwrap_err().message
}

#[test]
fn unknown_key_error_has_line_and_suggestion() {
    let message = get_error_message("tables:\n  - from: s.t\n    replace_were: x");
    assert_eq!(message, "line 5: unknown key \"replace_were\"; did you mean \"replace_where\"?");
}

#[test]
fn entries_that_would_lose_or_duplicate_rows_are_rejected() {
    let cases = [
        ("[{from: s.t, where: x > 1}]", "state `mode`"),
        ("[{from: s.a, into: s.t}, {from: s.b, into: s.t}]", "both go into s.t"),
        ("[{from: s.a, into: s.t, mode: append}, {from: s.b, into: s.t}]", "both go into s.t"),
        ("[{from: s.a, mode: append}, {from: s.a, mode: append}]", "twice"),
        ("[{from: s.a, target: a}]", "into itself"),
        ("[{from: s.a, needs: b}, {from: s.b, needs: s.a}]", "s.a needs s.b needs s.a"),
        ("[{from: s.a, after: 'select 1; commit'}]", "COMMIT is not allowed"),
        ("[{from: s.a, mode: append, where: 'x = {{ y }}'}]", "unknown parameter \"y\""),
    ];
    for (tables, expected) in cases {
        let message = get_error_message(&format!("tables: {tables}"));
        assert!(message.contains(expected), "{tables}: {message}");
    }
}

#[test]
fn explicit_entry_overrides_wildcard() {
    let job = "defaults: {into: 'dwh.{source}__{schema}__{table}'}\n\
               tables: [{from: 's.*', except: ['tmp_*']}, {from: s.b, mode: append}, {from: s.c, active: false}]";
    let mut expansion = expand_job(job, &[]).unwrap();
    let build_listed_table =
        |table| ListedTable { name: TableName::new("s", table), stores_rows: true, in_search_path: false };
    expansion
        .apply_catalog_response(CatalogResponse::Tables(["a.1", "b", "c", "tmp_d"].map(build_listed_table).into()))
        .unwrap();
    let tables: Vec<_> =
        expansion.select_tables(&[]).unwrap().into_iter().map(|(table, _)| (table.into, table.mode)).collect();
    let expected = [("a__s__a.1", LoadMode::Replace), ("a__s__b", LoadMode::Append)];
    assert_eq!(tables, expected.map(|(table, mode)| (TableName::new("dwh", table), mode)));
}

#[test]
fn readers_depend_only_on_the_entry_that_writes_the_table() {
    let format_export_entry = |target| format!("{{source: B, from: raw.t, target: {target}, needs: raw.t}}");
    let job = format!(
        "tables: [{}, {{from: s.t, into: raw.t}}, {}]",
        format_export_entry("lake"),
        format_export_entry("marts")
    );
    let tables = expand_job(&job, &[]).unwrap().select_tables(&[]).unwrap();
    assert_eq!(Vec::from_iter(tables.into_iter().map(|(_, needs)| needs)), [vec![1], vec![], vec![1]]);
}

#[test]
fn path_without_extension_is_preserved() {
    let expansion = expand_job("tables: [{from: ./export, into: raw.t}]", &[]).unwrap();
    let tables = expansion.select_tables(&["./export".to_owned()]).unwrap();
    assert_eq!(tables[0].0.config.from.as_deref(), Some("./export"));
}

#[test]
fn resolved_job_preserves_unroutable_message_limit() {
    let job = "source: a\ntarget: b\ntopic: t\nroute_by: kind\ndefaults: {max_rejects: 0}\ntables: [{from: x}]";
    let job = Job::parse(job).unwrap();
    let param_overrides = BTreeMap::new();
    let get_first_table =
        |job: &Job| JobExpansion::new(job, &param_overrides).unwrap().select_tables(&[]).unwrap().remove(0).0;
    let resolved = job.with_tables(vec![get_first_table(&job).config], &param_overrides).unwrap();
    assert_eq!(get_first_table(&resolved).get_subscription().unwrap().topic.max_rejects, Some(RejectLimit::Rows(0)));
}

#[test]
fn scalars_preserve_original_text() {
    let job = Job::parse("params: {a: 007, b: 1.10, c: no, d: 2024-01-01}\ntables: [{from: t}]").unwrap();
    let values: Vec<_> = job.params.into_values().map(|value| value.unwrap().0).collect();
    assert_eq!(values, ["007", "1.10", "no", "2024-01-01"]);
}

#[test]
fn job_round_trips_through_yaml_and_json() {
    let job = "tables: [{from: t, key: id, max_rejects: 0.5%, max_shrink: 0.1, initial: 010, columns: {a: int}}]";
    let job = Job::parse(job).unwrap();
    assert_eq!(Job::parse(&crate::to_yaml(&job)).unwrap(), job);
    assert_eq!(serde_json::from_str::<Job>(&serde_json::to_string(&job).unwrap()).unwrap(), job);
}

const SAMPLE_JOB: &str = "name: n\nparams: {day: '1'}\ndefaults:\n  into: d.x_{schema}__{table}\ntables:\n  - from: s.*\n  \
    - query: select $a$x$a$, E'\\'' /* c */ from t where d = {{ day }}\n    into: \"d.\\\"q\\\"\"\n    mode: replace\n    \
    columns: {a: 'numeric(15,2)[]'}\n    max_rejects: 1%\n    needs: [s.*]\n";

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn parameter_cannot_inject_sql(value in r#"['"\\;()$a{}/*\n-]{0,8}"#) {
        let job = Job { params: BTreeMap::from([("p".to_owned(), Some(Scalar(value)))]), ..Job::default() };
        let sql = Params::bind(&job, &BTreeMap::new()).unwrap().substitute_in_sql(r#"e{{p}} '{{ p }}' E'{{p}}' "{{p}}" '{{1}}'"#).unwrap();
        let code: String = split_regions(&sql).unwrap().iter().filter(|(region, _)| *region == SqlRegion::Code).map(|(_, text)| *text).collect();
        prop_assert_eq!(code, "e   E  ");
    }

    #[test]
    fn mutated_job_parses_or_returns_usage_error(edits in prop::collection::vec((any::<prop::sample::Index>(), 0..4_usize, r#"[\PC\n\t]|[{}\[\]'"$*&:.()-]"#), 1..6)) {
        let mut text: Vec<char> = SAMPLE_JOB.chars().collect();
        for (position, removed, inserted) in edits {
            let position = position.index(text.len());
            text.splice(position..(position + removed).min(text.len()), inserted.chars());
        }
        if let Err(error) = expand_job(&String::from_iter(text), &[]) {
            prop_assert!(error.kind == tailrace_model::ErrorKind::Usage && !error.message.is_empty());
        }
    }
}
