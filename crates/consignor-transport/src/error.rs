//! The error type, per-record send results, and the report of a partially confirmed batch.
//!
//! They share a file because each of `Error` and `BatchFailure` can contain the other.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;

/// Consignor's error type. Its text names the cause, and the remedy where there is one.
///
/// [`is_retryable`](Self::is_retryable) tells whether to retry, and [`is_in_doubt`](Self::is_in_doubt)
/// whether a retry may create a duplicate.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Error {
    /// Some records of a batch were confirmed, and some were not.
    PartialBatch(BatchFailure),
    /// A message fails to encode or decode.
    Serialization(Cause),
    /// A topic or a group is missing, or has an incompatible configuration.
    Topology(Cause),
    /// The broker is unreachable, has ended the session, or has [timed out](Self::is_timeout).
    Connection(Cause),
    /// The broker rejected the request.
    #[doc(alias = "Rejected")]
    Refused(Cause),
    /// A record or a transaction exceeds a size limit.
    TooLarge(Cause),
    /// A name, a header, a setting or a call is not allowed.
    Invalid(Cause),
    /// A subscription has stopped, and its messages stay on the broker.
    Halted(Cause),
}

/// The details of an [`Error`].
#[derive(Clone)]
pub struct Cause(Arc<Details>);

#[derive(Clone)]
struct Details {
    message: String,
    source: Option<Arc<dyn StdError + Send + Sync>>,
    retryable: bool,
    in_doubt: bool,
    timeout: bool,
}

impl Cause {
    fn new(message: String, retryable: bool) -> Self {
        Self(Arc::new(Details { message, source: None, retryable, in_doubt: false, timeout: false }))
    }
}

/// Matches the variants that carry a [`Cause`].
macro_rules! with_cause {
    ($cause:ident) => {
        Self::Serialization($cause)
            | Self::Topology($cause)
            | Self::Connection($cause)
            | Self::Refused($cause)
            | Self::TooLarge($cause)
            | Self::Invalid($cause)
            | Self::Halted($cause)
    };
}

impl Error {
    /// Whether the same call may succeed later. For a partial batch, it describes the
    /// [`source`](BatchFailure::source).
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::PartialBatch(failure) => failure.source().is_retryable(),
            with_cause!(cause) => cause.0.retryable,
        }
    }

    /// Whether the broker may have stored something that it did not confirm. A commit that fails and is
    /// not in doubt was aborted: none of its records will appear.
    pub fn is_in_doubt(&self) -> bool {
        match self {
            Self::PartialBatch(failure) => !failure.in_doubt().is_empty(),
            with_cause!(cause) => cause.0.in_doubt,
        }
    }

    /// Whether a deadline expired before the broker responded. Such an error is an [`Error::Connection`]; for a lost
    /// or refused connection this is false. For a partial batch, it describes the [`source`](BatchFailure::source).
    pub fn is_timeout(&self) -> bool {
        match self {
            Self::PartialBatch(failure) => failure.source().is_timeout(),
            with_cause!(cause) => cause.0.timeout,
        }
    }

    /// The underlying error of the client library or the codec, for downcasting. `Display` includes its text, so
    /// [`source`](StdError::source) omits it, as for [`std::io::Error`].
    pub fn get_ref(&self) -> Option<&(dyn StdError + Send + Sync + 'static)> {
        match self {
            Self::PartialBatch(failure) => failure.source().get_ref(),
            with_cause!(cause) => cause.0.source.as_deref(),
        }
    }
}

/// Constructors for adapters and codecs. Initially only a connection error is retryable, and none is in doubt.
impl Error {
    /// An [`Error::Serialization`].
    pub fn serialization(message: impl Into<String>) -> Self {
        Self::Serialization(Cause::new(message.into(), false))
    }

    /// An [`Error::Topology`].
    pub fn topology(message: impl Into<String>) -> Self {
        Self::Topology(Cause::new(message.into(), false))
    }

    /// An [`Error::Connection`].
    pub fn connection(message: impl Into<String>) -> Self {
        Self::Connection(Cause::new(message.into(), true))
    }

    /// An [`Error::Connection`] for which [`is_timeout`](Self::is_timeout) is true.
    pub fn timeout(message: impl Into<String>) -> Self {
        Self::connection(message).update_details(|details| details.timeout = true)
    }

    /// An [`Error::Refused`].
    pub fn refused(message: impl Into<String>) -> Self {
        Self::Refused(Cause::new(message.into(), false))
    }

    /// An [`Error::TooLarge`].
    pub fn too_large(message: impl Into<String>) -> Self {
        Self::TooLarge(Cause::new(message.into(), false))
    }

    /// An [`Error::Invalid`].
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Invalid(Cause::new(message.into(), false))
    }

    /// An [`Error::Halted`].
    pub fn halted(message: impl Into<String>) -> Self {
        Self::Halted(Cause::new(message.into(), false))
    }

    /// Sets the underlying error, whose text is appended to this error's.
    #[must_use]
    pub fn caused_by(self, source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        self.update_details(|details| details.source = Some(source.into().into()))
    }

    /// Sets [`is_retryable`](Self::is_retryable).
    #[must_use]
    pub fn retryable(self, retryable: bool) -> Self {
        if self.is_retryable() == retryable {
            self
        } else {
            self.update_details(|details| details.retryable = retryable)
        }
    }

    /// Sets [`is_in_doubt`](Self::is_in_doubt).
    #[must_use]
    pub fn in_doubt(self, in_doubt: bool) -> Self {
        if self.is_in_doubt() == in_doubt {
            self
        } else {
            self.update_details(|details| details.in_doubt = in_doubt)
        }
    }

    /// Prepends `context` to the message.
    #[must_use]
    pub fn context(self, context: impl fmt::Display) -> Self {
        self.update_details(|details| details.message = format!("{context}: {}", details.message))
    }

    fn update_details(mut self, update_details: impl FnOnce(&mut Details)) -> Self {
        if let with_cause!(cause) = &mut self {
            update_details(Arc::make_mut(&mut cause.0));
        }
        self
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        self.0.source.iter().try_for_each(|source| write!(f, ": {source}"))
    }
}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { retryable, in_doubt, .. } = *self.0;
        write!(f, "{:?}, retryable: {retryable}, in_doubt: {in_doubt}", self.to_string())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PartialBatch(failure) => failure.fmt(f),
            with_cause!(cause) => cause.fmt(f),
        }
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        // Many client errors print their own sources, so the chain continues at the first one that is not yet shown.
        let underlying = self.get_ref()?;
        let text = self.to_string();
        std::iter::successors(underlying.source(), |&error| error.source())
            .find(|error| !text.contains(&error.to_string()))
    }
}

/// The send result of one record.
#[derive(Debug, Clone)]
#[doc(alias = "SendResult", alias = "DeliveryReport")]
pub enum Fate {
    /// The broker confirmed that it has stored the record.
    Confirmed,
    /// The broker rejected the record. It is not stored, and never will be.
    #[doc(alias = "Rejected")]
    Refused(Error),
    /// The record never left the client, and never will.
    NotSent(Error),
    /// The record was sent and no response arrived. It may have been stored, or may yet be.
    InDoubt(Error),
}

impl Fate {
    /// The result of each record in a request that failed as a whole with `error`.
    pub fn from_call_error(error: Error) -> Self {
        match error {
            _ if error.is_in_doubt() => Self::InDoubt(error),
            Error::Topology(_) | Error::Refused(_) => Self::Refused(error),
            _ => Self::NotSent(error),
        }
    }

    /// The record's error, unless it was confirmed.
    #[inline]
    pub fn error(&self) -> Option<&Error> {
        match self {
            Self::Confirmed => None,
            Self::Refused(error) | Self::NotSent(error) | Self::InDoubt(error) => Some(error),
        }
    }

    /// Merges the result of a resend. Only a confirmation replaces `InDoubt`, since the first copy may be stored.
    #[inline]
    pub fn update(&mut self, resend: Self) {
        *self = match (&*self, resend) {
            (Self::Confirmed, _) => Self::Confirmed,
            (Self::InDoubt(_), Self::Refused(error) | Self::NotSent(error)) => Self::InDoubt(error),
            (_, resend) => resend,
        };
    }
}

/// The per-record results of a batch that was not fully confirmed.
///
/// The lists contain ascending indices into the caller's slice. With `len` the size of the batch,
/// `succeeded + failed + unattempted == succeeded + to_republish == len`.
#[derive(Clone)]
pub struct BatchFailure(Arc<BatchFailureInner>);

#[derive(Default)]
struct BatchFailureInner {
    succeeded: usize,
    failed: Vec<usize>,
    unattempted: Vec<usize>,
    to_republish: Vec<usize>,
    in_doubt: Vec<usize>,
    permanent: Vec<usize>,
    /// One for each of `to_republish`, so never empty.
    errors: Vec<Error>,
    /// The index in `errors` of [`BatchFailure::source`].
    source: usize,
}

impl BatchFailure {
    /// Summarizes the send results of a batch.
    ///
    /// # Errors
    /// The summary, unless every record was confirmed.
    pub fn check(results: Vec<Fate>) -> Result<(), Self> {
        let mut inner = BatchFailureInner::default();
        for (index, result) in results.into_iter().enumerate() {
            let (list, error) = match result {
                Fate::Confirmed => {
                    inner.succeeded += 1;
                    continue;
                }
                Fate::Refused(error) => (&mut inner.failed, error.in_doubt(false)),
                Fate::NotSent(error) => (&mut inner.unattempted, error.in_doubt(false)),
                Fate::InDoubt(error) => {
                    inner.in_doubt.push(index);
                    (&mut inner.unattempted, error.in_doubt(true))
                }
            };
            list.push(index);
            inner.to_republish.push(index);
            if !error.is_retryable() {
                inner.permanent.push(index);
            }
            inner.errors.push(error);
        }
        inner.source = inner.errors.iter().position(Error::is_retryable).unwrap_or(0);
        if inner.errors.is_empty() { Ok(()) } else { Err(Self(Arc::new(inner))) }
    }

    /// How many records were confirmed. They are not necessarily a prefix of the batch.
    pub fn succeeded(&self) -> usize {
        self.0.succeeded
    }

    /// The records that the broker rejected. A timeout or a lost connection never puts a record here.
    pub fn failed(&self) -> &[usize] {
        &self.0.failed
    }

    /// The records without a broker response: never sent, or sent and never confirmed.
    #[doc(alias = "unconfirmed")]
    pub fn unattempted(&self) -> &[usize] {
        &self.0.unattempted
    }

    /// [`failed`](Self::failed) and [`unattempted`](Self::unattempted) together.
    pub fn to_republish(&self) -> &[usize] {
        &self.0.to_republish
    }

    /// The part of [`to_republish`](Self::to_republish) that may have been stored. Only these can become
    /// duplicates.
    pub fn in_doubt(&self) -> &[usize] {
        &self.0.in_doubt
    }

    /// The part of [`to_republish`](Self::to_republish) whose own error is not retryable.
    pub fn permanent(&self) -> &[usize] {
        &self.0.permanent
    }

    /// The first retryable error if there is one, else the first.
    pub fn source(&self) -> &Error {
        &self.0.errors[self.0.source]
    }

    /// One record's own error, unless it was confirmed.
    pub fn error_at(&self, index: usize) -> Option<&Error> {
        self.0.to_republish.binary_search(&index).ok().map(|position| &self.0.errors[position])
    }

    /// Whether [`source`](Self::source) is retryable, that is, whether any record is worth resending.
    pub fn is_retryable(&self) -> bool {
        self.source().is_retryable()
    }
}

/// A batch is partial only if some of it was confirmed. Otherwise this is the plain underlying error, which
/// is in doubt if any record is.
impl From<BatchFailure> for Error {
    fn from(failure: BatchFailure) -> Self {
        match failure.succeeded() {
            0 => failure.source().clone().in_doubt(!failure.in_doubt().is_empty()),
            _ => Self::PartialBatch(failure),
        }
    }
}

impl fmt::Display for BatchFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BatchFailureInner { succeeded, failed, to_republish, in_doubt, source, .. } = &*self.0;
        write!(
            f,
            "{succeeded} of {} records were confirmed ({} refused, {} in doubt, {} not sent); record {}: {}",
            succeeded + to_republish.len(),
            failed.len(),
            in_doubt.len(),
            to_republish.len() - failed.len() - in_doubt.len(),
            to_republish[*source],
            self.source(),
        )
    }
}

/// Prints only the summary, since the lists may have a million indices.
impl fmt::Debug for BatchFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BatchFailure").field(&self.to_string()).finish()
    }
}

impl StdError for BatchFailure {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        // `Display` includes the text of the inherent `source`.
        StdError::source(self.source())
    }
}

#[cfg(test)]
mod tests;
