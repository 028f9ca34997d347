//! The lock primitive with which the runtime elects a group's single active consumer.

use async_trait::async_trait;

use crate::error::Error;
use crate::spec::ConsumerMode;

/// A consumer group's single-active-consumer lock, on a broker whose competing consumers would reorder a key.
///
/// The runtime decides when the lock is needed, and passes that to [`reset`](crate::Source::reset) as a
/// [`ConsumerMode`]. After each `subscribe` and `reset`, if [`mode`](Self::mode) is `Exclusive`, it runs the standby
/// loop: it alternates [`try_acquire`](Self::try_acquire) and [`wait_for_release`](Self::wait_for_release), and calls
/// `receive` only after `Acquired`. `extend` is called during the loop too, and must not fail for lack of the lock.
///
/// The source renews an acquired lock in `extend`, and releases it in `close`. After the lock has expired, `receive`,
/// `ack` and `commit` must fail. A new owner must deliver no message before an older one that another consumer has
/// received and not acked.
#[async_trait]
pub trait ConsumerLock: Send + Sync {
    /// The mode that is in effect since the last `subscribe` or `reset`.
    ///
    /// It is the requested mode, with two exceptions. It is `Exclusive` if the broker shows that the lock is needed,
    /// for example because the mode was `Tentative` and the topic is marked as keyed or another consumer owns the lock.
    /// It is `Competing` if this group's configuration on the broker keeps key order without a lock.
    fn mode(&self) -> ConsumerMode;

    /// Makes one attempt, without waiting for another owner. Idempotent: the owner gets `Acquired` again.
    async fn try_acquire(&self) -> Result<LockAttempt, Error>;

    /// Resolves when the next attempt is worthwhile: after a poll interval, or on the broker's notification.
    async fn wait_for_release(&self) -> Result<(), Error>;
}

/// The result of [`ConsumerLock::try_acquire`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum LockAttempt {
    /// This consumer owns the lock.
    Acquired,
    /// Another consumer owns the lock.
    Busy,
    /// The credentials or the broker's configuration do not permit the lock. The error names the remedy.
    ///
    /// If the topic declares a key, the subscription fails with this error. Otherwise the runtime logs it as a warning,
    /// and resets to [`ConsumerMode::Competing`].
    Denied(Error),
}
