//! Committing a transaction with a reliable result.
//!
//! PostgreSQL responds to the COMMIT of an aborted transaction with a rollback and no error, and a lost response leaves
//! the commit in doubt. Querying the transaction's id first detects the former, and allows resolving the latter.

use std::time::Duration;

use consignor::Error;
use sqlx::postgres::{PgDatabaseError, PgSeverity};
use sqlx::{PgPool, PgTransaction};
use tokio::time::{Instant, sleep, timeout_at};

use crate::error::{classify_error, create_timeout_error, run_with_timeout};

/// An SQL expression whose value changes with a restart, a failover, or a crash recovery, which resets the statistics.
/// After any of these, the server may reuse the id of a transaction that it has lost.
macro_rules! server_epoch {
    () => {
        "(SELECT concat(extract(epoch FROM pg_postmaster_start_time()), ' ', extract(epoch FROM stats_reset))
          FROM pg_stat_bgwriter)"
    };
}

const SELECT_TRANSACTION_ID: &str =
    concat!("SELECT pg_current_xact_id_if_assigned()::text, ", server_epoch!());
const SELECT_TRANSACTION_STATUS: &str =
    concat!("SELECT CASE WHEN $2 = ", server_epoch!(), " THEN pg_xact_status($1::text::xid8) END");

const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Commits within `timeout`, and returns whether the transaction has written anything. An error that is not in doubt
/// guarantees a rollback.
pub(crate) async fn commit_transaction(
    pool: &PgPool,
    mut transaction: PgTransaction<'_>,
    timeout: Duration,
) -> Result<bool, Error> {
    let deadline = Instant::now() + timeout;
    let (transaction_id, server_epoch): (Option<String>, String) = run_with_timeout(
        "transaction id query",
        timeout,
        sqlx::query_as(SELECT_TRANSACTION_ID).fetch_one(&mut *transaction),
    )
    .await?;
    // Half of the remaining time is reserved for resolving a lost response.
    let commit_timeout = deadline.saturating_duration_since(Instant::now()) / 2;
    let error = match tokio::time::timeout(commit_timeout, transaction.commit()).await {
        Ok(Ok(())) => return Ok(transaction_id.is_some()),
        Ok(Err(cause)) if is_rejection(&cause) => return Err(classify_error(cause)),
        Ok(Err(cause)) => Error::connection("the connection was lost during COMMIT").caused_by(cause),
        Err(_) => create_timeout_error("COMMIT", commit_timeout),
    };
    let Some(transaction_id) = transaction_id else { return Err(error) };
    match timeout_at(deadline, query_is_committed(pool, &transaction_id, &server_epoch)).await {
        Ok(Some(true)) => Ok(true),
        Ok(Some(false)) => Err(error),
        Ok(None) | Err(_) => Err(error.in_doubt(true)),
    }
}

/// Severity ERROR means a rollback, as for a deferred constraint. FATAL may follow a commit that took effect.
fn is_rejection(cause: &sqlx::Error) -> bool {
    let error = cause.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>());
    error.is_some_and(|error| error.severity() == PgSeverity::Error)
}

/// Polls until the transaction has ended. Returns `None` if the server cannot report its status.
async fn query_is_committed(pool: &PgPool, transaction_id: &str, server_epoch: &str) -> Option<bool> {
    loop {
        let status = sqlx::query_scalar::<_, Option<String>>(SELECT_TRANSACTION_STATUS)
            .bind(transaction_id)
            .bind(server_epoch);
        match status.fetch_one(pool).await.map_err(classify_error) {
            Ok(Some(status)) if status != "in progress" => return Some(status == "committed"),
            Ok(None) => return None,
            Err(error) if !error.is_retryable() => return None,
            _ => sleep(STATUS_POLL_INTERVAL).await,
        }
    }
}
