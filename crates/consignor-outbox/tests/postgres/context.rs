//! The fixture of one test: its schema, outbox, inbox and broker.

use std::time::Duration;

pub(crate) use consignor::memory::prelude::*;
pub(crate) use consignor_conformance::{
    Order, Orders, Proxy, Receipt, Recorder, create_orders, run_test, wait_until,
};
pub(crate) use consignor_outbox::{Inbox, Outbox};
use sqlx::postgres::PgPoolOptions;
use sqlx::{AssertSqlSafe, Executor, PgPool, PgTransaction};

pub(crate) fn get_database_url() -> String {
    std::env::var("CONSIGNOR_POSTGRES_URL").expect("CONSIGNOR_POSTGRES_URL should be set")
}

pub(crate) fn create_pool(url: &str) -> PgPool {
    PgPoolOptions::new().connect_lazy(url).expect("the URL should be valid")
}

pub(crate) struct TestContext {
    pub(crate) schema: String,
    pub(crate) pool: PgPool,
    pub(crate) outbox: Outbox,
    pub(crate) inbox: Inbox,
    pub(crate) broker: MemoryBroker,
}

/// Runs `test` with a new schema that has an outbox, an inbox and a table `effects (id)`.
pub(crate) fn run_with_context(test: impl AsyncFnOnce(&TestContext)) {
    run_test(async {
        let context =
            TestContext::connect(&get_database_url(), format!("t{:012x}", fastrand::u64(..1 << 48)));
        context.outbox.migrate().await.unwrap();
        context.inbox.migrate().await.unwrap();
        context.execute("CREATE TABLE {schema}.effects (id bigint NOT NULL)").await;
        test(&context).await;
        context.execute("DROP SCHEMA {schema} CASCADE").await;
    });
}

impl TestContext {
    pub(crate) fn connect(url: &str, schema: String) -> Self {
        let pool = create_pool(url);
        let outbox = Outbox::new(pool.clone()).schema(&schema);
        let inbox = Inbox::new(pool.clone()).schema(&schema);
        Self { schema, pool, outbox, inbox, broker: MemoryBroker::new() }
    }

    /// Returns a context with the same tables and broker, whose database connections go through the returned proxy.
    pub(crate) async fn connect_through_proxy(&self) -> (Self, Proxy) {
        let proxy = Proxy::start(&get_database_url()).await.unwrap();
        (
            Self {
                broker: self.broker.clone(),
                ..Self::connect(&proxy.rewrite_url(&get_database_url()), self.schema.clone())
            },
            proxy,
        )
    }

    pub(crate) fn render_sql(&self, statement: &str) -> AssertSqlSafe<String> {
        AssertSqlSafe(statement.replace("{schema}", &self.schema))
    }

    pub(crate) async fn execute(&self, statements: &str) {
        self.pool.execute(self.render_sql(statements)).await.unwrap();
    }

    pub(crate) async fn query_numbers(&self, query: &str) -> Vec<i64> {
        sqlx::query_scalar(self.render_sql(query)).fetch_all(&self.pool).await.unwrap()
    }

    pub(crate) async fn list_effects(&self) -> Vec<i64> {
        self.query_numbers("SELECT id FROM {schema}.effects ORDER BY id").await
    }

    /// Returns an open transaction that has published `messages`.
    pub(crate) async fn begin_with_messages<T: Topic>(
        &self,
        messages: &[T::Message],
    ) -> PgTransaction<'static> {
        let mut tx = self.pool.begin().await.unwrap();
        self.outbox.within(&mut tx).publish_batch::<T>(messages).await.unwrap();
        tx
    }

    pub(crate) async fn write_messages<T: Topic>(&self, messages: &[T::Message]) {
        self.begin_with_messages::<T>(messages).await.commit().await.unwrap();
    }

    pub(crate) async fn start_relay(&self) -> Running {
        self.start_relay_to(&self.broker).await
    }

    pub(crate) async fn start_relay_to(&self, broker: &impl Broker) -> Running {
        let relay = self.outbox.relay(broker).poll_interval(Duration::from_millis(200));
        create_app().with_task(|stopping| relay.run_until(stopping)).start().await.unwrap()
    }

    /// Waits until the backlog has exactly `waiting` and `parked` rows.
    pub(crate) async fn wait_for_backlog(&self, waiting: u64, parked: u64) {
        wait_until(&format!("{waiting} rows are waiting and {parked} are parked"), async || {
            let backlog = self.outbox.backlog().await.unwrap();
            (backlog.waiting, backlog.parked) == (waiting, parked)
        })
        .await;
    }

    /// Waits until `tx` blocks a statement of another session.
    pub(crate) async fn wait_for_blocked_session(&self, tx: &mut PgTransaction<'_>) {
        let pid: i32 = sqlx::query_scalar("SELECT pg_backend_pid()").fetch_one(&mut **tx).await.unwrap();
        let waiters =
            format!("SELECT pid::int8 FROM pg_stat_activity WHERE {pid} = ANY(pg_blocking_pids(pid))");
        wait_until("a session is blocked", async || !self.query_numbers(&waiters).await.is_empty()).await;
    }

    /// Returns the number of each message that the broker has stored in `topic`.
    pub(crate) fn list_sent(&self, topic: &str) -> Vec<u64> {
        self.broker
            .messages(topic)
            .iter()
            .map(|message| parse_payload_number(message.payload.as_deref()))
            .collect()
    }
}

pub(crate) fn create_app() -> Consignor {
    Consignor::new(AppInfo::new("shop", "1"))
}

pub(crate) fn parse_payload_number(payload: Option<&[u8]>) -> u64 {
    serde_json::from_slice::<serde_json::Value>(payload.unwrap()).unwrap()["id"].as_u64().unwrap()
}

pub(crate) fn to_sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

/// Asserts that `sent` has each number of `0..count`, and that the first occurrences of each key are in order.
#[track_caller]
pub(crate) fn assert_complete_and_in_key_order(sent: &[u64], count: u64) {
    let mut next_ids = [0, 1, 2, 3, 4];
    for &id in sent {
        let next_id = &mut next_ids[id as usize % 5];
        assert!(id <= *next_id, "{id} was sent before {next_id}");
        *next_id += if id == *next_id { 5 } else { 0 };
    }
    assert!(next_ids.iter().all(|&next_id| next_id >= count), "some of {next_ids:?} were never sent");
}
