//! dbt sources, models and tests for the tables that jobs have loaded. No I/O.

mod deletes;
mod entity;
mod events;
mod jinja;
mod model;
mod singular_tests;
mod sources;
mod staging_model;

use entity::Entity;
use staging_model::StagingModel;
use tailrace_model::{LoadedTable, Result};

/// A top-level directory of a dbt project.
#[derive(Clone, Copy)]
pub enum ProjectDirectory {
    Models,
    Tests,
    Macros,
}

pub struct GeneratedFile {
    pub directory: ProjectDirectory,
    /// Relative to `directory`.
    pub path: String,
    pub text: String,
}

/// All generated files except the macros are in a subdirectory of this name.
pub const GENERATED_DIRECTORY: &str = "tailrace";
pub const SOURCES_PATH: &str = "tailrace/sources.yml";

/// `jobs_line` is the comment in `sources.yml` that lists the jobs for which the files are generated.
pub fn generate_files(loaded: &[LoadedTable], jobs_line: &str) -> Result<Vec<GeneratedFile>> {
    use ProjectDirectory::{Macros, Models, Tests};

    let tables = StagingModel::build_all(loaded);
    let entities = Entity::build_all(&tables)?;
    let sources = format!("{jobs_line}\n{}", sources::render_sources(&tables));
    let macros = include_str!("macros.sql").to_owned();
    let mut files = vec![
        GeneratedFile { directory: Models, path: SOURCES_PATH.to_owned(), text: sources },
        GeneratedFile { directory: Macros, path: "tailrace.sql".to_owned(), text: macros },
    ];
    let mut add_file = |directory, path: String, text| {
        files.push(GeneratedFile { directory, path: format!("{GENERATED_DIRECTORY}/{path}"), text });
    };
    for table in tables.iter().filter(|table| !table.first_entry().table.is_raw()) {
        let view = &table.view_name;
        add_file(Models, format!("staging/{view}.sql"), table.render_view());
        if let Some(sql) = singular_tests::build_unique_key_test(table) {
            add_file(Tests, format!("{view}_key.sql"), sql);
        }
        if table.is_event_table() {
            add_file(Tests, format!("{view}_fits.sql"), singular_tests::build_value_test(table, &entities));
        }
    }
    for entity in &entities {
        add_file(Models, format!("core/{}.sql", entity.name), model::render_model(entity));
    }
    Ok(files)
}
