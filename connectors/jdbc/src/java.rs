//! The command that starts the bridge: Java, the bridge's classes, and the driver's jars.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use tailrace_config::ConnectionSettings;
use tailrace_model::{Error, Result, StringList, ids};
use tokio::process::Command;

const JAVA_RELEASE: &str = "25";

const BRIDGE_SOURCES: [(&str, &str); 7] = [
    ("Bridge.java", include_str!("../bridge/Bridge.java")),
    ("Catalog.java", include_str!("../bridge/Catalog.java")),
    ("Failure.java", include_str!("../bridge/Failure.java")),
    ("Fetch.java", include_str!("../bridge/Fetch.java")),
    ("Secrets.java", include_str!("../bridge/Secrets.java")),
    ("Values.java", include_str!("../bridge/Values.java")),
    ("Wire.java", include_str!("../bridge/Wire.java")),
];

/// The JVM would otherwise write its warnings to standard output, which carries the rows.
const JVM_OPTIONS: [&str; 7] = [
    "-Xmx256m",
    "-XX:+UseSerialGC",
    "-XX:+ExitOnOutOfMemoryError",
    "-XX:+DisplayVMOutputToStderr",
    "-XX:-UsePerfData",
    "-Xlog:disable",
    "-Duser.timezone=UTC",
];

/// Treats an empty value as unset: it would mean the working directory, from which no class may be loaded.
fn read_path_variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|path| !path.is_empty())
}

fn build_java_command() -> Command {
    let home = read_path_variable("JAVA_HOME");
    let mut command = Command::new(home.map_or_else(|| "java".into(), |home| Path::new(&home).join("bin/java")));
    // A separate process group keeps Ctrl-C from reaching the JVM, so that the worker stops it.
    command.kill_on_drop(true).process_group(0);
    command
}

pub fn build_spawn_error(command: &Command, error: std::io::Error) -> Error {
    Error::permanent(format!(
        "a JDBC source needs Java, and {} cannot be started: {error}; install Java {JAVA_RELEASE} or newer, or set JAVA_HOME",
        command.as_std().get_program().display()
    ))
}

pub async fn build_bridge_command(settings: &ConnectionSettings) -> Result<Command> {
    let jars = resolve_jars(settings)?;
    let mut command = build_java_command();
    command.args(JVM_OPTIONS).args(StringList::as_slice_or_empty(&settings.java_options));
    let class_path = [vec![compile_bridge().await?.into_os_string()], jars].concat().join(OsStr::new(":"));
    command.arg("-cp").arg(class_path).arg("Bridge");
    Ok(command)
}

fn resolve_jars(settings: &ConnectionSettings) -> Result<Vec<OsString>> {
    let Some(StringList(jars)) = &settings.jars else { return Ok(Vec::from_iter(read_path_variable("CLASSPATH"))) };
    let resolve_jar = |jar: &String| match std::fs::File::open(jar).and_then(|file| file.metadata()) {
        Ok(metadata) if metadata.is_dir() => Ok(Path::new(jar).join("*").into()),
        Ok(_) => Ok(jar.into()),
        Err(error) => Err(Error::usage(format!("`jars`: cannot read {jar}: {error}"))),
    };
    jars.iter().map(resolve_jar).collect()
}

/// Returns the bridge's class directory. It is compiled on first use, so that building Tailrace needs no JDK.
async fn compile_bridge() -> Result<PathBuf> {
    static COMPILE_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let cache_home = read_path_variable("XDG_CACHE_HOME").map(PathBuf::from);
    let cache_home = cache_home.or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let cache_directory = cache_home.unwrap_or_default().join("tailrace");
    let class_directory = cache_directory.join(format!("bridge-{}", ids::hash_json(&BRIDGE_SOURCES)));
    let _guard = COMPILE_LOCK.lock().await;
    if class_directory.is_dir() {
        return Ok(class_directory);
    }
    let build_write_error =
        |error| Error::permanent(format!("cannot write to {}: {error}; set XDG_CACHE_HOME", cache_directory.display()));
    std::fs::create_dir_all(&cache_directory).map_err(build_write_error)?;
    let build_directory = tempfile::tempdir_in(&cache_directory).map_err(build_write_error)?;
    for (name, source) in BRIDGE_SOURCES {
        std::fs::write(build_directory.path().join(name), source).map_err(build_write_error)?;
    }
    let mut compiler = build_java_command();
    compiler.args(["-m", "jdk.compiler/com.sun.tools.javac.Main", "-proc:none"]);
    compiler.args(["-source", JAVA_RELEASE, "-target", JAVA_RELEASE, "-cp", "."]);
    compiler.args(BRIDGE_SOURCES.map(|(name, _)| name)).current_dir(build_directory.path());
    let output = compiler.output().await.map_err(|error| build_spawn_error(&compiler, error))?;
    if !output.status.success() {
        let output = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).replace('\n', " ");
        let requirement = format!("the JDBC bridge needs Java {JAVA_RELEASE} or newer with its compiler, as in a JDK");
        return Err(Error::permanent(output.trim()).context(requirement));
    }
    // Another process may have created the directory first.
    std::fs::rename(build_directory.path(), &class_directory)
        .or_else(|error| if class_directory.is_dir() { Ok(()) } else { Err(build_write_error(error)) })?;
    Ok(class_directory)
}
