//! The database and the settings of one outbox table.

use sqlx::PgPool;

use crate::size_limit::SizeLimit;
use crate::table::Table;

#[derive(Clone)]
pub(crate) struct Store {
    pub(crate) pool: PgPool,
    pub(crate) table: Table,
    /// Whether an insert sends a `NOTIFY` that wakes the relay.
    pub(crate) notify: bool,
    pub(crate) size_limit: SizeLimit,
}
