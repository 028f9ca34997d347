//! Consumer groups, leases, trimming and the consumer lock.

use std::collections::HashMap;
use std::time::Duration;

use consignor_conformance::driver::{create_numbered_batch, create_padded_batch};
use consignor_conformance::{Proxy, wait_until};
use consignor_transport::{Error, FetchLimit, LockAttempt, Position};

use crate::server::{ServerKind, TestServer, connect};
use crate::support::{
    DriverExt, FETCH_LIMIT, GROUP, LONG_LEASE, assert_reset_required, create_driver,
    create_driver_with_lease, create_driver_without_retention, generate_name, to_vec, try_acquire_lock,
};

async fn count_consumers(server: &TestServer, stream: &str) -> usize {
    server.query::<Vec<HashMap<String, redis::Value>>>(&["XINFO", "CONSUMERS", stream, GROUP]).await.len()
}

pub(crate) async fn only_entries_that_every_group_has_acked_are_trimmed(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver_without_retention(&server.url);
    let stream = driver.declare_stream().await;
    let output = driver.declare_stream().await;
    driver.publish(&stream, 0..300).await;
    let fast = driver.subscribe(&stream, "fast").await;
    let slow = driver.subscribe(&stream, "slow").await;

    fast.ack(&fast.receive(300).await.1).await.unwrap();
    assert_eq!(server.count_entries(&stream).await, 300);
    let (_, positions) = slow.receive(200).await;
    slow.ack(&[&positions[..110], &positions[111..]].concat()).await.unwrap();
    assert_eq!(server.read_numbers(&stream).await, to_vec(110..300));
    slow.ack(&positions[110..111]).await.unwrap();
    assert_eq!(server.read_numbers(&stream).await, to_vec(200..300));

    slow.commit(create_numbered_batch(&[&output], 0..5), &slow.receive(100).await.1).await.unwrap();
    assert_eq!((server.count_entries(&stream).await, server.count_entries(&output).await), (0, 5));
}

pub(crate) async fn entries_of_another_client_are_decoded_unchanged(kind: ServerKind) {
    let server = kind.get_shared_server();
    let stream = generate_name("foreign");
    let mut connection = connect(&server.url).await.unwrap();
    let fields: [&[u8]; 8] =
        [b"\xff", b"\r\n", b"x-message-key", b"\xfe", b"payload", b"", b"payload", b"again"];
    redis::cmd("XADD").arg(&stream).arg("5-1").arg(&fields).exec_async(&mut connection).await.unwrap();
    server.execute(&["XADD", &stream, &format!("{0}-{1}", u64::MAX, 7), "colour", "red"]).await;

    let consumer = create_driver(&server.url).subscribe(&stream, GROUP).await;
    let deliveries = consumer.try_fetch(FETCH_LIMIT).await.unwrap();
    let first = deliveries.records().get(0);
    let second = deliveries.records().get(1);
    assert_eq!((first.key, first.payload), (Some(fields[3]), Some(fields[5])));
    assert_eq!(
        first.headers.raw().collect::<Vec<_>>(),
        [(fields[0], Some(fields[1])), (fields[6], Some(fields[7]))]
    );
    assert_eq!((first.id, deliveries.timestamp(0)), (format!("{stream}:5-1").as_bytes(), Some(5)));
    assert_eq!((second.payload, second.headers.get_str("colour")), (None, Some("red")));
    assert_eq!(deliveries.position(1), Position::new(u64::MAX, 7));

    consumer.ack(&[deliveries.position(0), deliveries.position(1)]).await.unwrap();
    assert_eq!(server.count_pending(&stream, GROUP).await, 0);
}

pub(crate) async fn fetches_of_large_entries_respect_the_byte_limit(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver(&server.url);
    let stream = driver.declare_stream().await;
    driver.send(create_padded_batch(&[&stream], 0..40, |_| 100_000)).await;
    let consumer = driver.subscribe(&stream, GROUP).await;

    // New entries first, and then the same entries after they are requeued.
    for _ in 0..2 {
        for _ in 0..8 {
            assert_eq!(
                consumer.try_fetch(FetchLimit::new(FETCH_LIMIT.messages, 450_000)).await.unwrap().len(),
                5
            );
        }
        consumer.try_reset().await.unwrap();
    }
    server.execute(&["DEL", &stream]).await;
}

pub(crate) async fn a_crashed_consumer_is_deleted_and_its_entries_precede_new_ones(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver_with_lease(&server.url, Duration::from_millis(300));
    let stream = driver.declare_stream().await;
    driver.publish(&stream, 0..10).await;
    let (_, abandoned) = driver.subscribe(&stream, GROUP).await.receive(5).await;
    server.execute(&["XTRIM", &stream, "MINID", &abandoned[1].to_string()]).await;
    server.execute(&["XDEL", &stream, &abandoned[3].to_string()]).await;
    let list_expired = ["XPENDING", &stream, GROUP, "IDLE", "300", "-", "+", "9"];
    wait_until("the leases have expired", async || {
        server.query::<Vec<redis::Value>>(&list_expired).await.len() == 5
    })
    .await;

    let successor = driver.subscribe(&stream, GROUP).await;
    let (numbers, positions) = successor.receive(8).await;
    assert_eq!(numbers, [1, 2, 4, 5, 6, 7, 8, 9]);
    successor.ack(&positions).await.unwrap();
    assert_eq!(server.count_pending(&stream, GROUP).await, 0);
    wait_until("the crashed consumer is deleted", async || {
        successor.try_fetch(FETCH_LIMIT).await.unwrap().is_empty()
            && count_consumers(&server, &stream).await == 1
    })
    .await;
    successor.close().await;
    assert_eq!(count_consumers(&server, &stream).await, 0);
}

pub(crate) async fn entries_whose_read_reply_was_lost_are_redelivered_immediately(kind: ServerKind) {
    let server = kind.get_shared_server();
    let proxy = Proxy::start(&server.url).await.unwrap();
    let driver = create_driver_with_lease(&proxy.rewrite_url(&server.url), LONG_LEASE);
    let stream = driver.declare_stream().await;
    let consumer = driver.subscribe(&stream, GROUP).await;
    driver.send(create_padded_batch(&[&stream], 0..20, |_| 100_000)).await;

    proxy.close_after_reply_bytes(50_000);
    assert_reset_required(consumer.try_fetch(FETCH_LIMIT).await);
    assert!(server.count_pending(&stream, GROUP).await > 0);
    consumer.try_reset().await.unwrap();
    let (numbers, positions) = consumer.receive(20).await;
    assert_eq!(numbers, to_vec(0..20));
    consumer.ack(&positions).await.unwrap();
}

pub(crate) async fn a_blocking_read_times_out_on_a_stalled_connection(kind: ServerKind) {
    let server = kind.get_shared_server();
    let proxy = Proxy::start(&server.url).await.unwrap();
    let driver = create_driver_with_lease(&proxy.rewrite_url(&server.url), Duration::from_millis(4000));
    let consumer = driver.subscribe(&driver.declare_stream().await, GROUP).await;
    consumer.try_fetch(FETCH_LIMIT).await.unwrap();
    proxy.stall_connections();
    let result = consumer.source().receive(FETCH_LIMIT).await;
    assert!(result.as_ref().is_err_and(Error::is_timeout));
    assert_reset_required(result);
}

pub(crate) async fn a_reset_recreates_a_lost_group_at_the_oldest_entry(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver(&server.url);
    let stream = driver.declare_stream().await;
    let consumer = driver.subscribe(&stream, GROUP).await;
    server.execute(&["DEL", &stream]).await;
    server.execute(&["XADD", &stream, "*", "payload", "7"]).await;
    assert!(matches!(consumer.try_fetch(FETCH_LIMIT).await, Err(Error::Topology(_))));
    consumer.try_reset().await.unwrap();
    assert_eq!(consumer.receive(1).await.0, [7]);
}

pub(crate) async fn a_consumer_whose_lock_expired_cannot_read_ack_or_commit(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver_with_lease(&server.url, Duration::from_millis(2000));
    let stream = driver.declare_keyed_stream().await;
    let output = driver.declare_stream().await;
    driver.publish(&stream, 0..100).await;
    let stalled = driver.subscribe(&stream, GROUP).await;
    let (_, stale_positions) = stalled.receive(50).await;

    // The takeover has only begun, so most entries are still pending under the expired consumer's name.
    let successor = create_driver_with_lease(&server.url, LONG_LEASE).subscribe(&stream, GROUP).await;
    assert_eq!(successor.receive(10).await.0, to_vec(0..10));
    assert_reset_required(stalled.try_fetch(FETCH_LIMIT).await);
    assert_reset_required(stalled.ack(&stale_positions[20..]).await);
    assert_reset_required(
        stalled.commit(create_numbered_batch(&[&output], [0]), &stale_positions[20..]).await,
    );
    assert_reset_required(stalled.source().extend().await);
    assert_eq!(successor.receive(20).await.0, to_vec(10..30));

    stalled.try_reset().await.unwrap();
    assert!(matches!(try_acquire_lock(&stalled).await, LockAttempt::Busy));
    assert_eq!(successor.receive(70).await.0, to_vec(30..100));
    assert_eq!(server.count_entries(&output).await, 0);
    successor.close().await;
}

pub(crate) async fn reading_a_backlog_requires_the_lock_with_any_acl_rules(kind: ServerKind) {
    let server = kind.start_server().await;
    for acl_rule in ["-flushall", "-watch", "-multi", "-exec"] {
        server.execute(&["ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all", acl_rule]).await;
        let driver = create_driver_with_lease(&server.url.replace("://", "://app:secret@"), LONG_LEASE);
        let stream = driver.declare_keyed_stream().await;
        driver.publish(&stream, 0..3000).await;
        let consumer = driver.subscribe(&stream, GROUP).await;
        assert_eq!(consumer.receive(1000).await.0, to_vec(0..1000), "{acl_rule}");

        server
            .execute(&["SET", &format!("consignor\x1flock\x1f{stream}\x1f{GROUP}"), "another consumer"])
            .await;
        assert_reset_required(consumer.try_fetch(FETCH_LIMIT).await);
        assert_eq!(server.count_pending(&stream, GROUP).await, 1000, "{acl_rule}");
    }
}

pub(crate) async fn closing_the_active_consumer_releases_the_lock_immediately(kind: ServerKind) {
    let server = kind.get_shared_server();
    let driver = create_driver_with_lease(&server.url, LONG_LEASE);
    let stream = driver.declare_keyed_stream().await;
    let first = driver.subscribe(&stream, GROUP).await;
    let second = driver.subscribe(&stream, GROUP).await;
    driver.publish(&stream, 0..20).await;
    let (_, positions) = first.receive(10).await;
    assert!(matches!(try_acquire_lock(&first).await, LockAttempt::Acquired));
    assert!(matches!(try_acquire_lock(&second).await, LockAttempt::Busy));
    // A standby consumer can renew, but not receive.
    second.source().extend().await.unwrap();
    assert_reset_required(second.source().receive(FETCH_LIMIT).await);

    first.ack(&positions[..4]).await.unwrap();
    first.close().await;
    assert_eq!(second.receive(16).await.0, to_vec(4..20));
    second.close().await;
}
