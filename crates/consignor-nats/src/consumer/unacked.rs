//! The messages that the server has delivered to this replica and that are not acked. No I/O.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use async_nats::Subject;
use consignor_transport::Position;

/// Keyed by stream sequence. Includes the prefetched messages that the runtime has not received yet.
#[derive(Default)]
pub(super) struct UnackedMessages(BTreeMap<u64, UnackedMessage>);

struct UnackedMessage {
    ack_subject: Subject,
    timestamp_nanos: u64,
    is_ack_in_flight: bool,
}

pub(super) enum InsertResult {
    Inserted,
    /// The message is already unacked here: its lease expired, and the server redelivered it.
    Duplicate,
    /// A different unacked message has the same sequence, so the stream was recreated.
    SequenceConflict,
}

impl UnackedMessages {
    pub(super) fn insert(
        &mut self,
        sequence: u64,
        timestamp_nanos: u64,
        ack_subject: Subject,
    ) -> InsertResult {
        match self.0.entry(sequence) {
            Entry::Occupied(entry) if entry.get().timestamp_nanos == timestamp_nanos => {
                InsertResult::Duplicate
            }
            Entry::Occupied(_) => InsertResult::SequenceConflict,
            Entry::Vacant(entry) => {
                entry.insert(UnackedMessage { ack_subject, timestamp_nanos, is_ack_in_flight: false });
                InsertResult::Inserted
            }
        }
    }

    pub(super) fn contains(&self, sequence: u64) -> bool {
        self.0.contains_key(&sequence)
    }

    /// Counts the messages without an ack in flight, all of which the server includes in `num_ack_pending`.
    pub(super) fn count_pending(&self) -> usize {
        self.0.values().filter(|message| !message.is_ack_in_flight).count()
    }

    /// Returns all ack subjects in stream order.
    pub(super) fn list_ack_subjects(&self) -> Vec<Subject> {
        self.0.values().map(|message| message.ack_subject.clone()).collect()
    }

    /// Marks the acks of `positions` as in flight, and returns their ack subjects.
    pub(super) fn begin_ack(&mut self, positions: &[Position]) -> Vec<Subject> {
        let mark_in_flight = |position: &Position| {
            let message = self.0.get_mut(&position.minor)?;
            message.is_ack_in_flight = true;
            Some(message.ack_subject.clone())
        };
        positions.iter().filter_map(mark_in_flight).collect()
    }

    pub(super) fn complete_ack(&mut self, positions: &[Position]) {
        for position in positions {
            self.0.remove(&position.minor);
        }
    }
}
