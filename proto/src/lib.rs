//! The gRPC contract, and how a client finds the leader.

mod convert;
mod dial;
pub mod flight;
pub mod internal;

pub use dial::{AuthenticatedClient, Dialer};
use serde::Serialize;
use tailrace_config::{Job, RunRequest};
use tailrace_model::{Error, ErrorKind, RereadMode, Result, RunAction, format_error_chain};
use tonic::{Code, Status};

tonic::include_proto!("tailrace.v2");

/// For gRPC server reflection.
pub const FILE_DESCRIPTOR_SET: &[u8] = tonic::include_file_descriptor_set!("descriptor");

pub fn to_json_bytes(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("plain data serialises")
}

impl SubmitRequest {
    pub fn new(run_id: String, job: String, action: &RunAction) -> Self {
        let positions = if let RunAction::SetState(values) = action { values.clone() } else { Default::default() };
        let positions = positions.into_iter().map(|(table, value)| TablePosition { table, value }).collect();
        Self { run_id, job, action: convert::encode_action(action).into(), positions, ..Self::default() }
    }

    pub fn parse(&self) -> Result<RunRequest> {
        let action = convert::decode_action(self)?;
        let reread = match (self.backfill, self.repair) {
            (true, true) => return Err(Error::usage("`backfill` and `repair` cannot both be set")),
            (true, false) => Some(RereadMode::Backfill),
            (false, repair) => repair.then_some(RereadMode::Repair),
        };
        let job = Job::parse(&self.job)?;
        let offsets = (!self.offsets.is_empty()).then(|| self.offsets.parse()).transpose()?;
        let Self { run_id, params, tables, adopt, full_refresh, follow, .. } = self.clone();
        let params = params.into_iter().collect();
        Ok(RunRequest { run_id, job, params, tables, adopt, full_refresh, reread, follow, offsets, action })
    }
}

pub fn to_status(error: Error) -> Status {
    let is_run_id_taken = error.code == Some(tailrace_model::Code::RunIdTaken);
    match error.kind {
        ErrorKind::Usage if is_run_id_taken => Status::already_exists(error.message),
        ErrorKind::Usage => Status::invalid_argument(error.message),
        ErrorKind::Permanent => Status::failed_precondition(error.message),
        _ => Status::unavailable(error.message),
    }
}

/// A transient error means that the caller should find the leader and retry.
pub fn to_error(status: Status) -> Error {
    let cause = std::error::Error::source(&status).map_or_else(|| status.message().to_owned(), format_error_chain);
    Error::permanent(match status.code() {
        Code::InvalidArgument | Code::NotFound | Code::AlreadyExists => return Error::usage(cause),
        Code::Unauthenticated => "the coordinator refused the token; set TAILRACE_TOKEN or --token-file",
        Code::Unimplemented => "the coordinator is of another version of Tailrace; upgrade both to the same one",
        Code::FailedPrecondition | Code::OutOfRange => cause.as_str(),
        _ => return Error::transient(cause),
    })
}
