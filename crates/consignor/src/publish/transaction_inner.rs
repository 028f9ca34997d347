//! The untyped state of a transaction. Records are buffered in the client, so an open transaction uses no broker
//! resources.

use std::sync::Arc;

use consignor_transport::Error;
use parking_lot::Mutex;

use super::buffer::RecordBuffer;
use super::call_scope::{
    CallFlags, CallScope, mark_if_handler_output, record_transient_error, update_call_flags,
};
use super::metadata::Metadata;
use super::publisher_inner::PublisherInner;
use crate::message::HandlerOutcome;
use crate::message::ids::{self, IdSeed};
use crate::producer::RequestKind;
use crate::telemetry::metrics;
use crate::topic::Topic;

const ABORTED_CONTEXT: &str = "the transaction was aborted, and none of its messages were published";
const IN_DOUBT_CONTEXT: &str =
    "the transaction is in doubt: either all of its messages were published or none";

pub(crate) fn create_dropped_transaction_error() -> Error {
    Error::invalid(
        "the handler dropped a transaction that has messages, so they were not published; end it with \
         `commit_and_ack()` or `commit().await`, or discard the messages with `abort().await`",
    )
}

enum State {
    Open(Box<RecordBuffer>),
    /// A publish failed with this error, so the transaction cannot commit.
    Failed(Error),
    /// Committed, staged or aborted.
    Finished,
}

pub(super) struct TransactionInner {
    pub(super) publisher: Arc<PublisherInner>,
    state: Mutex<State>,
    /// The seed of the message ids, if the transaction belongs to a slot.
    id_seed: Option<IdSeed>,
    /// The [`CallScope::call_number`] of the call that opened the transaction.
    call_number: u64,
    /// The slot's bit in [`CallScope::open_scope_mask`] while this transaction is the slot's scope, and otherwise zero.
    scope_bit: u64,
}

impl TransactionInner {
    /// `is_scope` is true for `begin()`, of which a slot allows one at a time.
    #[inline]
    pub(super) fn new(publisher: &Arc<PublisherInner>, is_scope: bool) -> Result<Self, Error> {
        let mut buffer = None;
        let mut id_seed = None;
        let mut call_number = 0;
        let mut scope_bit = 0;
        if let Some(slot) = &publisher.slot {
            let mut call_scope = slot.call_scope.lock();
            scope_bit = u64::from(is_scope) << slot.index;
            if call_scope.open_scope_mask & scope_bit != 0 {
                return Err(Error::invalid(format!(
                    "a scope is already open on the slot `{}`; commit or abort it first, or use `transaction()` for \
                     concurrent transactions",
                    slot.name
                )));
            }
            call_scope.open_scope_mask |= scope_bit;
            call_scope.transaction_count += 1;
            call_number = call_scope.call_number;
            buffer = call_scope.buffer_pool.pop();
            id_seed = Some(call_scope.id_seed.combine(call_scope.transaction_count.into()));
        }
        let state = Mutex::new(State::Open(buffer.unwrap_or_default()));
        Ok(Self { publisher: publisher.clone(), state, id_seed, call_number, scope_bit })
    }

    /// Encodes `message` into the buffer. Transforms and publish layers do not apply to a transaction.
    #[inline]
    pub(super) fn push<T: Topic>(&self, message: &T::Message, metadata: &mut Metadata) -> Result<(), Error> {
        let producer = &self.publisher.producer;
        let mut state = self.state.lock();
        let result = match &mut *state {
            State::Open(buffer) => buffer
                .push::<T>(message, metadata, &[], producer)
                .and_then(|()| producer.check_transaction_size(buffer.records.len(), buffer.records.size())),
            State::Failed(error) => {
                return Err(error.clone().context("an earlier publish in this transaction failed"));
            }
            State::Finished => unreachable!("commit and abort consume the transaction"),
        };
        result.inspect_err(|error| *state = State::Failed(error.clone()))
    }

    pub(super) async fn commit(mut self) -> Result<(), Error> {
        let mut buffer = self.finish_buffer()?;
        if let Some(slot) = self.publisher.slot.as_ref().filter(|slot| slot.exactly_once) {
            return Err(Error::invalid(format!(
                "{ABORTED_CONTEXT}: the slot `{}` is registered with `.exactly_once()`, and `commit()` would not \
                 include the ack; end a scope from `begin()` with `commit_and_ack()`",
                slot.name
            )));
        }
        // The clone is allocated at its final size, and the buffer keeps its allocations for the slot's next scope.
        let records = if self.publisher.slot.is_some() {
            buffer.records.clone()
        } else {
            std::mem::take(&mut buffer.records)
        };
        self.release_slot(|call_scope, _| call_scope.recycle_buffer(buffer));
        if records.is_empty() {
            return Ok(());
        }
        let result =
            self.publisher.producer.submit(RequestKind::Commit, mark_if_handler_output(records)).await;
        result.map_err(|error| {
            record_transient_error(error.is_retryable());
            let context = if error.is_in_doubt() { IN_DOUBT_CONTEXT } else { ABORTED_CONTEXT };
            error.context(context)
        })
    }

    /// Passes the records to the slot's worker, and returns the outcome for the handler.
    #[inline]
    pub(super) fn stage_records(&mut self) -> HandlerOutcome {
        let result = self.finish_buffer();
        if self.publisher.slot.is_none() {
            return HandlerOutcome::retry_with_reason(
                "`commit_and_ack` needs a running app; test it with `TestApp`",
            );
        }
        let outcome =
            result.as_ref().map_or_else(HandlerOutcome::retry_with_reason, |_| HandlerOutcome::ack());
        self.release_slot(|call_scope, route_index| match result {
            Ok(buffer) => call_scope.staged_records.push((route_index, buffer)),
            Err(error) => call_scope.failure = Some(error),
        });
        outcome
    }

    pub(super) fn abort(&mut self) {
        *self.state.get_mut() = State::Finished;
        metrics::count_abandoned_transaction();
    }

    /// Takes the buffer and assigns its message ids, or returns the error of the publish that failed.
    #[inline]
    fn finish_buffer(&mut self) -> Result<Box<RecordBuffer>, Error> {
        match std::mem::replace(self.state.get_mut(), State::Finished) {
            State::Open(mut buffer) => {
                match self.id_seed {
                    Some(id_seed) => id_seed.derive_ids(&mut buffer.records),
                    None => ids::generate_ids(&mut buffer.records),
                }
                Ok(buffer)
            }
            State::Failed(error) => {
                metrics::count_abandoned_transaction();
                Err(error.context(ABORTED_CONTEXT))
            }
            State::Finished => unreachable!("commit and abort consume the transaction"),
        }
    }

    /// Clears the slot's scope bit, and under the same lock calls `update` with the slot's route index. Does nothing
    /// if the transaction does not belong to a slot.
    #[inline]
    fn release_slot(&mut self, update: impl FnOnce(&mut CallScope, usize)) {
        if let Some(slot) = &self.publisher.slot {
            let mut call_scope = slot.call_scope.lock();
            call_scope.open_scope_mask &= !std::mem::take(&mut self.scope_bit);
            update(&mut call_scope, slot.route);
        }
    }

    /// Fails the handler call that owns this transaction. For a slot, that call may run on a different task.
    #[cold]
    fn report_dropped(&mut self) {
        let slot = self.publisher.slot.as_ref().map(|slot| slot.name);
        tracing::warn!(
            slot,
            "a transaction was dropped without a commit or an abort; its messages are discarded"
        );
        if slot.is_none() {
            update_call_flags(|flags| CallFlags { has_dropped_transaction: true, ..flags });
        }
        let call_number = self.call_number;
        self.release_slot(|call_scope, _| {
            if call_scope.call_number == call_number {
                call_scope.failure.get_or_insert_with(create_dropped_transaction_error);
            }
        });
    }
}

impl Drop for TransactionInner {
    #[inline]
    fn drop(&mut self) {
        match self.state.get_mut() {
            State::Finished => {}
            State::Open(buffer) if buffer.records.is_empty() => metrics::count_abandoned_transaction(),
            State::Open(_) | State::Failed(_) => {
                metrics::count_abandoned_transaction();
                self.report_dropped();
            }
        }
        if self.scope_bit != 0 {
            self.release_slot(|_, _| {});
        }
    }
}
