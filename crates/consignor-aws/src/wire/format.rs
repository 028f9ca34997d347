//! The reserved names and values of the wire format.

/// The headers that cannot be attributes, as a JSON list of pairs.
pub(super) const PACKED_HEADERS: &str = "x-message-headers";
/// The body of a tombstone. `escape` never returns this text, even for an identical payload.
pub(super) const NO_PAYLOAD: &str = "consignor-b64-(none)";
/// The prefix of message group ids and deduplication ids that are hashes.
pub(super) const HASH_PREFIX: &str = "consignor-sha256-";
