use std::any::type_name;

use consignor_transport::{HeaderBuf, Headers};

use super::traits::{CodecError, Decode, Encode};

/// The UTF-8 byte order mark, which .NET and Windows tools write, and RFC 8259 lets a parser ignore.
const BOM: &[u8] = "\u{feff}".as_bytes();

/// The default codec. The `None` of an `Option<T>` is a tombstone. Decoding fails above a nesting depth of 127.
#[derive(Debug, Clone, Copy)]
pub struct Json;

impl<M: serde::Serialize> Encode<M> for Json {
    fn encode(message: &M, payload: &mut Vec<u8>, _: &mut HeaderBuf) -> Result<(), CodecError> {
        Ok(serde_json::to_writer(payload, message)?)
    }

    fn is_tombstone(_: &M, payload: &[u8]) -> bool {
        // A unit struct is `null` too, and must not delete its key from a compacted topic.
        payload == b"null" && type_name::<M>().starts_with(type_name::<Option<()>>().trim_end_matches("()>"))
    }
}

impl<M: serde::de::DeserializeOwned> Decode<M> for Json {
    fn decode(payload: Option<&[u8]>, _: Headers<'_>) -> Result<M, CodecError> {
        match payload {
            // One UTF-8 check of the whole payload is faster than the parser's check of each string.
            Some(payload) => {
                Ok(serde_json::from_str(str::from_utf8(payload.strip_prefix(BOM).unwrap_or(payload))?)?)
            }
            None => serde_json::from_str("null")
                .map_err(|_| "the message is a tombstone; use an `Option` as the message type".into()),
        }
    }
}
