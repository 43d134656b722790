//! The command line. Secrets have no options, so that they never appear in `--help` or in a process list.

use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};

#[derive(Parser)]
#[command(name = "tailrace", version, about = "Loads a Greenplum warehouse in parallel, exactly once")]
#[command(mut_args(|arg| arg.hide_env_values(true)), mut_subcommands(|command| command.mut_args(|arg| arg.hide_env_values(true))))]
pub struct Cli {
    #[command(flatten)]
    pub global: GlobalArgs,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Options of every command")]
pub struct GlobalArgs {
    /// Named connections; a name that is not there is looked up in TAILRACE_CONN_<NAME>
    #[arg(long, global = true, env = "TAILRACE_CONNECTIONS", value_name = "FILE")]
    pub connections: Option<PathBuf>,
    /// The cluster's coordinators
    #[arg(long, global = true, env = "TAILRACE_COORDINATOR", value_name = "URL[,URL]", value_delimiter = ',')]
    pub coordinator: Vec<String>,
    /// The cluster's token; TAILRACE_TOKEN can hold the token itself
    #[arg(long, global = true, env = "TAILRACE_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// The authority that signed the coordinators' certificates [default: the system's]
    #[arg(long, global = true, env = "TAILRACE_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// This process's certificate, as a server and as a client
    #[arg(long, global = true, env = "TAILRACE_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, global = true, env = "TAILRACE_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
    /// Allow the cluster's traffic, token included, to leave this machine unencrypted
    #[arg(long, global = true, env = "TAILRACE_NO_TLS")]
    pub no_tls: bool,
    /// How logs are written to stderr; TAILRACE_LOG sets their level
    #[arg(long, global = true, env = "TAILRACE_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a job in this process
    Run(ExecuteArgs),
    /// Run a job on the cluster
    Submit {
        #[command(flatten)]
        load: LoadArgs,
        /// Wait for the end; Ctrl-C cancels the run
        #[arg(long)]
        wait: bool,
    },
    /// Validate a job file without connecting to anything
    Check(JobArgs),
    /// Print a job with its wildcards and `tables_from` expanded
    Resolve(JobArgs),
    /// Show the splits, DDL, types, load path and missing grants of a job; writes nothing
    Plan(ExecuteArgs),
    /// Compare each target with its source, by checksums of key ranges
    Verify {
        #[command(flatten)]
        report: ReportArgs,
        /// Load the rows that differ
        #[arg(long)]
        repair: bool,
        #[command(flatten)]
        work: WorkArgs,
    },
    /// Print a job for a database, for some of its schemas, or for a topic
    Discover(DiscoverArgs),
    /// Show or change the positions from which incremental loads resume
    #[command(subcommand)]
    State(StateCommand),
    /// Write dbt sources, staging and core models, and tests for the tables that jobs have loaded
    Dbt(DbtArgs),
    /// Print the JSON Schema of job files, for editors
    Schema,
    /// List the cluster's runs, the newest first
    Runs {
        /// How many to list
        #[arg(long, default_value = "50")]
        limit: u32,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Show a run's progress or its report
    Status(RunArgs),
    /// Cancel a run; tables that it has published stay
    Cancel(RunArgs),
    /// Start a finished run again, loading only what is missing
    Retry {
        #[command(flatten)]
        run: RunArgs,
        /// Wait for the end; Ctrl-C cancels the run
        #[arg(long)]
        wait: bool,
    },
    /// List the cluster's workers
    Workers(OutputArgs),
    /// Test that a Greenplum's segments can fetch rows from every worker, or from this process
    Probe {
        /// The target's connection
        connection: String,
        #[command(flatten)]
        output: OutputArgs,
        #[command(flatten)]
        work: WorkArgs,
    },
    /// Serve as a coordinator; several may run, and one leads
    Coordinator(CoordinatorArgs),
    /// Serve as a worker; SIGTERM drains it
    Worker(WorkerArgs),
}

#[derive(Subcommand)]
pub enum StateCommand {
    /// Show each table's position
    Show(ReportArgs),
    /// Set the cursor value, inclusive, or the offsets from which --table resumes
    Set {
        #[command(flatten)]
        report: ReportArgs,
        /// A value of the cursor column, or what --offsets takes
        #[arg(required_unless_present = "forget", requires = "table", allow_negative_numbers = true)]
        value: Option<String>,
        /// Forget the position instead
        #[arg(long, conflicts_with = "value", requires = "table")]
        forget: bool,
    },
    /// Set many positions from a YAML or JSON file that maps table names to cursor values
    Import {
        #[command(flatten)]
        report: ReportArgs,
        file: PathBuf,
    },
    /// Remove a capture's replication slot and publication from the source, and forget its tables' positions
    DropCapture(ReportArgs),
}

#[derive(Args, Clone, Copy)]
pub struct OutputArgs {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct JobArgs {
    /// The job file
    pub job: PathBuf,
    /// A value for one of the job's `params`
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    pub param: Vec<(String, String)>,
    /// Only this table, by its source or target name; may be repeated
    #[arg(long, value_name = "NAME")]
    pub table: Vec<String>,
}

#[derive(Args)]
pub struct ReportArgs {
    #[command(flatten)]
    pub job: JobArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct LoadArgs {
    #[command(flatten)]
    pub report: ReportArgs,
    /// Names the run: repeating it loads only what is missing [default: a new one]
    #[arg(long, env = "TAILRACE_RUN_ID", value_name = "ID")]
    pub run_id: Option<String>,
    /// Take over tables that have rows which Tailrace did not load
    #[arg(long)]
    pub adopt: bool,
    /// Empty incremental tables, and reload them from the start
    #[arg(long)]
    pub full_refresh: bool,
    /// Read the whole source again and upsert it, keeping the rows that it no longer has
    #[arg(long)]
    pub backfill: bool,
    /// For a topic or a capture: keep loading until interrupted
    #[arg(long)]
    pub follow: bool,
    /// For a topic: resume from earliest, latest, a time, PARTITION=OFFSET[,...], group:NAME, raw or rejects
    #[arg(long, value_name = "WHERE")]
    pub offsets: Option<String>,
}

#[derive(Args)]
pub struct ExecuteArgs {
    #[command(flatten)]
    pub load: LoadArgs,
    #[command(flatten)]
    pub work: WorkArgs,
}

#[derive(Args)]
pub struct RunArgs {
    /// The run's id
    pub id: String,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Args)]
pub struct DiscoverArgs {
    /// A connection's name, or a URL
    pub source: String,
    /// Only this schema; may be repeated
    #[arg(long, value_name = "NAME")]
    pub schema: Vec<String>,
    /// Inspect the files that match this path or glob
    #[arg(long, value_name = "PATH", conflicts_with_all = ["schema", "topic"])]
    pub files: Option<String>,
    /// Sample this Kafka topic
    #[arg(long, value_name = "NAME", conflicts_with = "schema")]
    pub topic: Option<String>,
    /// The path of the aggregate's name in a message, or header:NAME [default: a guess]
    #[arg(long, value_name = "PATH")]
    pub route_by: Vec<String>,
    /// The path of the object that holds the columns [default: a guess]
    #[arg(long, value_name = "PATH")]
    pub payload: Option<String>,
    /// Write a job with `capture: log`, for the tables that allow it
    #[arg(long, conflicts_with_all = ["files", "topic", "job"])]
    pub capture: bool,
    /// The connection to name as the job's target
    #[arg(long, value_name = "NAME", default_value = "dwh")]
    pub target: String,
    /// Add the tables that this job file lacks to it, as `active: false`
    #[arg(long, value_name = "FILE")]
    pub job: Option<PathBuf>,
}

#[derive(Args)]
pub struct DbtArgs {
    /// All of the project's job files
    #[arg(required = true)]
    pub jobs: Vec<PathBuf>,
    /// The directory that contains dbt_project.yml
    #[arg(long, value_name = "DIR")]
    pub project: PathBuf,
    /// A value for one of the jobs' `params`
    #[arg(long, value_name = "NAME=VALUE", value_parser = parse_name_value)]
    pub param: Vec<(String, String)>,
}

#[derive(Args, Default)]
pub struct WorkArgs {
    /// How many tasks may run at once [default: 8, or the number of cores if greater]
    #[arg(long, env = "TAILRACE_SLOTS", value_name = "N")]
    pub slots: Option<NonZeroU32>,
    /// Where Greenplum's segments fetch rows [default: a free port on the route to Greenplum]
    #[arg(long, env = "TAILRACE_GPFDIST_LISTEN", value_name = "ADDR")]
    pub gpfdist_listen: Option<SocketAddr>,
    /// The address by which the segments reach that port
    #[arg(long, env = "TAILRACE_GPFDIST_ADVERTISE", value_name = "HOST[:PORT]")]
    pub gpfdist_advertise: Option<String>,
    /// Serve gpfdists with this certificate
    #[arg(long, env = "TAILRACE_GPFDIST_CERT", value_name = "FILE", requires_all = ["gpfdist_key", "gpfdist_client_ca"])]
    pub gpfdist_cert: Option<PathBuf>,
    /// The key of --gpfdist-cert
    #[arg(long, env = "TAILRACE_GPFDIST_KEY", value_name = "FILE", requires = "gpfdist_cert")]
    pub gpfdist_key: Option<PathBuf>,
    /// The authority that signed the segments' client certificates
    #[arg(long, env = "TAILRACE_GPFDIST_CLIENT_CA", value_name = "FILE", requires = "gpfdist_cert")]
    pub gpfdist_client_ca: Option<PathBuf>,
    /// Allow rows to go to the segments unencrypted
    #[arg(long, env = "TAILRACE_GPFDIST_NO_TLS")]
    pub gpfdist_no_tls: bool,
}

#[derive(Args)]
pub struct ServerArgs {
    /// Where to serve gRPC and /metrics [default: 127.0.0.1:7420, or 127.0.0.1:0 for a worker]
    #[arg(long, env = "TAILRACE_LISTEN", value_name = "ADDR")]
    pub listen: Option<SocketAddr>,
    /// Accept only clients whose certificates this authority signed
    #[arg(long, env = "TAILRACE_TLS_CLIENT_CA", value_name = "FILE")]
    pub tls_client_ca: Option<PathBuf>,
}

#[derive(Args)]
pub struct CoordinatorArgs {
    /// etcd's client URLs
    #[arg(long, env = "TAILRACE_ETCD", value_name = "URL[,URL]", value_delimiter = ',', required = true)]
    pub etcd: Vec<String>,
    #[command(flatten)]
    pub server: ServerArgs,
    /// Where in etcd this cluster keeps its keys
    #[arg(long, env = "TAILRACE_ETCD_PREFIX", value_name = "PREFIX", default_value = "/tailrace")]
    pub etcd_prefix: String,
    /// The authority that signed etcd's certificates [default: the system's]
    #[arg(long, env = "TAILRACE_ETCD_CA", value_name = "FILE")]
    pub etcd_ca: Option<PathBuf>,
    /// The client certificate for etcd
    #[arg(long, env = "TAILRACE_ETCD_CERT", value_name = "FILE", requires = "etcd_key")]
    pub etcd_cert: Option<PathBuf>,
    /// The key of --etcd-cert
    #[arg(long, env = "TAILRACE_ETCD_KEY", value_name = "FILE", requires = "etcd_cert")]
    pub etcd_key: Option<PathBuf>,
    /// The etcd user, whose password is in TAILRACE_ETCD_PASSWORD
    #[arg(long, env = "TAILRACE_ETCD_USER", value_name = "NAME")]
    pub etcd_user: Option<String>,
    /// How long an unresponsive leader or worker is still considered alive
    #[arg(long, env = "TAILRACE_LEASE", value_name = "TIME", default_value = "5s", value_parser = parse_lease_ttl)]
    pub lease: Duration,
    /// How many runs to keep in the history
    #[arg(long, env = "TAILRACE_KEEP_RUNS", value_name = "N", default_value = "10000")]
    pub keep_runs: NonZeroUsize,
}

#[derive(Args)]
pub struct WorkerArgs {
    #[command(flatten)]
    pub server: ServerArgs,
    /// Shown in listings and reports [default: the host's name and the process id]
    #[arg(long, env = "TAILRACE_NAME")]
    pub name: Option<String>,
    /// The address by which Flight clients reach --listen [default: that address, or the host's name and its port]
    #[arg(long, env = "TAILRACE_ADVERTISE", value_name = "HOST:PORT")]
    pub advertise: Option<String>,
    /// How long to let running tasks continue after SIGTERM
    #[arg(long, env = "TAILRACE_DRAIN_TIMEOUT", value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
    pub drain_timeout: Duration,
    #[command(flatten)]
    pub work: WorkArgs,
}

fn parse_name_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write NAME=VALUE")
}

fn parse_lease_ttl(text: &str) -> Result<Duration, &'static str> {
    let lease = humantime::parse_duration(text).ok().filter(|lease| (1..=3600).contains(&lease.as_secs()));
    lease.ok_or("write a time from 1s to 1h")
}
