//! The scheduler, the leader that drives it, and the server that keeps its state in etcd.

mod etcd;
mod flight;
mod leader;
mod scheduler;
mod service;
pub mod status;

pub use etcd::EtcdConfig;
pub use leader::Leader;
pub use service::Coordinator;
