//! A primary, a replica and a sentinel.

use std::net::TcpListener;

use consignor::redis::prelude::*;
use consignor_conformance::{Order, wait_until};

use crate::booking::{assert_booked, publish_until_stored, start_booking_app};
use crate::server::{ServerKind, TestServer};
use crate::support::{DriverExt, FETCH_LIMIT, GROUP, assert_reset_required, create_driver};

struct SentinelDeployment {
    primary: TestServer,
    replica: TestServer,
    sentinel: TestServer,
    /// The first seed, which accepts connections and never responds.
    unresponsive_seed: TcpListener,
}

impl SentinelDeployment {
    async fn start(kind: ServerKind) -> Self {
        let user = "user app on >hunter2 ~* +@all\nrepl-diskless-sync-delay 0";
        let primary = kind.start_with_config(user).await;
        let replica =
            kind.start_with_config(&format!("{user}\nreplicaof 127.0.0.1 {}", primary.port())).await;
        replica.wait_for_replication().await;
        let config = format!(
            "sentinel monitor shop 127.0.0.1 {} 1\nsentinel down-after-milliseconds shop 2000\n\
             sentinel failover-timeout shop 5000\nuser monitor on >hunter4 +@all",
            primary.port()
        );
        let sentinel = kind.start_with_arguments(&config, &["--sentinel"]).await;
        wait_until("the sentinel has discovered the replica", async || {
            let replicas: Vec<Vec<String>> = sentinel.query(&["SENTINEL", "REPLICAS", "shop"]).await;
            replicas.concat().windows(2).any(|field| field == ["master-link-status", "ok"])
        })
        .await;
        Self { primary, replica, sentinel, unresponsive_seed: TcpListener::bind("127.0.0.1:0").unwrap() }
    }

    fn format_url(&self, service: &str) -> String {
        let seeds =
            format!("{},127.0.0.1:{}", self.unresponsive_seed.local_addr().unwrap(), self.sentinel.port());
        format!("redis+sentinel://app:hunter2@{seeds}/{service}")
    }
}

pub(crate) async fn an_app_books_each_order_once_through_a_sentinel_failover(kind: ServerKind) {
    let mut deployment = SentinelDeployment::start(kind).await;
    for (broker, expected_text) in [
        (RedisBroker::new(deployment.format_url("other")), "does not monitor the service `other`"),
        (RedisBroker::new(deployment.format_url("shop")).sentinel_login("monitor", "hunter3"), "password"),
        (RedisBroker::new(&deployment.sentinel.url), "redis+sentinel://"),
        (
            RedisBroker::new(format!("{},127.0.0.1:{}", deployment.primary.url, deployment.replica.port())),
            "only host",
        ),
    ] {
        let error = broker.declare::<Order>().await.unwrap_err();
        assert!(
            !error.is_retryable() && error.to_string().contains(expected_text),
            "{expected_text}: {error:?}"
        );
        assert!(!format!("{error:?} {broker:?}").contains("hunter"));
    }

    let broker = RedisBroker::new(deployment.format_url("shop")).sentinel_login("monitor", "hunter4");
    let running = start_booking_app(broker.clone()).await.unwrap();
    publish_until_stored(&broker, 0..20).await;
    assert_booked(&deployment.replica, "debits", 0..20).await;
    deployment.primary.kill();
    publish_until_stored(&broker, 20..40).await;
    assert_booked(&deployment.replica, "debits", 0..40).await;
    running.shutdown().await.unwrap();
}

pub(crate) async fn publishers_and_consumers_leave_an_old_primary_that_stays_online(kind: ServerKind) {
    let deployment = SentinelDeployment::start(kind).await;
    // The sentinel cannot reconfigure the old primary, so only the sentinel's replies reveal the failover.
    deployment.primary.execute(&["ACL", "SETUSER", "default", "-replicaof", "-slaveof", "-client"]).await;
    let driver = create_driver(&deployment.format_url("shop"));
    let stream = driver.declare_stream().await;
    let probe = driver.declare_stream().await;
    let consumer = driver.subscribe(&stream, GROUP).await;
    driver.publish(&stream, [0]).await;
    consumer.receive(1).await;
    wait_until("the entry is replicated as pending", async || {
        deployment.replica.count_entries(&stream).await == 1
            && deployment.replica.count_pending(&stream, GROUP).await == 1
    })
    .await;

    deployment.sentinel.execute(&["SENTINEL", "FAILOVER", "shop"]).await;
    wait_until("the publisher uses the new primary", async || {
        driver.publish(&probe, [0]).await;
        deployment.replica.count_entries(&probe).await > deployment.primary.count_entries(&probe).await
    })
    .await;
    // The consumer cannot know whether the new primary has all of its acks.
    assert_reset_required(consumer.try_fetch(FETCH_LIMIT).await);
    consumer.try_reset().await.unwrap();
    let (numbers, positions) = consumer.receive(1).await;
    consumer.ack(&positions).await.unwrap();
    assert_eq!((numbers, deployment.replica.count_pending(&stream, GROUP).await), (vec![0], 0));
}
