//! The delivery tags of one channel that are not acked yet. No I/O.
//!
//! A delivery is *settled* once the runtime has acked it, and stays here until its ack frame is taken.

use std::collections::VecDeque;

/// The ack frames for a set of tags.
#[derive(Debug, Default, PartialEq)]
pub(super) struct AckFrames {
    /// The tag for an ack with `multiple` set: the last one of the settled prefix.
    pub(super) cumulative: Option<u64>,
    pub(super) individual: Vec<u64>,
}

struct UnackedDelivery {
    tag: u64,
    /// `None` once the runtime has settled it.
    size: Option<usize>,
}

#[derive(Default)]
pub(super) struct UnackedMessages {
    /// In ascending order of tags. The server numbers a channel's deliveries consecutively from one.
    entries: VecDeque<UnackedDelivery>,
    /// How many of `entries` are settled.
    settled_count: usize,
    unsettled_bytes: usize,
    last_tag: u64,
}

impl UnackedMessages {
    pub(super) fn last_tag(&self) -> u64 {
        self.last_tag
    }

    pub(super) fn unsettled_bytes(&self) -> usize {
        self.unsettled_bytes
    }

    pub(super) fn insert(&mut self, tag: u64, size: usize) {
        self.entries.push_back(UnackedDelivery { tag, size: Some(size) });
        self.unsettled_bytes += size;
        self.last_tag = tag;
    }

    /// Removes all deliveries, none of which may be settled. Returns the highest tag among them.
    pub(super) fn remove_all(&mut self) -> Option<u64> {
        self.unsettled_bytes = 0;
        self.entries.drain(..).next_back().map(|delivery| delivery.tag)
    }

    /// The size of the delivery with `tag`, if that is unsettled.
    pub(super) fn get_size(&self, tag: u64) -> Option<usize> {
        self.entries[self.find_tag(tag)?].size
    }

    /// The number of deliveries with a tag above `tag`, settled or not.
    pub(super) fn count_after(&self, tag: u64) -> usize {
        self.entries.len() - self.entries.partition_point(|delivery| delivery.tag <= tag)
    }

    fn find_tag(&self, tag: u64) -> Option<usize> {
        self.entries.binary_search_by_key(&tag, |delivery| delivery.tag).ok()
    }

    /// Marks `tags` as settled. Ignores unknown and already settled tags, whose ack would make the server close the
    /// channel.
    pub(super) fn settle(&mut self, tags: impl IntoIterator<Item = u64>) {
        for tag in tags {
            if let Some(size) = self.find_tag(tag).and_then(|index| self.entries[index].size.take()) {
                self.settled_count += 1;
                self.unsettled_bytes -= size;
            }
        }
    }

    /// Removes all settled deliveries, and returns their ack frames.
    pub(super) fn take_acks(&mut self) -> AckFrames {
        let mut acks = AckFrames::default();
        let prefix_length = self.entries.iter().take_while(|delivery| delivery.size.is_none()).count();
        acks.cumulative = self.entries.drain(..prefix_length).next_back().map(|delivery| delivery.tag);
        if std::mem::take(&mut self.settled_count) > prefix_length {
            self.entries.retain(|delivery| {
                acks.individual.extend(delivery.size.is_none().then_some(delivery.tag));
                delivery.size.is_some()
            });
        }
        acks
    }

    /// The highest tag up to which every ack has been taken.
    pub(super) fn get_acked_prefix(&self) -> u64 {
        self.entries.front().map_or(self.last_tag, |oldest| oldest.tag - 1)
    }

    /// The number of deliveries that the runtime has not settled.
    pub(super) fn count_unsettled(&self) -> usize {
        self.entries.len() - self.settled_count
    }

    pub(super) fn is_settled(&self) -> bool {
        self.count_unsettled() == 0
    }
}
