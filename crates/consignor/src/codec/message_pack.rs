use consignor_transport::{HeaderBuf, Headers};

use super::tombstone::require_payload;
use super::traits::{CodecError, Decode, Encode};

/// The same limit as for JSON, so that a message cannot overflow the stack.
const MAX_DEPTH: usize = 128;

/// MessagePack, with field names, so that fields can be added to a struct. Decoding fails above a nesting depth of 127.
#[derive(Debug, Clone, Copy)]
pub struct MessagePack;

impl<M: serde::Serialize> Encode<M> for MessagePack {
    fn encode(message: &M, payload: &mut Vec<u8>, _: &mut HeaderBuf) -> Result<(), CodecError> {
        Ok(rmp_serde::encode::write_named(payload, message)?)
    }
}

impl<M: serde::de::DeserializeOwned> Decode<M> for MessagePack {
    fn decode(payload: Option<&[u8]>, _: Headers<'_>) -> Result<M, CodecError> {
        let mut deserializer = rmp_serde::Deserializer::new(require_payload(payload)?);
        deserializer.set_max_depth(MAX_DEPTH);
        let message = M::deserialize(&mut deserializer)?;
        // Almost any text starts with a byte that is a valid MessagePack integer, so trailing bytes are an error.
        if deserializer.get_ref().is_empty() {
            Ok(message)
        } else {
            Err("the payload has trailing bytes after the message".into())
        }
    }
}
