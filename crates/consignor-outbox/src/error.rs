//! Classifying PostgreSQL's errors.

use std::time::Duration;

use consignor::Error;
use sqlx::error::DatabaseError;
use sqlx::postgres::{PgDatabaseError, PgSeverity};

/// A type-erased error, so that `?` accepts the errors of both `sqlx` and Consignor.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The timeout for getting a connection, regardless of the pool's `acquire_timeout`.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The SQLSTATE classes of permanent connection failures: the credentials, the database's name, a permission or a
/// setting. Any other may be transient, such as 55000 while a database does not accept connections.
const PERMANENT_CLASSES: [&str; 5] = ["28", "3D", "42", "22", "0A"];

pub(crate) fn classify_error(cause: sqlx::Error) -> Error {
    let error = match &cause {
        sqlx::Error::PoolTimedOut => {
            Error::timeout("getting a PostgreSQL connection timed out (acquire_timeout)")
        }
        _ if is_outage(&cause) => Error::connection("PostgreSQL is unavailable"),
        sqlx::Error::Database(error) => classify_sqlstate(&error.code().unwrap_or_default()),
        _ => Error::invalid("a call to PostgreSQL failed"),
    };
    error.caused_by(cause)
}

fn classify_sqlstate(sqlstate: &str) -> Error {
    match sqlstate {
        // The table or the schema does not exist.
        "42P01" | "3F000" => Error::topology("a table is missing; run `migrate()`"),
        "25P02" => Error::refused("an earlier statement failed, so the transaction is rolled back"),
        // A serialization failure, a deadlock, a lock timeout, a cancelled statement.
        "40001" | "40P01" | "55P03" | "57014" => {
            Error::refused("PostgreSQL aborted the statement").retryable(true)
        }
        // The credentials are invalid, or the database does not exist.
        "28000" | "28P01" | "3D000" => {
            Error::invalid("PostgreSQL rejected the credentials or the database name")
        }
        _ => Error::refused("PostgreSQL rejected the statement"),
    }
}

/// Whether the server is unreachable, out of resources or failing over, so that the statement is not the cause.
pub(crate) fn is_outage(cause: &sqlx::Error) -> bool {
    match cause {
        sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::Protocol(_) => true,
        sqlx::Error::Database(error) => {
            let sqlstate = error.code().unwrap_or_default();
            // Connection error, insufficient resources, shutdown or idle session, system error, read-only standby,
            // idle transaction.
            ["08", "53", "57P", "58", "25006", "25P03"].iter().any(|class| sqlstate.starts_with(class))
                || is_fatal(&**error) && !PERMANENT_CLASSES.iter().any(|class| sqlstate.starts_with(class))
        }
        _ => false,
    }
}

/// Whether the server has rejected or terminated the connection, and not just a statement.
fn is_fatal(error: &(dyn DatabaseError + 'static)) -> bool {
    let error = error.try_downcast_ref::<PgDatabaseError>();
    error.is_some_and(|error| matches!(error.severity(), PgSeverity::Fatal | PgSeverity::Panic))
}

/// Applies `timeout` to `call`, since an unresponsive server never fails it. `operation` names it in the error.
pub(crate) async fn run_with_timeout<T>(
    operation: &str,
    timeout: Duration,
    call: impl Future<Output = Result<T, sqlx::Error>>,
) -> Result<T, Error> {
    let result = tokio::time::timeout(timeout, call).await;
    result.map_err(|_| create_timeout_error(operation, timeout))?.map_err(classify_error)
}

pub(crate) fn create_timeout_error(operation: &str, timeout: Duration) -> Error {
    Error::timeout(format!("PostgreSQL {operation} timed out (timeout = {timeout:.0?})"))
}
