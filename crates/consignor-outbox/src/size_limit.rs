//! The maximum record size of an outbox, which is the limit of its relay's broker.
//!
//! A row that the broker rejects would be parked, and would block its key. The writer may run in a different process
//! than the relay, so the relay stores its broker's limit in a column's comment, which needs no migration.

use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use consignor::Error;
use consignor_transport::Transport;
use sqlx::PgExecutor;

use crate::error::classify_error;
use crate::table::Table;

/// Every broker accepts a record of this size by default, so writing one needs no lookup.
const UNCHECKED_BYTES: usize = 64 << 10;
/// The limit until a relay has reported its broker's. Kafka and NATS accept 1 MiB by default, overhead included.
const FALLBACK_BYTES: usize = 1_000_000;
/// The timeout for querying the broker's limit. An outbox must accept rows while its broker is unavailable.
const BROKER_TIMEOUT: Duration = Duration::from_secs(2);

const COMMENT_PREFIX: &str = "The largest record that the broker accepts, in bytes: ";
const READ_COMMENT: &str = "SELECT col_description(attrelid, attnum) FROM pg_attribute WHERE attrelid = $1::text::regclass AND attname = 'payload'";

#[derive(Clone, Default)]
pub(crate) struct SizeLimit {
    /// Set by `Outbox::max_record_bytes`.
    pub(crate) configured_bytes: Option<usize>,
    /// The broker of the latest relay that this outbox or a clone has created.
    broker: Arc<RwLock<Option<RelayBroker>>>,
}

#[derive(Clone)]
struct RelayBroker {
    transport: Arc<dyn Transport>,
    max_record_bytes: usize,
}

impl SizeLimit {
    pub(crate) fn set_broker(&self, transport: Arc<dyn Transport>) {
        let broker = RelayBroker { max_record_bytes: transport.capabilities().max_record_bytes, transport };
        *self.broker.write().unwrap_or_else(PoisonError::into_inner) = Some(broker);
    }

    /// For a clone that writes to another table, whose relay may have another broker.
    pub(crate) fn clear_broker(&mut self) {
        self.broker = Arc::default();
    }

    /// Returns the limit for a statement whose largest record has `largest_bytes`.
    pub(crate) async fn resolve_limit(
        &self,
        largest_bytes: usize,
        table: &Table,
        executor: impl PgExecutor<'_>,
    ) -> Result<ResolvedLimit, Error> {
        let broker = self.broker.read().unwrap_or_else(PoisonError::into_inner).clone();
        let static_limit = broker.as_ref().map_or(usize::MAX, |broker| broker.max_record_bytes);
        if largest_bytes <= UNCHECKED_BYTES {
            return Ok(ResolvedLimit::Known(static_limit));
        }
        if let Some(broker) = broker
            && let Ok(Ok(byte_count)) =
                tokio::time::timeout(BROKER_TIMEOUT, broker.transport.get_max_record_bytes()).await
        {
            return Ok(ResolvedLimit::Known(byte_count));
        }
        Ok(match read_limit(table, executor).await?.or(self.configured_bytes) {
            Some(byte_count) => ResolvedLimit::Known(byte_count.min(static_limit)),
            None => ResolvedLimit::Unknown(FALLBACK_BYTES.min(static_limit)),
        })
    }
}

#[derive(Clone, Copy)]
pub(crate) enum ResolvedLimit {
    Known(usize),
    /// No relay has reported its broker's limit, and this is the fallback.
    Unknown(usize),
}

impl ResolvedLimit {
    pub(crate) fn check_size(self, topic: &str, size: usize) -> Result<(), Error> {
        let reason = match self {
            Self::Known(limit) | Self::Unknown(limit) if size <= limit => return Ok(()),
            Self::Known(limit) => format!(
                "the limit of the outbox's broker is {limit}; reduce its size, or store its body elsewhere and \
                 publish a reference"
            ),
            Self::Unknown(limit) => format!(
                "the limit is {limit} until a relay has reported the broker's; start the relay first, or set \
                 `.max_record_bytes(..)` to that limit"
            ),
        };
        Err(Error::too_large(format!("a record for topic {topic:?} has {size} bytes, and {reason}")))
    }
}

pub(crate) async fn read_limit(table: &Table, executor: impl PgExecutor<'_>) -> Result<Option<usize>, Error> {
    let read = sqlx::query_scalar::<_, Option<String>>(READ_COMMENT).bind(table.format_qualified_name()?);
    let comment = read.fetch_optional(executor).await.map_err(classify_error)?.flatten();
    Ok(comment.and_then(|comment| comment.strip_prefix(COMMENT_PREFIX)?.parse().ok()))
}

/// Only the table's owner has permission to do this.
pub(crate) async fn write_limit(
    table: &Table,
    byte_count: usize,
    executor: impl PgExecutor<'_>,
) -> Result<(), Error> {
    let statement = table
        .render_sql(&format!("COMMENT ON COLUMN {{table}}.payload IS '{COMMENT_PREFIX}{byte_count}'"))?;
    executor.execute(statement).await.map(drop).map_err(classify_error)
}
