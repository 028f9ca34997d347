//! A handler's decision for a message.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use crate::text::truncate_text;

/// The maximum length of a reason in a log or a dead letter.
const MAX_REASON_BYTES: usize = 1024;

/// A handler's decision for one message: ack, retry, defer or dead-letter.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use = "return this from the handler"]
pub struct HandlerOutcome(pub(crate) OutcomeKind);

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum OutcomeKind {
    Ack,
    Retry(Option<Arc<String>>),
    RetryAfter(Duration, Option<Arc<String>>),
    Defer(Duration),
    Reject(Arc<String>),
}

impl OutcomeKind {
    pub(crate) fn is_retry(&self) -> bool {
        matches!(self, Self::Retry(_) | Self::RetryAfter(..))
    }

    pub(crate) fn get_reason(&self) -> Arc<String> {
        match self {
            Self::Retry(Some(reason)) | Self::RetryAfter(_, Some(reason)) | Self::Reject(reason) => {
                reason.clone()
            }
            _ => Arc::new("the handler asked for a retry".to_owned()),
        }
    }
}

impl HandlerOutcome {
    /// Acks the message.
    pub const fn ack() -> Self {
        Self(OutcomeKind::Ack)
    }

    /// Retries after the subscription's backoff. This counts toward the maximum attempts.
    #[doc(alias = "nack")]
    pub const fn retry() -> Self {
        Self(OutcomeKind::Retry(None))
    }

    /// Retries after `delay`. This counts toward the maximum attempts.
    pub const fn retry_after(delay: Duration) -> Self {
        Self(OutcomeKind::RetryAfter(delay, None))
    }

    /// Handles the message again after `delay`. This does not count toward the maximum attempts.
    pub const fn defer(delay: Duration) -> Self {
        Self(OutcomeKind::Defer(delay))
    }

    /// Dead-letters the message without further attempts.
    pub fn reject(reason: impl Display) -> Self {
        Self(OutcomeKind::Reject(format_reason(reason)))
    }

    /// Records why a retry or a rejection happened, for the log, health and the dead letter. An ack and a deferral are
    /// no failures, and have no reason.
    ///
    /// ```
    /// # use consignor::HandlerOutcome;
    /// let outcome = HandlerOutcome::retry().reason("the payment gateway returned 503");
    /// ```
    pub fn reason(mut self, reason: impl Display) -> Self {
        match &mut self.0 {
            OutcomeKind::Retry(current) | OutcomeKind::RetryAfter(_, current) => {
                *current = Some(format_reason(reason))
            }
            OutcomeKind::Reject(current) => *current = format_reason(reason),
            OutcomeKind::Ack | OutcomeKind::Defer(_) => {}
        }
        self
    }

    /// A retry whose `reason` goes to the log and the dead letter.
    pub(crate) fn retry_with_reason(reason: impl Display) -> Self {
        Self(OutcomeKind::Retry(Some(format_reason(reason))))
    }

    /// Whether this is [`ack`](Self::ack).
    #[inline]
    pub fn is_ack(&self) -> bool {
        matches!(self.0, OutcomeKind::Ack)
    }
}

/// Truncates `reason` and replaces its control characters, so that it is safe in a header or a terminal.
pub(crate) fn format_reason(reason: impl Display) -> Arc<String> {
    Arc::new(truncate_text(&reason.to_string(), MAX_REASON_BYTES).replace(char::is_control, " "))
}

/// A retry with the error as its reason, so that `?` works in a handler that returns `Result<_, HandlerOutcome>`.
impl<E: Display> From<E> for HandlerOutcome {
    fn from(error: E) -> Self {
        Self::retry_with_reason(format_args!("{error:#}"))
    }
}

impl From<HandlerOutcome> for Result<(), HandlerOutcome> {
    #[inline]
    fn from(outcome: HandlerOutcome) -> Self {
        if outcome.is_ack() { Ok(()) } else { Err(outcome) }
    }
}

/// For a batch handler that ends in `commit_and_ack()`. Anything but an ack retries a batch of several.
impl From<HandlerOutcome> for Result<(), Vec<HandlerOutcome>> {
    fn from(outcome: HandlerOutcome) -> Self {
        if outcome.is_ack() { Ok(()) } else { Err(vec![outcome]) }
    }
}

/// The outcomes of one handler call.
pub enum Outcomes {
    All(HandlerOutcome),
    Each(Vec<HandlerOutcome>),
}

impl Outcomes {
    #[inline]
    pub(crate) fn all(&self, predicate: impl Fn(&HandlerOutcome) -> bool) -> bool {
        match self {
            Self::All(outcome) => predicate(outcome),
            Self::Each(outcomes) => outcomes.iter().all(predicate),
        }
    }

    /// Counts the outcomes that match `predicate`, in a call with `message_count` messages.
    pub(crate) fn count(&self, message_count: usize, predicate: impl Fn(&OutcomeKind) -> bool) -> usize {
        match self {
            Self::All(outcome) => message_count * usize::from(predicate(&outcome.0)),
            Self::Each(outcomes) => outcomes.iter().filter(|outcome| predicate(&outcome.0)).count(),
        }
    }

    pub(crate) fn get(&self, index: usize) -> &OutcomeKind {
        match self {
            Self::All(outcome) => &outcome.0,
            Self::Each(outcomes) => &outcomes[index].0,
        }
    }
}

impl From<HandlerOutcome> for Outcomes {
    #[inline]
    fn from(outcome: HandlerOutcome) -> Self {
        Self::All(outcome)
    }
}

impl From<Vec<HandlerOutcome>> for Outcomes {
    fn from(outcomes: Vec<HandlerOutcome>) -> Self {
        Self::Each(outcomes)
    }
}
