//! The server's reply to a publish.

use async_nats::{Message, StatusCode};
use serde::Deserialize;

use crate::error::ApiError;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct PublishReply<'a> {
    pub(crate) error: Option<ApiError>,
    /// `ack`, `gap` or `err`, in an intermediate reply of fast ingest.
    #[serde(rename = "type")]
    pub(crate) kind: Option<&'a str>,
    stream: Option<serde::de::IgnoredAny>,
    /// The stream sequence, or the sequence within the fast-ingest batch if `kind` is set.
    #[serde(rename = "seq")]
    pub(crate) sequence: u64,
    #[serde(rename = "duplicate")]
    pub(crate) is_duplicate: bool,
    /// The number of stored messages of a batch.
    #[serde(rename = "count")]
    pub(crate) stored_count: usize,
}

impl<'a> PublishReply<'a> {
    /// An unparsable reply, such as one from a core NATS subscriber, is neither a confirmation nor a rejection.
    pub(crate) fn parse(reply: &'a Message) -> Self {
        if reply.status == Some(StatusCode::NO_RESPONDERS) {
            return Self { error: Some(ApiError::no_responders()), ..Self::default() };
        }
        serde_json::from_slice(&reply.payload).unwrap_or_default()
    }

    pub(crate) fn is_stored(&self) -> bool {
        self.error.is_none() && self.stream.is_some()
    }
}
