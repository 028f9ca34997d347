//! The maximum batch size of each topic.
//!
//! A topic's `max.message.bytes` limits a whole record batch, and librdkafka fails all records of a batch that exceeds
//! it. librdkafka has one `batch.size` for all topics, so the producer limits the bytes that it queues.

use std::time::Duration;

use consignor_transport::{TopicCache, create_topic_cache};

use crate::connection::threads::Deadline;

/// How long a lowered limit applies after a batch was rejected. It covers the retries of that batch.
const LOWERED_LIMIT_DURATION: Duration = Duration::from_secs(60);

/// The maximum batch size in bytes, by topic. A topic whose entry was evicted is declared again when it rejects a
/// batch.
pub(crate) struct SizeLimits(TopicCache<String, SizeLimit>);

impl Default for SizeLimits {
    fn default() -> Self {
        Self(create_topic_cache())
    }
}

#[derive(Clone, Copy)]
struct SizeLimit {
    declared: Option<usize>,
    lowered: Option<(usize, Deadline)>,
}

impl SizeLimits {
    /// Records `bytes` as the `max.message.bytes` of `topic`.
    pub(crate) fn set(&self, topic: &str, bytes: usize) {
        self.0.insert(topic.to_owned(), SizeLimit { declared: Some(bytes), lowered: None });
    }

    pub(crate) fn get(&self, topic: &str) -> usize {
        let limit = self.0.get(topic).and_then(|limit| {
            limit.lowered.filter(|(_, until)| !until.is_expired()).map(|(bytes, _)| bytes).or(limit.declared)
        });
        limit.unwrap_or(usize::MAX)
    }

    /// Lowers the limit of `topic` after records with a total of `record_bytes` were rejected together. Each retry uses
    /// smaller batches, until the invalid record is in a batch of one.
    pub(crate) fn lower(&self, topic: &str, record_bytes: usize) {
        let lowered = Some((self.get(topic).min(record_bytes) / 4, Deadline::after(LOWERED_LIMIT_DURATION)));
        let declared = self.0.get(topic).and_then(|limit| limit.declared);
        self.0.insert(topic.to_owned(), SizeLimit { declared, lowered });
    }
}
