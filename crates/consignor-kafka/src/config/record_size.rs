//! The size of a record in a Kafka record batch.

use consignor_transport::Record;

/// The maximum encoding overhead of a record: Kafka's own fields, and the name of the id header.
pub(crate) const RECORD_OVERHEAD: usize = 60;
/// The size of a record batch's header.
pub(crate) const BATCH_OVERHEAD: usize = 61;

/// Returns the largest [`Record::size`] that always fits in a batch of `batch_bytes`.
pub(crate) fn get_max_record_size(batch_bytes: usize) -> usize {
    batch_bytes.saturating_sub(BATCH_OVERHEAD + RECORD_OVERHEAD)
}

/// Returns an upper bound of the encoded size of `record`.
pub(crate) fn estimate_record_size(record: &Record<'_>) -> usize {
    record.size() + RECORD_OVERHEAD
}
