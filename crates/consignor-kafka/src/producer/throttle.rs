//! Limits the bytes in librdkafka's queue for topics with a small `max.message.bytes`.

use crate::config::record_size::BATCH_OVERHEAD;

/// Counts the queued bytes of topics whose size limit is below `batch_bytes`.
pub(super) struct QueueThrottle {
    batch_bytes: usize,
    queued_bytes: usize,
}

impl QueueThrottle {
    pub(super) fn new(batch_bytes: usize) -> Self {
        Self { batch_bytes, queued_bytes: 0 }
    }

    /// Returns whether a record of `record_bytes` may be queued before the client's queue is empty. A record that
    /// exceeds `limit` is sent alone, so that the broker decides whether it is too large.
    pub(super) fn try_reserve(&mut self, record_bytes: usize, limit: usize) -> bool {
        let capacity = limit.saturating_sub(BATCH_OVERHEAD);
        if limit >= self.batch_bytes && record_bytes <= capacity {
            return true;
        }
        let has_capacity = self.queued_bytes == 0 || self.queued_bytes + record_bytes <= capacity;
        self.queued_bytes += if has_capacity { record_bytes } else { 0 };
        has_capacity
    }

    pub(super) fn reset(&mut self) {
        self.queued_bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn records_for_a_small_limit_are_queued_in_rounds_and_an_oversized_record_alone() {
        let mut throttle = QueueThrottle::new(10_000);
        let small = 1000;
        let large = 10_000;
        assert_eq!(
            [400, 400, 400].map(|record_bytes| throttle.try_reserve(record_bytes, small)),
            [true, true, false]
        );
        assert!(throttle.try_reserve(9000, large) && !throttle.try_reserve(2000, small));
        throttle.reset();
        assert_eq!([2000, 1].map(|record_bytes| throttle.try_reserve(record_bytes, small)), [true, false]);
    }
}
