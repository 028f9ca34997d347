//! The state that all sends and commits of one broker share.

use std::collections::HashSet;

use parking_lot::RwLock;

use crate::topology::retention::space::SpaceManager;

#[derive(Default)]
pub(crate) struct ProducerState {
    pub(super) space_manager: SpaceManager,
    /// Has at most one entry per subscription.
    dead_letter_subjects: RwLock<HashSet<String>>,
}

impl ProducerState {
    pub(crate) fn add_dead_letter_subject(&self, subject: &str) {
        self.dead_letter_subjects.write().insert(subject.into());
    }

    pub(super) fn is_dead_letter_subject(&self, subject: &str) -> bool {
        self.dead_letter_subjects.read().contains(subject)
    }
}
