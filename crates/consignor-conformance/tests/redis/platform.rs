//! Interoperability: TLS, ACL rules, streams that other applications own, and other clients.

use consignor::redis::prelude::*;
use consignor_conformance::{
    Blobs, Certificates, LedgerSlot, Order, Recorder, TransportDriver, create_orders, find_free_port,
    post_order, wait_until,
};

use crate::server::ServerKind;
use crate::support::{DriverExt, GROUP, create_driver, format_tls_config, generate_name, to_vec};

/// The commands that `docs/brokers/redis.md` lists for a user without permission to create streams or groups.
pub(crate) const ACL_COMMANDS: &str = "+eval +evalsha +info +ping +type +exists +get +set +del +pexpire \
    +sismember +xadd +xdel +xlen +xrange +xinfo +xread +xreadgroup +xpending +xclaim +xack +xgroup|delconsumer";

pub(crate) async fn tls_accepts_a_valid_client_and_names_the_cause_of_each_failure(kind: ServerKind) {
    let certificates = Certificates::generate();
    let port = find_free_port();
    let ca = certificates.get_path("ca.pem");
    let config = format_tls_config(&certificates, port) + "user app on >hunter2 ~* +@all";
    let server = kind.start_with_config(&config).await;
    let create_broker = |host: &str| RedisBroker::new(format!("rediss://app:hunter2@{host}:{port}"));
    let broker_from_setters = RedisBroker::new(format!("redis://127.0.0.1:{port}")).login("app", "hunter2");

    for broker in [create_broker("127.0.0.1"), broker_from_setters.clone()] {
        let driver = TransportDriver::new(&broker.tls(certificates.create_mutual_tls()));
        let stream = driver.declare_stream().await;
        driver.publish(&stream, 0..3000).await;
        assert_eq!(server.read_numbers(&stream).await, to_vec(0..3000));
        assert_eq!(driver.subscribe(&stream, GROUP).await.receive(3000).await.0, to_vec(0..3000));
    }
    for (broker, expected_text) in [
        (broker_from_setters.tls(certificates.create_mutual_tls()).login("app", "hunter3"), "password"),
        (create_broker("127.0.0.1"), "no trusted CA"),
        (create_broker("127.0.0.1").tls(certificates.create_wrong_ca_tls()), "no trusted CA"),
        (create_broker("localhost").tls(certificates.create_mutual_tls()), "host name"),
        (create_broker("127.0.0.1").tls(certificates.create_server_auth_tls()), "client certificate"),
        (
            create_broker("127.0.0.1").tls(Tls::new().ca_file(certificates.get_path("missing.pem"))),
            "missing.pem",
        ),
        (
            create_broker("127.0.0.1").tls(certificates.create_server_auth_tls().client_files(&ca, &ca)),
            "no private key",
        ),
    ] {
        let error = broker.publisher().publish_batch::<Order>(&create_orders([0])).await.unwrap_err();
        assert!(
            !error.is_retryable() && error.to_string().contains(expected_text),
            "{expected_text}: {error:?}"
        );
        assert!(!format!("{error:?} {broker:?}").contains("hunter"));
    }
}

pub(crate) async fn a_user_without_create_permissions_works_on_streams_with_custom_fields(kind: ServerKind) {
    let server =
        kind.start_with_config(&format!("user app on >hunter2 ~shop:* ~consignor* {ACL_COMMANDS}")).await;
    let names = ["orders", "debits", "credits", "orders.dead-letters.books"];
    let broker = names.into_iter().fold(RedisBroker::new(&server.url), |broker, name| {
        let stream = ExistingStream::new(format!("shop:{name}")).payload_field("body");
        broker.existing_stream(name, stream.id_field("uuid").key_field("customer"))
    });
    let error = broker.declare::<Order>().await.unwrap_err();
    assert!(matches!(error, Error::Topology(_)) && error.to_string().contains("shop:orders"), "{error:?}");

    for name in names {
        server.execute(&["XGROUP", "CREATE", &format!("shop:{name}"), "books", "0", "MKSTREAM"]).await;
    }
    let body = r#"{"id":7,"customer":"ada","note":""}"#;
    server.execute(&["XADD", "shop:orders", "*", "uuid", "u-7", "customer", "ada", "body", body]).await;
    server
        .execute(&["XADD", "shop:orders", "*", "uuid", "u-8", "body", "poison", "payload", "a header"])
        .await;
    let broker = broker.login("app", "hunter2").topology(Topology::Verify);
    let order = create_orders([9]).remove(0);
    broker.publisher().message(&order).id("u-9").header("body", "a header").publish().await.unwrap();

    let app = Consignor::new(AppInfo::new("books", "0")).with_broker(broker, |b| {
        b.include(post_order).out(LedgerSlot, TransactionalPublish).exactly_once().build()
    });
    let running = app.start().await.unwrap();
    wait_until("the orders are handled", async || {
        server.count_entries("shop:debits").await == 2
            && server.count_entries("shop:orders.dead-letters.books").await == 1
    })
    .await;
    running.shutdown().await.unwrap();

    let to_field = |name: &str, value: &str| (name.to_owned(), value.as_bytes().to_vec());
    let inputs = server.read_entries("shop:orders").await;
    let dead_letters = server.read_entries("shop:orders.dead-letters.books").await;
    assert_eq!(
        (inputs.len(), server.count_pending("shop:orders", "books").await),
        (3, 0),
        "the inputs should be acked and not trimmed"
    );
    assert_eq!(
        inputs[2][1..],
        [to_field("uuid", "u-9"), to_field("customer", "customer-4"), to_field(":body", "a header")]
    );
    assert!(
        server
            .read_entries("shop:debits")
            .await
            .iter()
            .any(|entry| entry[0] == to_field("body", r#"{"id":7}"#))
    );
    for expected in [to_field("body", "poison"), to_field("payload", "a header")] {
        assert!(dead_letters[0].contains(&expected), "{dead_letters:?}");
    }
    let denials: Vec<redis::Value> = server.query(&["ACL", "LOG"]).await;
    assert!(denials.iter().all(|denial| format!("{denial:?}").contains("client")), "{denials:?}");
}

pub(crate) async fn the_backlog_counts_the_entries_that_the_group_has_not_acked(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver(&server.url);
    assert_eq!(driver.transport().system(), "redis");
    let stream = driver.declare_stream().await;
    let consumer = driver.subscribe(&stream, GROUP).await;
    assert_eq!(consumer.source().backlog().await.unwrap(), Some(0));
    driver.publish(&stream, 0..20).await;
    let (_, positions) = consumer.receive(5).await;
    assert_eq!(consumer.source().backlog().await.unwrap(), Some(20));
    consumer.ack(&positions[..3]).await.unwrap();
    assert_eq!(consumer.source().backlog().await.unwrap(), Some(17));
    let (_, remaining) = consumer.receive(15).await;
    consumer.ack(&remaining).await.unwrap();
    assert_eq!(consumer.source().backlog().await.unwrap(), Some(2));
}

/// Asserts the entries that Consignor has published, and adds similar ones.
const PYTHON_SCRIPT: &str = r#"
import redis, sys
server, (outbound_stream, inbound_stream) = redis.Redis.from_url(sys.argv[1]), sys.argv[2:]
entries = [fields for _, fields in server.xrange(outbound_stream)]
metadata = {b"x-message-key": b"\xff\x00", b"origin": "größe".encode()}
expected = [{b"payload": b"\x00\x01", b"x-message-id": b"0", **metadata}, {b"x-message-id": b"1", **metadata}]
assert entries == expected, entries
server.xadd(inbound_stream, {"origin": "python", "x-message-key": b"\xfe", "x-message-id": "py-0", "payload": b"\x02"})
server.xadd(inbound_stream, {"origin": "python", "x-message-key": b"\xfe", "x-message-id": "py-1"})
"#;

#[subscriber(Blobs)]
async fn record_blob(payload: &Option<Vec<u8>>, State(seen): State<Recorder<String>>, ctx: &mut Context<'_>) {
    let message = &ctx.messages()[0];
    let origin = message.headers().get_str("origin");
    seen.push(format!("{} {:?} {origin:?} {payload:?}", message.id(), message.key()));
}

pub(crate) async fn redis_py_reads_and_writes_the_same_entries(kind: ServerKind) {
    let server = kind.get_shared_server();
    let outbound_stream = generate_name("outbound");
    let inbound_stream = generate_name("inbound");
    let publisher = RedisBroker::new(&server.url).publisher();
    for (id, payload) in [Some(vec![0, 1]), None].iter().enumerate() {
        let message = publisher.message_for::<Blobs>(payload).to(&outbound_stream).id(id);
        message.key_bytes([0xff, 0]).header("origin", "größe").publish().await.unwrap();
    }
    let mut python = tokio::process::Command::new(kind.get_env_var("PYTHON"));
    assert!(
        python
            .args(["-c", PYTHON_SCRIPT, &server.url, &outbound_stream, &inbound_stream])
            .status()
            .await
            .unwrap()
            .success()
    );

    let seen = Recorder::default();
    let broker = RedisBroker::new(&server.url).rename(move |topic| topic.replace("blobs", &inbound_stream));
    let app = Consignor::new(AppInfo::new("app", "0")).with_state(seen.clone());
    let running = app.with_broker(broker, |b| b.include(record_blob).build()).start().await.unwrap();
    let expected =
        [r#"py-0 Some([254]) Some("python") Some([2])"#, r#"py-1 Some([254]) Some("python") None"#];
    assert_eq!(seen.wait_for_sorted(2).await, expected);
    running.shutdown().await.unwrap();
}
