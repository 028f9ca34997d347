//! Converting a byte limit into a message count, for protocols that limit a fetch only by count.

/// The factor by which one fetch may exceed the previous one. It bounds the number of messages of unknown size that
/// arrive at once.
const MAX_GROWTH_FACTOR: usize = 8;

/// A decaying maximum of recent sizes: a larger sample replaces the estimate at once, and a smaller one reduces it by
/// at most `1 / DECAY_DIVISOR`. With a divisor of 1, the estimate is the last sample.
///
/// ```
/// # use consignor_transport::support::SizeEstimator;
/// let mut estimator = SizeEstimator::<2>::default();
/// estimator.record_size(1000);
/// estimator.record_size(10);
/// assert_eq!(estimator.count_fitting(2000), 4);
/// ```
#[derive(Debug, Clone, Copy, Default)]
pub struct SizeEstimator<const DECAY_DIVISOR: usize = 2> {
    estimated_bytes: usize,
}

impl<const DECAY_DIVISOR: usize> SizeEstimator<DECAY_DIVISOR> {
    /// An estimator that starts at `estimated_bytes`. The default starts at zero.
    #[inline]
    pub const fn new(estimated_bytes: usize) -> Self {
        Self { estimated_bytes }
    }

    /// Adds a sample, such as the size of one message or the mean size in one fetch.
    #[inline]
    pub fn record_size(&mut self, byte_count: usize) {
        self.estimated_bytes = byte_count.max(self.estimated_bytes - self.estimated_bytes / DECAY_DIVISOR);
    }

    /// How many items of the estimated size fit in `max_bytes`. The result may be zero.
    #[inline]
    pub fn count_fitting(&self, max_bytes: usize) -> usize {
        max_bytes / self.estimated_bytes.max(1)
    }

    /// How many messages to request next: as many as fit in `max_bytes`, but no more than `max_count` or eight times
    /// `previous_count`, and at least one.
    #[inline]
    pub fn get_fetch_count(&self, max_bytes: usize, max_count: usize, previous_count: usize) -> usize {
        let growth_limit = previous_count.saturating_mul(MAX_GROWTH_FACTOR);
        self.count_fitting(max_bytes).min(max_count).min(growth_limit).max(1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn simulate_fetch_counts(message_sizes: &[usize]) -> Vec<usize> {
        let mut estimator = SizeEstimator::<2>::default();
        let mut count = 0;
        let fetch = |&size| {
            count = estimator.get_fetch_count(1_000_000, 1000, count);
            estimator.record_size(size);
            count
        };
        message_sizes.iter().map(fetch).collect()
    }

    #[test]
    fn the_fetch_count_grows_up_to_either_limit() {
        assert_eq!(simulate_fetch_counts(&[100; 6]), [1, 8, 64, 512, 1000, 1000]);
        assert_eq!(simulate_fetch_counts(&[100_000; 4]), [1, 8, 10, 10]);
        assert_eq!(simulate_fetch_counts(&[5_000_000; 3]), [1, 1, 1]);
    }

    #[test]
    fn the_estimate_decays_gradually_after_a_large_message() {
        assert_eq!(simulate_fetch_counts(&[500_000, 10, 10, 10]), [1, 2, 4, 8]);
    }
}
