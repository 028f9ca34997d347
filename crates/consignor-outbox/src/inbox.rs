//! Idempotent handling: a message's id and the handler's writes commit in one transaction.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use consignor::{BatchFailure, Context, Error, HandlerOutcome, Returns};
use sqlx::{PgConnection, PgPool, PgTransaction};
use tokio::time::Instant;

use crate::commit::commit_transaction;
use crate::dedup::{self, DedupStatus};
use crate::error::{BoxError, CONNECT_TIMEOUT, is_outage, run_with_timeout};
use crate::table::{INBOX, Table};

const DAY: Duration = Duration::from_secs(86_400);
const COMMIT_TIMEOUT: Duration = Duration::from_secs(20);
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);

/// A table of the ids that each group has handled. It is cheap to clone.
///
/// ```
/// use consignor::prelude::*;
/// use consignor_outbox::Inbox;
///
/// #[derive(serde::Deserialize)]
/// struct Payment { cents: i64 }
///
/// #[subscriber("payments")]
/// async fn book(payment: &Payment, State(inbox): State<Inbox>, ctx: &mut Context<'_>) -> HandlerOutcome {
///     inbox.once(ctx, async |tx| {
///         sqlx::query("UPDATE totals SET cents = cents + $1").bind(payment.cents).execute(tx).await?;
///         Ok(())
///     }).await
/// }
/// ```
#[derive(Clone)]
pub struct Inbox {
    pool: PgPool,
    table: Table,
    retention: Duration,
    /// When the table was last verified and its expired ids were deleted. `None` before the first handler call.
    last_cleanup_at: Arc<Mutex<Option<Instant>>>,
}

impl Inbox {
    /// Uses the table `consignor.inbox` in the pool's database. This does no I/O.
    pub fn new(pool: PgPool) -> Self {
        Self { pool, table: Table::new(&INBOX), retention: 14 * DAY, last_cleanup_at: Arc::default() }
    }

    /// Sets the schema. The name is always quoted, so it is case-sensitive.
    #[must_use]
    pub fn schema(mut self, schema: &str) -> Self {
        self.table.schema = schema.into();
        Self { last_cleanup_at: Arc::default(), ..self }
    }

    /// Sets the table's name: up to 57 bytes, always quoted.
    #[must_use]
    pub fn table(mut self, table: &str) -> Self {
        self.table.name = table.into();
        Self { last_cleanup_at: Arc::default(), ..self }
    }

    /// Sets the minimum time for which an id is kept: 14 days by default. A later duplicate is handled again.
    #[must_use]
    pub fn retention(self, retention: Duration) -> Self {
        Self { retention: retention.min(365_000 * DAY), ..self }
    }

    /// Creates the schema and the table, or migrates them to the current version. Replicas may call it concurrently.
    pub async fn migrate(&self) -> Result<(), Error> {
        self.table.migrate(&self.pool).await
    }

    /// Returns the migrations as SQL for another migration tool: one script per version, from 1. The schema must exist.
    pub fn migrations(&self) -> Result<Vec<String>, Error> {
        self.table.render_migrations()
    }

    /// Deletes the ids whose retention has expired, and returns their count. An inbox that is in use does this
    /// automatically, once a minute.
    pub async fn expire(&self) -> Result<u64, Error> {
        dedup::delete_expired(&self.table, &self.pool).await
    }

    /// Runs `work` in a transaction that records the message's id, unless the group has handled that id. Return
    /// the outcome from the handler: it is an ack only once the transaction has committed.
    ///
    /// `work` returns `()` or a [`HandlerOutcome`]. An error, or any outcome but an ack, rolls everything back.
    pub async fn once<R: Returns<(), Reply = ()>>(
        &self,
        ctx: &Context<'_>,
        work: impl AsyncFnOnce(&mut PgConnection) -> Result<R, BoxError>,
    ) -> HandlerOutcome {
        let attempt = async {
            let (mut tx, statuses) = self.begin_transaction(ctx, 1).await?;
            if statuses[0] == DedupStatus::New {
                if let Err(outcome) = work(&mut tx).await?.into_result(&())
                    && !outcome.is_ack()
                {
                    return Ok(outcome);
                }
                self.commit_transaction(tx).await?;
            }
            Ok(HandlerOutcome::ack())
        };
        attempt.await.unwrap_or_else(|error| create_retry_outcome(ctx, error))
    }

    /// [`once`](Self::once) for a batch handler's whole input. `work` gets the new messages, without duplicates and in
    /// order, and does not run if there are none.
    ///
    /// `work` may also return one outcome per new message. Unless all are acks, the transaction is rolled back, and the
    /// acked messages are retried immediately, which does not count toward their maximum attempts.
    pub async fn once_each<T, R>(
        &self,
        messages: &[T],
        ctx: &Context<'_>,
        work: impl AsyncFnOnce(&[&T], &mut PgConnection) -> Result<R, BoxError>,
    ) -> Vec<HandlerOutcome>
    where
        R: Returns<[()], Reply = ()>,
    {
        let attempt = async {
            let (mut tx, statuses) = self.begin_transaction(ctx, messages.len()).await?;
            let new_messages =
                messages.iter().zip(&statuses).filter(|(_, status)| **status == DedupStatus::New);
            let new_messages: Vec<_> = new_messages.map(|(message, _)| message).collect();
            let new_count = new_messages.len();
            if new_count > 0 {
                match work(&new_messages, &mut tx).await?.into_result(&vec![(); new_count]) {
                    Err(outcomes) if outcomes.len() != new_count => {
                        return Err(format!(
                            "`work` returned {} outcomes for {new_count} new messages",
                            outcomes.len()
                        )
                        .into());
                    }
                    Err(outcomes) if !outcomes.iter().all(HandlerOutcome::is_ack) => {
                        return Ok(create_rollback_outcomes(&statuses, outcomes));
                    }
                    _ => {}
                }
                self.commit_transaction(tx).await?;
            }
            Ok(vec![HandlerOutcome::ack(); messages.len()])
        };
        attempt.await.unwrap_or_else(|error| vec![create_retry_outcome(ctx, error); ctx.messages().len()])
    }

    async fn begin_transaction(
        &self,
        ctx: &Context<'_>,
        message_count: usize,
    ) -> Result<(PgTransaction<'static>, Vec<DedupStatus>), Error> {
        if ctx.messages().len() != message_count {
            return Err(Error::invalid(format!(
                "the inbox got {message_count} messages, and the handler call has {}; pass a batch handler's \
                 whole input to `once_each`, and use `once` only for a single message",
                ctx.messages().len()
            )));
        }
        let result = async {
            let mut tx = run_with_timeout("BEGIN", CONNECT_TIMEOUT, self.pool.begin()).await?;
            self.maintain_table(&mut tx).await?;
            let statuses = dedup::record_ids(&self.table, self.retention, ctx, &mut tx).await?;
            Ok((tx, statuses))
        };
        // A failure before `work` runs, such as a missing table, does not count toward the messages' attempts.
        result.await.inspect_err(|_| ctx.spare_attempt())
    }

    async fn commit_transaction(&self, tx: PgTransaction<'_>) -> Result<(), Error> {
        if commit_transaction(&self.pool, tx, COMMIT_TIMEOUT).await? {
            return Ok(());
        }
        Err(Error::invalid(
            "the handler has ended the inbox's transaction; `work` must not commit or roll it back",
        ))
    }

    /// Once per `CLEANUP_INTERVAL`, verifies the table's version and starts deleting expired ids.
    async fn maintain_table(&self, connection: &mut PgConnection) -> Result<(), Error> {
        let lock_last_cleanup = || self.last_cleanup_at.lock().unwrap_or_else(PoisonError::into_inner);
        if lock_last_cleanup().is_some_and(|last_cleanup_at| last_cleanup_at.elapsed() < CLEANUP_INTERVAL) {
            return Ok(());
        }
        self.table.verify_version(connection).await?;
        *lock_last_cleanup() = Some(Instant::now());
        let inbox = self.clone();
        tokio::spawn(async move {
            if let Err(error) = inbox.expire().await {
                tracing::warn!(table = ?inbox.table, %error, "cannot delete expired ids from the inbox");
            }
        });
        Ok(())
    }
}

/// Returns a retry with `error` as its reason. If the database is unavailable, it does not count as an attempt.
fn create_retry_outcome(ctx: &Context<'_>, error: BoxError) -> HandlerOutcome {
    if has_transient_cause(&*error) {
        ctx.spare_attempt();
    }
    error.into()
}

/// Whether `error` or one of its causes is a database outage or a lost broker connection.
fn has_transient_cause(error: &(dyn std::error::Error + 'static)) -> bool {
    // The `source` of Consignor's errors omits the causes that their text includes.
    if let Some(failure) = error.downcast_ref::<BatchFailure>() {
        return has_transient_cause(failure.source());
    }
    match error.downcast_ref() {
        Some(Error::Connection(_)) => true,
        Some(Error::PartialBatch(failure)) => has_transient_cause(failure),
        Some(other) => other.get_ref().is_some_and(|cause| has_transient_cause(cause)),
        None => {
            error.downcast_ref().is_some_and(is_outage) || error.source().is_some_and(has_transient_cause)
        }
    }
}

/// Returns the outcomes of a whole batch whose transaction was rolled back, given the outcomes of its new messages.
fn create_rollback_outcomes(
    statuses: &[DedupStatus],
    new_outcomes: Vec<HandlerOutcome>,
) -> Vec<HandlerOutcome> {
    let mut new_outcomes = new_outcomes.into_iter();
    let retry_immediately = || HandlerOutcome::defer(Duration::ZERO);
    let get_outcome = |status: &DedupStatus| match status {
        DedupStatus::New => {
            new_outcomes.next().filter(|outcome| !outcome.is_ack()).unwrap_or_else(retry_immediately)
        }
        DedupStatus::DuplicateInBatch => retry_immediately(),
        DedupStatus::AlreadyHandled => HandlerOutcome::ack(),
    };
    statuses.iter().map(get_outcome).collect()
}

impl fmt::Debug for Inbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Inbox").field(&self.table).finish()
    }
}

#[cfg(test)]
mod tests {
    use consignor_transport::Fate;

    use super::*;

    #[test]
    fn a_transient_cause_is_found_inside_consignor_errors() {
        let create_partial_batch = |error| {
            Error::from(BatchFailure::check(vec![Fate::Confirmed, Fate::NotSent(error)]).unwrap_err())
        };
        assert!(has_transient_cause(&create_partial_batch(Error::connection("the connection was lost"))));
        assert!(has_transient_cause(&Error::invalid("cannot insert").caused_by(sqlx::Error::PoolTimedOut)));
        assert!(!has_transient_cause(&create_partial_batch(Error::refused("denied"))));
        assert!(!has_transient_cause(&Error::invalid("cannot insert").caused_by(sqlx::Error::RowNotFound)));
    }
}
