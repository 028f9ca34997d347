//! Per-key ordering after a failure.

use foldhash::HashSet;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::record::Record;

/// A hash of the record's topic and key, or `None` if it has no key. Records with equal hashes must stay in order.
/// A collision only orders two unrelated keys.
#[inline]
pub fn hash_ordering_key(record: Record<'_>) -> Option<u64> {
    Some(xxh3_64_with_seed(record.key?, xxh3_64(record.topic.as_bytes())))
}

/// The keys whose remaining records must not be sent, because they would overtake a record that failed.
///
/// Keys are scoped to their topic. A record without a key is never blocked. The set neither allocates nor hashes until
/// a key is blocked.
#[derive(Debug, Default)]
pub struct BlockedKeys(HashSet<u64>);

impl BlockedKeys {
    /// Whether no key is blocked.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Blocks the key of `record`. Returns false if it was already blocked.
    #[inline]
    pub fn block(&mut self, record: Record<'_>) -> bool {
        self.block_hash(hash_ordering_key(record))
    }

    /// Whether the key of `record` is blocked.
    #[inline]
    pub fn is_blocked(&self, record: Record<'_>) -> bool {
        !self.is_empty() && self.is_hash_blocked(hash_ordering_key(record))
    }

    /// [`block`](Self::block) for a precomputed [`hash_ordering_key`].
    #[inline]
    pub fn block_hash(&mut self, key_hash: Option<u64>) -> bool {
        key_hash.is_none_or(|key_hash| self.0.insert(key_hash))
    }

    /// [`is_blocked`](Self::is_blocked) for a precomputed [`hash_ordering_key`].
    #[inline]
    pub fn is_hash_blocked(&self, key_hash: Option<u64>) -> bool {
        key_hash.is_some_and(|key_hash| self.0.contains(&key_hash))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_blocked_only_in_its_own_topic() {
        let record = Record { topic: "orders", key: Some(b"a"), ..Record::default() };
        let mut blocked_keys = BlockedKeys::default();
        assert_eq!([blocked_keys.block(record), blocked_keys.block(record)], [true, false]);
        assert!(blocked_keys.is_blocked(record));
        assert!(!blocked_keys.is_blocked(Record { topic: "refunds", ..record }));
        assert!(!blocked_keys.is_blocked(Record { key: Some(b"b"), ..record }));
    }

    #[test]
    fn a_record_without_a_key_is_never_blocked() {
        let mut blocked_keys = BlockedKeys::default();
        assert!(blocked_keys.block(Record::default()) && blocked_keys.block(Record::default()));
        assert!(!blocked_keys.is_blocked(Record::default()));
    }
}
