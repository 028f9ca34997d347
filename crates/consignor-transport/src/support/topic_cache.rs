//! A bounded cache of per-topic metadata.

use std::hash::Hash;

/// The maximum number of entries in a [`TopicCache`].
pub const MAX_CACHED_TOPICS: usize = 10_000;

/// A concurrent map that evicts the least used entries, so that destinations which are named at run time cannot
/// grow memory use without bound. On a cache miss, query the broker again.
pub type TopicCache<Key, Value> = quick_cache::sync::Cache<Key, Value>;

/// Creates an empty cache for up to [`MAX_CACHED_TOPICS`] entries.
pub fn create_topic_cache<Key: Eq + Hash, Value: Clone>() -> TopicCache<Key, Value> {
    TopicCache::new(MAX_CACHED_TOPICS)
}
