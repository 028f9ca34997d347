//! Tombstones, which are messages without a payload, for codecs that cannot represent `None`.

use consignor_transport::{HeaderBuf, Headers};

use super::traits::{CodecError, Decode, Encode};

/// Adapts the codec `C` to an `Option`, whose `None` is a tombstone. The JSON codec needs no adapter.
#[derive(Debug, Clone, Copy)]
pub struct OrTombstone<C>(std::marker::PhantomData<C>);

impl<M, C: Encode<M>> Encode<Option<M>> for OrTombstone<C> {
    fn encode(message: &Option<M>, payload: &mut Vec<u8>, headers: &mut HeaderBuf) -> Result<(), CodecError> {
        message.iter().try_for_each(|message| C::encode(message, payload, headers))
    }

    fn is_tombstone(message: &Option<M>, _: &[u8]) -> bool {
        message.is_none()
    }
}

impl<M, C: Decode<M>> Decode<Option<M>> for OrTombstone<C> {
    fn decode(payload: Option<&[u8]>, headers: Headers<'_>) -> Result<Option<M>, CodecError> {
        payload.map(|payload| C::decode(Some(payload), headers)).transpose()
    }
}

#[cfg(any(feature = "msgpack", feature = "protobuf", feature = "raw"))]
pub(super) fn require_payload(payload: Option<&[u8]>) -> Result<&[u8], CodecError> {
    payload.ok_or_else(|| "the message is a tombstone; use an `Option` as the message type, and wrap the codec in `OrTombstone`".into())
}
