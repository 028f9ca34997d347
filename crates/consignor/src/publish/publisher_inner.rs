//! The untyped state of a publisher or a slot.

use std::sync::Arc;

use parking_lot::Mutex;

use super::call_scope::CallScope;
use super::outgoing::Hook;
use crate::producer::Producer;

pub(crate) struct PublisherInner {
    pub(crate) producer: Arc<Producer>,
    /// The slot's transforms, followed by the app's publish layers.
    pub(crate) hooks: Vec<Hook>,
    /// `None` for a [`Publisher`](crate::Publisher).
    pub(crate) slot: Option<SlotState>,
}

impl PublisherInner {
    /// Creates a publisher that has no hooks and belongs to no worker.
    pub(crate) fn new(producer: Arc<Producer>) -> Self {
        Self { producer, hooks: Vec::new(), slot: None }
    }
}

/// The connection between a slot and its worker.
pub(crate) struct SlotState {
    pub(crate) name: &'static str,
    /// The slot's index in the handler's slot list.
    pub(crate) index: usize,
    /// The index of the route through which the committer sends the slot's staged records.
    pub(crate) route: usize,
    pub(crate) exactly_once: bool,
    pub(crate) call_scope: Arc<Mutex<CallScope>>,
}
