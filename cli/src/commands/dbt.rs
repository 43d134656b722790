//! `dbt`: writes generated files into a project, without overwriting files that users have edited.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tailrace_config::{Job, from_yaml};
use tailrace_dbt::{GENERATED_DIRECTORY, GeneratedFile, ProjectDirectory, SOURCES_PATH};
use tailrace_model::{Error, LoadedTable, Result, RunAction, ids, map_join, normalize_name};

use super::{jobs, print_stdout, report_outcome};
use crate::args::{DbtArgs, GlobalArgs, JobArgs, WorkArgs};
use crate::files;
use crate::progress::print_message;

const HASH_HEADER_PREFIX: &str = "Written by Tailrace, and left alone once it is edited: ";
const JOBS_LINE_PREFIX: &str = "# Jobs: ";
/// `sources.yml` has every column and comment, so with a few thousand tables it exceeds the size limit for job files.
const MAX_GENERATED_BYTES: usize = 1 << 30;

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case", default)]
struct ProjectPaths {
    model_paths: Vec<PathBuf>,
    test_paths: Vec<PathBuf>,
    macro_paths: Vec<PathBuf>,
}

struct DbtProject<'a> {
    root: &'a Path,
    paths: ProjectPaths,
}

pub async fn run_dbt(global: &GlobalArgs, args: &DbtArgs) -> Result<i32> {
    let paths = files::parse_file(&args.project.join("dbt_project.yml"), |text| from_yaml(&text));
    let project = DbtProject { root: &args.project, paths: paths.map_err(|error| error.context("--project"))? };
    let jobs: Vec<_> =
        args.jobs.iter().map(|path| files::parse_file(path, |text| Job::parse(&text))).collect::<Result<_>>()?;
    let file_name = |path: &PathBuf| path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
    let names = jobs.iter().zip(&args.jobs).map(|(job, path)| job.name.clone().unwrap_or(file_name(path))).collect();
    project.check_has_all_jobs(&names)?;
    if let Some((name, _)) = args.param.iter().find(|(name, _)| jobs.iter().all(|job| !job.params.contains_key(name))) {
        return Err(Error::usage(format!("--param {name} is not among the `params` of these jobs")));
    }
    let mut loaded = Vec::new();
    for (job, path) in jobs.iter().zip(&args.jobs) {
        let param = args.param.iter().filter(|(name, _)| job.params.contains_key(name)).cloned().collect();
        let submission = JobArgs { job: path.clone(), param, table: Vec::new() }.to_submission(&RunAction::Catalog)?;
        let report = jobs::run_quietly(global, &WorkArgs::default(), &submission).await?;
        if !report.summary.state.is_success() {
            return Ok(report_outcome(&report));
        }
        for table in &report.tables {
            loaded.push(LoadedTable::deserialize(&table.detail)?);
        }
    }
    let targets: BTreeSet<_> = loaded.iter().map(|loaded| normalize_name(&loaded.table.target)).collect();
    if targets.len() != 1 {
        let hint = format!("the jobs' active tables have: [{}]", map_join(&targets, ", ", String::clone));
        return Err(Error::usage(format!("a dbt project has one target, and {hint}")));
    }
    let jobs_line = format!("{JOBS_LINE_PREFIX}{}", serde_json::to_string(&names)?);
    project.update_files(&tailrace_dbt::generate_files(&loaded, &jobs_line)?)
}

impl DbtProject<'_> {
    fn resolve_directory(&self, directory: ProjectDirectory) -> PathBuf {
        let (paths, default_name) = match directory {
            ProjectDirectory::Models => (&self.paths.model_paths, "models"),
            ProjectDirectory::Tests => (&self.paths.test_paths, "tests"),
            ProjectDirectory::Macros => (&self.paths.macro_paths, "macros"),
        };
        self.root.join(paths.first().map_or(Path::new(default_name), PathBuf::as_path))
    }

    /// Fails if `job_names` omits a previously generated job, whose events or table a core model would silently lose.
    fn check_has_all_jobs(&self, job_names: &BTreeSet<String>) -> Result<()> {
        let path = self.resolve_directory(ProjectDirectory::Models).join(SOURCES_PATH);
        let text = read_if_exists(&path)?.unwrap_or_default();
        let mut job_lists = text.lines().filter_map(|line| line.strip_prefix(JOBS_LINE_PREFIX));
        let previous = job_lists.find_map(|list| serde_json::from_str::<BTreeSet<String>>(list).ok());
        let Some(missing) = previous.iter().flatten().find(|name| !job_names.contains(*name)) else { return Ok(()) };
        let hint = format!("give it too or, to drop its models, delete {}", path.display());
        Err(Error::usage(format!("the project also has the job {missing}; {hint}")))
    }

    fn update_files(&self, generated: &[GeneratedFile]) -> Result<i32> {
        let mut paths = HashSet::new();
        let mut written_count = 0;
        let mut edited_count = 0;
        let mut removed_count = 0;
        for GeneratedFile { directory, path, text } in generated {
            let path = self.resolve_directory(*directory).join(path);
            let hash = ids::hash_json(text);
            let new_path = path.with_added_extension("new");
            let is_sql = path.extension().is_some_and(|extension| extension == "sql");
            let header = format!("{HASH_HEADER_PREFIX}{hash}");
            let contents = if is_sql { format!("{{# {header} #}}\n{text}") } else { format!("# {header}\n{text}") };
            match read_if_exists(&path)? {
                Some(existing) if parse_hash_header(&existing).is_some_and(|(stored_hash, _)| stored_hash == hash) => {
                    edited_count += usize::from(!is_unedited(&existing))
                }
                Some(existing) if !is_unedited(&existing) => {
                    if read_if_exists(&new_path)?.is_none_or(|existing| is_unedited(&existing)) {
                        files::write_atomically(&new_path, &contents)?;
                    }
                    let path = path.display();
                    print_message(format!("{path} was edited, so its new version is in {}", new_path.display()));
                    paths.insert(new_path);
                    edited_count += 1;
                }
                _ => files::write_atomically(&path, &contents).map(|()| written_count += 1)?,
            }
            paths.insert(path);
        }
        let roots = [ProjectDirectory::Models, ProjectDirectory::Tests]
            .map(|directory| self.resolve_directory(directory).join(GENERATED_DIRECTORY));
        let directories = roots.iter().flat_map(|root| ["", "staging", "core"].map(|name| root.join(name)));
        let entries = directories.flat_map(|directory| directory.read_dir().into_iter().flatten().flatten());
        for path in entries.map(|entry| entry.path()).filter(|path| !paths.contains(path)) {
            let Ok(text) = files::read_text(&path) else { continue };
            if is_unedited(&text) {
                files::remove_file(&path).map(|()| removed_count += 1)?;
            } else if parse_hash_header(&text).is_some() {
                let path = path.display();
                print_message(format!("{path} was edited, so it stays, though the jobs no longer generate it"));
            }
        }
        let counts = format!("{written_count} written, {edited_count} edited and kept; {removed_count} removed");
        print_stdout(&format!("{} files: {counts}\n", generated.len()))
    }
}

fn read_if_exists(path: &Path) -> Result<Option<String>> {
    path.exists().then(|| files::read_text_with_limit(path, MAX_GENERATED_BYTES)).transpose()
}

/// Returns the hash in the first line, and the text after that line.
fn parse_hash_header(text: &str) -> Option<(&str, &str)> {
    let (first_line, rest) = text.split_once('\n')?;
    Some((first_line.split_once(HASH_HEADER_PREFIX)?.1.split_whitespace().next()?, rest))
}

/// Also compares with LF line endings, since Git may have converted them to CRLF.
fn is_unedited(text: &str) -> bool {
    parse_hash_header(text)
        .is_some_and(|(hash, rest)| [rest, &rest.replace("\r\n", "\n")].iter().any(|rest| ids::hash_json(rest) == hash))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_file_may_exceed_job_size_limit() {
        let path = std::env::temp_dir().join(format!("tailrace-sources-{}.yml", ids::generate_random_hex(8)));
        let text = "#".repeat(tailrace_model::limits::MAX_JOB_BYTES + 1);
        files::write_atomically(&path, &text).unwrap();
        let contents = read_if_exists(&path);
        files::remove_file(&path).unwrap();
        assert_eq!(contents.unwrap().map(|contents| contents.len()), Some(text.len()));
    }
}
