//! Codecs: encoding messages into payloads, and decoding them.

#[cfg(feature = "json")]
mod json;
#[cfg(feature = "msgpack")]
mod message_pack;
#[cfg(feature = "protobuf")]
mod protobuf;
#[cfg(feature = "raw")]
mod raw;
mod tombstone;
mod traits;

#[cfg(feature = "json")]
pub use self::json::Json;
#[cfg(feature = "msgpack")]
pub use self::message_pack::MessagePack;
#[cfg(feature = "protobuf")]
pub use self::protobuf::Protobuf;
#[cfg(feature = "raw")]
pub use self::raw::Raw;
pub use self::tombstone::OrTombstone;
pub use self::traits::{CodecError, Decode, Encode};
