//! Independent clients that read a topic from its start, and then its new messages. They share no code
//! with the adapters.

#[cfg(feature = "aws")]
pub mod aws;
#[cfg(feature = "kafka")]
pub mod kafka;
#[cfg(feature = "nats")]
pub mod nats;
#[cfg(feature = "redis")]
pub mod redis;

use consignor_transport::async_trait;

use crate::judge::RawMessage;

/// Any error of an independent client.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// A reader of one topic's committed messages, which connects on first use.
#[async_trait]
pub trait Tail: Send {
    /// Makes the broker retain new messages for this reader, if it does not retain history.
    async fn register(&mut self) -> Result<(), BoxError> {
        Ok(())
    }

    /// Returns the next messages, in order per key. An empty result means that the reader is at the current end. After
    /// an error, the next call reconnects and resumes.
    async fn read(&mut self) -> Result<Vec<RawMessage>, BoxError>;

    /// Returns all messages up to the current end.
    async fn read_to_end(&mut self) -> Result<Vec<RawMessage>, BoxError> {
        let mut messages = Vec::new();
        loop {
            match self.read().await? {
                batch if batch.is_empty() => return Ok(messages),
                batch => messages.extend(batch),
            }
        }
    }
}

/// Decodes the `consignor-b64-` escape, which adapters apply to bytes that the broker cannot carry.
#[cfg(any(feature = "aws", feature = "nats"))]
fn unescape(text: &str) -> Result<Vec<u8>, BoxError> {
    use base64::Engine;
    match text.strip_prefix("consignor-b64-") {
        Some(encoded) => Ok(base64::engine::general_purpose::URL_SAFE_NO_PAD.decode(encoded)?),
        None => Ok(text.into()),
    }
}
