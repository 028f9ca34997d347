//! The traits that a codec implements.

use consignor_transport::{HeaderBuf, Headers};

/// Any error of a codec.
pub type CodecError = Box<dyn std::error::Error + Send + Sync>;

/// A codec that encodes messages of type `M`.
pub trait Encode<M>: 'static {
    /// Appends the message's bytes to `payload`, which is empty, and may add headers.
    fn encode(message: &M, payload: &mut Vec<u8>, headers: &mut HeaderBuf) -> Result<(), CodecError>;

    /// Whether the message, which encoded to `payload`, is published as a tombstone, without a payload.
    fn is_tombstone(_message: &M, _payload: &[u8]) -> bool {
        false
    }
}

/// A codec that decodes messages of type `M`.
pub trait Decode<M>: 'static {
    /// Decodes one message. The payload of a tombstone is `None`.
    fn decode(payload: Option<&[u8]>, headers: Headers<'_>) -> Result<M, CodecError>;
}
