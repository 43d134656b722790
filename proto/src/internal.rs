//! The calls that workers make to the leader.

tonic::include_proto!("tailrace.internal");

impl WorkerMessage {
    pub fn encode_payload(message: &impl serde::Serialize) -> Self {
        Self { payload: crate::to_json_bytes(message) }
    }

    pub fn decode_payload<T: serde::de::DeserializeOwned>(&self) -> tailrace_model::Result<T> {
        Ok(serde_json::from_slice(&self.payload)?)
    }
}
