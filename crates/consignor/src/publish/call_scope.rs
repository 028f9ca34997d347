//! The state of one handler call that publishing reads and writes.

use std::cell::Cell;

use consignor_transport::{Error, Records};

use super::buffer::RecordBuffer;
use crate::message::ids::IdSeed;

/// The maximum number of empty buffers that a worker keeps for reuse.
const MAX_POOLED_BUFFERS: usize = 4;

tokio::task_local! {
    /// Local to the worker's task, so that it also covers a publisher that the handler keeps in its own state.
    pub(crate) static CALL_FLAGS: Cell<CallFlags>;
}

/// Events during the running handler call that affect its outcome.
#[derive(Clone, Copy, Default)]
pub(crate) struct CallFlags {
    /// A retryable broker error occurred, so a failure of the call does not count toward the maximum attempts.
    pub(crate) has_transient_error: bool,
    /// A transaction with messages was dropped, so the call's input must not be acked.
    pub(crate) has_dropped_transaction: bool,
}

/// Does nothing outside a handler call.
pub(super) fn update_call_flags(update: impl FnOnce(CallFlags) -> CallFlags) {
    let _ = CALL_FLAGS.try_with(|flags| flags.update(update));
}

/// Marks `records` as handler output if a handler call is running on this task.
pub(super) fn mark_if_handler_output(mut records: Records) -> Records {
    if CALL_FLAGS.try_with(|_| ()).is_ok() {
        records.mark_handler_output();
    }
    records
}

/// Sets [`CallFlags::has_transient_error`] if `is_retryable` is true and a handler call is running on this task.
pub(crate) fn record_transient_error(is_retryable: bool) {
    if is_retryable {
        update_call_flags(|flags| CallFlags { has_transient_error: true, ..flags });
    }
}

/// The state that a worker and its slots share during one handler call.
#[derive(Default)]
pub(crate) struct CallScope {
    /// Derived from the call's input messages.
    pub(super) id_seed: IdSeed,
    /// Identifies the call, because an owned transaction can outlive the call that opened it.
    pub(super) call_number: u64,
    /// How many transactions the call has opened.
    pub(super) transaction_count: u32,
    /// Has the bit `1 << index` set while the slot with that index has an open [`TransactionScope`](crate::TransactionScope).
    pub(super) open_scope_mask: u64,
    /// The route index and the records of each `commit_and_ack`.
    pub(crate) staged_records: Vec<(usize, Box<RecordBuffer>)>,
    /// Set if a transaction's records were discarded without an `abort`. The call then fails, whatever it returns.
    pub(crate) failure: Option<Error>,
    #[expect(clippy::vec_box, reason = "a buffer is moved three times for each message")]
    pub(super) buffer_pool: Vec<Box<RecordBuffer>>,
}

impl CallScope {
    #[inline]
    pub(crate) fn begin_call(&mut self, call_number: u64, id_seed: IdSeed) {
        self.call_number = call_number;
        self.id_seed = id_seed;
        self.transaction_count = 0;
        self.open_scope_mask = 0;
        self.failure = None;
        while let Some((_, buffer)) = self.staged_records.pop() {
            self.recycle_buffer(buffer);
        }
    }

    #[inline]
    pub(super) fn recycle_buffer(&mut self, mut buffer: Box<RecordBuffer>) {
        if self.buffer_pool.len() < MAX_POOLED_BUFFERS {
            buffer.clear();
            self.buffer_pool.push(buffer);
        }
    }
}
