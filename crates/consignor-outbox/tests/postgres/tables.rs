//! Migrations, names, versions, and dump and restore.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use sqlx::{AssertSqlSafe, Executor};

use crate::context::*;

#[test]
#[ignore = "needs PostgreSQL"]
fn special_characters_are_quoted_and_replicas_may_migrate_concurrently() {
    run_with_context(async |context| {
        let (schema, table) = (format!("{} \"A\"; --'$$", context.schema), "Sel\"ect {table} $1 \\ é");
        let outbox = context.outbox.clone().schema(&schema).table(table);
        let inbox = context.inbox.clone().schema(&schema).table("outbox");
        tokio::try_join!(outbox.migrate(), outbox.migrate(), inbox.migrate(), inbox.migrate()).unwrap();
        let mut tx = context.pool.begin().await.unwrap();
        outbox.within(&mut tx).publish_batch::<Order>(&create_orders(0..3)).await.unwrap();
        tx.commit().await.unwrap();
        let sent = wait_until("all orders are sent", async || context.list_sent("orders") == [0, 1, 2]);
        outbox.relay(&context.broker).run_until(sent).await.unwrap();
        assert_eq!((outbox.backlog().await.unwrap().waiting, inbox.expire().await.unwrap()), (0, 0));
        context.execute(&format!("DROP SCHEMA \"{}\" CASCADE", schema.replace('"', "\"\""))).await;
    });
}

#[test]
#[ignore = "needs PostgreSQL"]
fn a_missing_newer_or_foreign_table_is_rejected_and_the_sql_migrations_create_a_valid_one() {
    run_with_context(async |context| {
        let assert_rejected = async |outbox: &Outbox, text: &str| {
            let relay_result = outbox.relay(&context.broker).run_until(std::future::pending::<()>()).await;
            for error in [relay_result.unwrap_err(), outbox.declare::<Order>().await.unwrap_err()] {
                assert!(matches!(error, Error::Topology(_)) && error.to_string().contains(text), "{error}");
            }
        };
        let other = context.outbox.clone().table("other");
        assert_rejected(&other, "is missing; run `migrate()`").await;
        for script in other.migrations().unwrap() {
            context.pool.execute(AssertSqlSafe(script)).await.unwrap();
        }
        other.publisher().publish::<Order>(&create_orders([0])[0]).await.unwrap();
        other.migrate().await.unwrap();

        context.execute("COMMENT ON TABLE {schema}.other IS 'Consignor outbox, version 2'").await;
        assert_rejected(&other, "has version 2").await;
        other.migrate().await.unwrap_err();
        assert_rejected(&other.table("inbox"), "is not a Consignor outbox").await;
    });
}

#[tokio::test]
async fn a_server_that_cannot_be_reached_is_a_retryable_error_without_the_password() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let proxy = Proxy::start(&listener.local_addr().unwrap().to_string()).await.unwrap();
    proxy.refuse_connections();
    let outbox = Outbox::new(create_pool(&format!("postgres://app:secret@{}/shop", proxy.address())));
    let error = outbox.publisher().publish::<Order>(&create_orders([0])[0]).await.unwrap_err();
    assert!(
        matches!(error, Error::Connection(_)) && error.is_retryable() && !error.is_in_doubt(),
        "{error:?}"
    );
    assert!(!format!("{error:?} {outbox:?}").contains("secret"));
}

/// A dedicated PostgreSQL cluster, whose transaction ids start from the beginning.
struct TestServer(PathBuf);

impl TestServer {
    fn run_script(&self, action: &str) -> String {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/brokers"));
        let output =
            command.args([action, "postgres"]).env("CONSIGNOR_BROKERS_DIR", &self.0).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().replace('\\', "")
    }

    fn get_env_var(&self, name: &str) -> String {
        self.run_script("env")
            .lines()
            .find_map(|line| Some(line.split_once(&format!("{name}="))?.1.into()))
            .unwrap()
    }
}

impl Drop for TestServer {
    fn drop(&mut self) {
        self.run_script("down");
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
fn an_outbox_that_is_restored_into_a_fresh_cluster_drains_in_order() {
    run_with_context(async |context| {
        let relay = context.start_relay().await;
        context.write_messages::<Order>(&create_orders(0..10)).await;
        context.wait_for_backlog(0, 0).await;
        relay.shutdown().await.unwrap();
        context.write_messages::<Order>(&create_orders(10..20)).await;

        let server = TestServer(std::env::temp_dir().join(format!("consignor-{}", context.schema)));
        server.run_script("up");
        let programs = PathBuf::from(server.get_env_var("PROGRAMS"));
        let restored_url = server.get_env_var("URL");
        let mut dump = Command::new(programs.join("pg_dump"));
        let mut dump = dump
            .args(["--no-owner", "-n", &context.schema, &get_database_url()])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut restore = Command::new(programs.join("psql"));
        let restore = restore
            .args(["-v", "ON_ERROR_STOP=1", &restored_url])
            .stdin(dump.stdout.take().unwrap())
            .output();
        assert!(dump.wait().unwrap().success() && restore.unwrap().status.success());

        let restored = TestContext {
            broker: context.broker.clone(),
            ..TestContext::connect(&restored_url, context.schema.clone())
        };
        restored.write_messages::<Order>(&create_orders(20..30)).await;
        let relay = restored.start_relay().await;
        restored.wait_for_backlog(0, 0).await;
        relay.shutdown().await.unwrap();
        restored.pool.close().await;
        assert_eq!(context.list_sent("orders"), Vec::from_iter(0..30));
    });
}
