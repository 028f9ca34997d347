use consignor_transport::{HeaderBuf, Headers};

use super::tombstone::require_payload;
use super::traits::{CodecError, Decode, Encode};

/// Protocol Buffers, for `prost` messages. Decoding fails above a nesting depth of 100.
#[derive(Debug, Clone, Copy)]
pub struct Protobuf;

impl<M: prost::Message> Encode<M> for Protobuf {
    fn encode(message: &M, payload: &mut Vec<u8>, _: &mut HeaderBuf) -> Result<(), CodecError> {
        Ok(message.encode(payload)?)
    }
}

impl<M: prost::Message + Default> Decode<M> for Protobuf {
    fn decode(payload: Option<&[u8]>, _: Headers<'_>) -> Result<M, CodecError> {
        Ok(M::decode(require_payload(payload)?)?)
    }
}
