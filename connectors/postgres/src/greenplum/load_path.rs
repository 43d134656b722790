//! Chooses between `COPY`, text through the segments, and native rows through the segments.

use tailrace_codec::text::native::FORMAT_VERSION;
use tailrace_model::{Error, ErrorKind, LoadPath, Result, TableSpec};
use tokio_postgres::error::SqlState;

use super::segments::SegmentLoader;
use crate::client::{Client, READ_COMMITTED, classify_error};

/// An external table's text costs the segments almost four times what `COPY` costs the coordinator. Fewer segments than
/// this are therefore slower than the coordinator.
const MIN_SEGMENTS_FOR_TEXT: u32 = 4;

/// A load path, and a note if it is a fallback.
type PathChoice = (LoadPath, Option<String>);

/// The properties of a load that decide its path.
#[derive(Clone, Copy)]
pub struct LoadProfile<'a> {
    pub table: &'a TableSpec,
    pub is_large: bool,
    /// Whether `COPY` would need a staging table that the other paths do not.
    pub avoids_copy: bool,
}

impl SegmentLoader {
    /// Returns the load path predicted from the catalog, without probing.
    pub async fn predict_load_path(&self, client: &Client, profile: LoadProfile<'_>) -> Result<PathChoice> {
        self.resolve_load_path(client, profile, false).await
    }

    /// Returns the load path to use now. It may probe the segments, so it must be called outside a transaction.
    pub async fn choose_load_path(&self, client: &Client, profile: LoadProfile<'_>) -> Result<PathChoice> {
        self.resolve_load_path(client, profile, true).await
    }

    async fn resolve_load_path(&self, client: &Client, profile: LoadProfile<'_>, probes: bool) -> Result<PathChoice> {
        let requested = profile.table.config.load_path.unwrap_or_default();
        let (path, note) = match requested {
            LoadPath::Segments | LoadPath::Native if !client.is_greenplum => {
                let message =
                    format!("`load_path: {requested}` needs Greenplum, and this target is PostgreSQL; use `auto`");
                return Err(Error::permanent(message));
            }
            LoadPath::Native if let Some(reason) = check_extension(client, probes).await? => {
                return Err(Error::permanent(format!("`load_path: native` cannot be used, because {reason}")));
            }
            LoadPath::Auto if client.is_greenplum && profile.is_large => {
                choose_fastest(client, profile, probes).await?
            }
            _ => (requested.max(LoadPath::Copy), None),
        };
        let blocking_reason = match path {
            LoadPath::Copy => None,
            _ if probes => self.check_connectivity(client).await?,
            _ => self.check_prerequisites(client).await?,
        };
        match blocking_reason {
            None => Ok((path, note)),
            Some(reason) if requested != LoadPath::Auto => Err(Error::permanent(reason)),
            Some(reason) => {
                Ok((LoadPath::Copy, Some(format!("going through COPY instead of the segments, because {reason}"))))
            }
        }
    }
}

async fn choose_fastest(client: &Client, profile: LoadProfile<'_>, probes: bool) -> Result<PathChoice> {
    let Some(reason) = check_extension(client, probes).await? else { return Ok((LoadPath::Native, None)) };
    let cluster_info = client.get_cluster_info().await?;
    let prefers_segments = cluster_info.segment_count >= MIN_SEGMENTS_FOR_TEXT || profile.avoids_copy;
    let note = cluster_info.has_extension.then(|| format!("the extension is not used, because {reason}"));
    Ok((if prefers_segments { LoadPath::Segments } else { LoadPath::Copy }, note))
}

/// Returns why the extension cannot be used. With `probes`, every segment must load a library of the right version.
async fn check_extension(client: &Client, probes: bool) -> Result<Option<String>> {
    if !client.is_unicode {
        return Ok(Some(format!("the database's encoding is {}, and the extension needs UTF8", client.encoding)));
    }
    if !client.get_cluster_info().await?.has_extension {
        return Ok(Some(
            "the database lacks the extension; have an administrator run CREATE EXTENSION tailrace".into(),
        ));
    }
    if !probes {
        return Ok(None);
    }
    let query = format!(
        "SELECT version FROM (SELECT pg_catalog.tailrace_get_format_version() AS version FROM gp_dist_random('gp_id')) v \
         WHERE version IS DISTINCT FROM {FORMAT_VERSION}"
    );
    let result = client.try_query(&format!("{}{query};COMMIT", client.build_begin_sql(READ_COMMITTED))).await;
    let result = result.map_err(|error| match error.code() {
        // A missing library would otherwise be retried, like a segment that is down.
        Some(&SqlState::UNDEFINED_FILE) => classify_error(error).with_kind(ErrorKind::Permanent),
        _ => client.add_queue_context(classify_error(error)),
    });
    let cause = match client.rollback_on_error(result).await {
        Ok(rows) if rows.is_empty() => return Ok(None),
        Ok(rows) => {
            format!("it reads format {}, and this Tailrace writes format {FORMAT_VERSION}", rows[0].get_text("version"))
        }
        Err(error) if error.kind == ErrorKind::Permanent => format!("its library fails ({error})"),
        Err(error) => return Err(error),
    };
    Ok(Some(format!("{cause}; install this release's extension on every host")))
}
