use consignor_transport::{HeaderBuf, Headers};

use super::tombstone::require_payload;
use super::traits::{CodecError, Decode, Encode};

/// The unmodified payload, for a message type such as `Vec<u8>` or `Bytes`.
#[derive(Debug, Clone, Copy)]
pub struct Raw;

impl<M: AsRef<[u8]>> Encode<M> for Raw {
    fn encode(message: &M, payload: &mut Vec<u8>, _: &mut HeaderBuf) -> Result<(), CodecError> {
        payload.extend_from_slice(message.as_ref());
        Ok(())
    }
}

impl<M: From<Vec<u8>>> Decode<M> for Raw {
    fn decode(payload: Option<&[u8]>, _: Headers<'_>) -> Result<M, CodecError> {
        Ok(require_payload(payload)?.to_vec().into())
    }
}
