//! Reads an output table of the outbox target with SQL.

use consignor_conformance::RawMessage;
use consignor_conformance::tail::Tail;
use consignor_outbox::sqlx::{self, AssertSqlSafe, Connection, PgConnection};
use consignor_transport::async_trait;

use super::ReadPhase;
use crate::error::Result;

pub(crate) struct TableTail {
    url: String,
    table: String,
    connection: Option<PgConnection>,
    /// A cursor on `seq` would skip rows that commit late, so the live reader sets `is_read` instead.
    phase: ReadPhase,
    /// The `seq` values of the previous page.
    last_page: Vec<i64>,
}

impl TableTail {
    pub(crate) fn new(url: &str, table: &str, phase: ReadPhase) -> Self {
        Self { url: url.into(), table: table.into(), connection: None, phase, last_page: Vec::new() }
    }
}

#[async_trait]
impl Tail for TableTail {
    async fn read(&mut self) -> Result<Vec<RawMessage>> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => PgConnection::connect(&self.url).await?,
        };
        let table = &self.table;
        let sql = match self.phase {
            ReadPhase::Live => format!(
                "WITH marked AS (UPDATE {table} SET is_read = true WHERE seq = ANY($1))
                 SELECT seq, entry FROM {table} WHERE NOT is_read AND seq NOT IN (SELECT unnest($1))"
            ),
            ReadPhase::Final => {
                format!("SELECT seq, entry FROM {table} WHERE seq > coalesce($1[cardinality($1::int8[])], 0)")
            }
        };
        let query = sqlx::query_as::<_, (i64, Vec<u8>)>(AssertSqlSafe(sql + " ORDER BY seq LIMIT 10000"));
        let rows = query.bind(&self.last_page).fetch_all(&mut connection).await?;
        let (sequences, entries): (Vec<_>, Vec<_>) = rows.into_iter().unzip();
        if self.phase == ReadPhase::Live || !sequences.is_empty() {
            self.last_page = sequences;
        }
        self.connection = Some(connection);
        Ok(entries.into_iter().map(RawMessage::new).collect())
    }
}
