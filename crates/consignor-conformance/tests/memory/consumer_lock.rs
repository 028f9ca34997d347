//! The single-active-consumer lock. A single poll shows whether a call waits, because the broker has no timers.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use consignor::memory::prelude::*;
use consignor_conformance::{ConsumerDriver, TransportDriver};
use consignor_transport::{ConsumerLock, ConsumerMode, FetchLimit, LockAttempt};

fn poll_once<T>(future: Pin<&mut impl Future<Output = T>>) -> Poll<T> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

fn get_lock(consumer: &ConsumerDriver) -> &dyn ConsumerLock {
    consumer.source().consumer_lock().unwrap()
}

#[tokio::test]
async fn the_owner_keeps_the_lock_through_a_reset_and_its_close_notifies_the_standby() {
    let driver = TransportDriver::new(&MemoryBroker::new());
    let address = driver.declare("orders", true).await;
    driver.publish(&address, 0..3).await;
    let owner = driver.subscribe(&address, "group").await;
    let standby = driver.subscribe(&address, "group").await;
    owner.receive(2).await;
    owner.reset().await;
    assert!(matches!(get_lock(&standby).try_acquire().await, Ok(LockAttempt::Busy)));
    assert!(standby.source().receive(FetchLimit::new(1, 100)).await.is_err());
    assert_eq!(owner.receive_and_ack(1).await, [0]);
    owner.receive(1).await;

    let mut release = pin!(get_lock(&standby).wait_for_release());
    assert!(poll_once(release.as_mut()).is_pending());
    owner.close().await;
    assert!(matches!(poll_once(release), Poll::Ready(Ok(()))));
    assert_eq!(standby.receive(2).await.0, [1, 2]);
}

#[tokio::test]
async fn a_tentative_consumer_is_revoked_and_the_new_owner_waits_for_its_messages() {
    let driver = TransportDriver::new(&MemoryBroker::new());
    let address = driver.declare("orders", false).await;
    driver.publish(&address, 0..4).await;
    let tentative = driver.subscribe(&address, "group").await;
    let (_, positions) = tentative.receive(2).await;
    let mut revocation = pin!(tentative.source().revoked());
    assert!(poll_once(revocation.as_mut()).is_pending());

    driver.declare("orders", true).await;
    assert!(poll_once(revocation).is_ready());
    assert!(poll_once(pin!(tentative.receive(1))).is_pending());
    let owner = driver.subscribe(&address, "group").await;
    let mut receive = pin!(owner.receive(3));
    tentative.ack(&positions[..1]).await.unwrap();
    assert!(poll_once(receive.as_mut()).is_pending());
    tentative.reset().await;
    assert_eq!(get_lock(&tentative).mode(), ConsumerMode::Exclusive);
    assert_eq!(receive.await.0, [1, 2, 3]);
}

#[tokio::test]
async fn a_standby_consumer_detects_an_injected_outage() {
    let broker = MemoryBroker::new();
    let driver = TransportDriver::new(&broker);
    let address = driver.declare("orders", true).await;
    let owner = driver.subscribe(&address, "group").await;
    owner.wait_until_active().await.unwrap();
    let standby = driver.subscribe(&address, "group").await;
    let mut activation = pin!(standby.wait_until_active());
    assert!(poll_once(activation.as_mut()).is_pending());
    broker.faults().inject(Fault::outage());
    assert!(matches!(activation.await, Err(Error::Connection(_))));
}
