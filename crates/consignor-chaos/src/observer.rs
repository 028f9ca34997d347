//! An additional consumer group on the payments topic, which must receive every record confirmed while it exists.

use std::collections::HashSet;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::child::{Child, ChildSpawner};
use crate::error::Result;
use crate::journal::Journal;
use crate::verification::Entry;
use crate::workload::role::Role;

pub(crate) struct Observer {
    pub(crate) child: Child,
    /// The first payment that the group must receive.
    first_payment: u64,
    state: Arc<Mutex<ObserverState>>,
}

#[derive(Default)]
struct ObserverState {
    has_started: bool,
    received: HashSet<Entry>,
    /// The length of the prefix of `Journal::results` in which no record is missing.
    checked_count: usize,
}

impl Observer {
    pub(crate) fn spawn(spawner: &ChildSpawner, index: usize, first_payment: u64) -> Result<Self> {
        let state = Arc::<Mutex<ObserverState>>::default();
        let reader_state = state.clone();
        let child = spawner.spawn(Role::Observer, index, move |line| {
            let mut state = reader_state.lock();
            state.has_started |= line == "started";
            state.received.extend(serde_json::from_str::<Vec<Entry>>(line).unwrap_or_default());
        })?;
        Ok(Self { child, first_payment, state })
    }

    pub(crate) fn has_started(&self) -> bool {
        self.state.lock().has_started
    }

    /// See [`Journal::find_first_missing`]. The publisher must be idle: otherwise a record could be confirmed after
    /// `checked_count` has passed it.
    pub(crate) fn find_first_missing(&self, journal: &Journal) -> usize {
        let mut state = self.state.lock();
        state.checked_count =
            journal.find_first_missing(state.checked_count, self.first_payment, &state.received);
        state.checked_count
    }

    /// Includes records before `first_payment`, so that reading retained history counts as progress.
    pub(crate) fn count_received(&self) -> usize {
        self.state.lock().received.len()
    }
}
