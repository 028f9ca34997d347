//! Validating a handler call's outcomes and output before they reach the state machine.

use std::cell::Cell;

use consignor_transport::{Error, Records};

use crate::consumer::config::SubscriptionConfig;
use crate::consumer::state::CallFailure;
use crate::message::{HandlerOutcome, MessageInfo, OutcomeKind, Outcomes};
use crate::publish::{CALL_FLAGS, CallScope, create_dropped_transaction_error};
use crate::time::get_now;

/// The records that one handler call has left for the committer.
pub(super) struct CallOutput<'a> {
    pub(super) config: &'a SubscriptionConfig,
    pub(super) replies: &'a Records,
    /// `None` if the handler has no slots.
    pub(super) scope: Option<&'a CallScope>,
}

impl CallOutput<'_> {
    /// Lists the non-empty record lists, each with its route.
    #[inline]
    pub(super) fn list_records(&self) -> impl Iterator<Item = (usize, &Records)> {
        let staged = self.scope.map_or(&[][..], |scope| &scope.staged_records);
        let staged = staged.iter().map(|(route, buffer)| (*route, &buffer.records));
        staged.chain([(self.config.reply.route, self.replies)]).filter(|(_, records)| !records.is_empty())
    }

    /// Returns `Ok` if all of `messages` are acked and the output can be committed.
    #[inline]
    pub(super) fn validate_outcomes(
        &self,
        messages: &[MessageInfo],
        mut outcomes: Outcomes,
    ) -> Result<(), CallFailure> {
        if let Outcomes::Each(each) = &outcomes
            && each.len() != messages.len()
        {
            let reason =
                format!("the handler returned {} outcomes for {} messages", each.len(), messages.len());
            tracing::error!(
                topic = &*self.config.topic.name,
                group = self.config.group,
                "{reason}; retrying them all"
            );
            outcomes = HandlerOutcome::retry_with_reason(reason).into();
        }
        if outcomes.all(HandlerOutcome::is_ack) {
            match self.validate_records() {
                Ok(()) => return Ok(()),
                Err(error) => outcomes = HandlerOutcome::retry_with_reason(error).into(),
            }
        }
        Err(self.create_failure(messages, outcomes))
    }

    #[inline]
    fn validate_records(&self) -> Result<(), Error> {
        if let Some(error) = self.scope.and_then(|scope| scope.failure.as_ref()) {
            return Err(error.clone());
        }
        if CALL_FLAGS.with(Cell::get).has_dropped_transaction {
            return Err(create_dropped_transaction_error());
        }
        for (index, route) in
            self.config.routes.iter().enumerate().filter(|(_, route)| route.is_transactional)
        {
            let lists = self.list_records().filter(|(route, _)| *route == index);
            let (count, bytes) = lists
                .fold((0, 0), |(count, bytes), (_, records)| (count + records.len(), bytes + records.size()));
            route.producer.check_transaction_size(count, bytes)?;
        }
        Ok(())
    }

    /// Also logs the first error among `outcomes`.
    fn create_failure(&self, messages: &[MessageInfo], outcomes: Outcomes) -> CallFailure {
        let first_error =
            messages.iter().enumerate().find_map(|(index, message)| match outcomes.get(index) {
                OutcomeKind::Retry(Some(reason)) | OutcomeKind::RetryAfter(_, Some(reason)) => {
                    Some((message, reason))
                }
                _ => None,
            });
        if let Some((message, reason)) = first_error {
            tracing::warn!(
                topic = &*self.config.topic.name,
                group = self.config.group,
                id = message.id(),
                attempt = message.attempt(),
                reason = reason.as_str(),
                "a handler call failed"
            );
        }
        let flags = CALL_FLAGS.with(Cell::get);
        CallFailure {
            outcomes,
            counts_as_attempt: !flags.has_transient_error,
            has_discarded_output: self.list_records().next().is_some()
                || flags.has_dropped_transaction
                || self.scope.is_some_and(|scope| scope.failure.is_some()),
            now: get_now(),
            jitter: fastrand::f64(),
        }
    }
}
