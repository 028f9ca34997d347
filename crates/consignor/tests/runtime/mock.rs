//! The memory broker, with behavior that only other brokers have.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use consignor::memory::MemoryBroker;
use consignor_transport::{
    Batch, Broker, Capabilities, ConsumerLock, ConsumerMode, Deliveries, Error, Fate, FetchLimit,
    LockAttempt, Position, Revocation, Source, SubscriptionSpec, TopicSpec, Topology, Transport, async_trait,
};
use tokio::sync::Notify;

/// The mock's behaviour, and the calls that it has recorded.
#[derive(Default)]
pub(crate) struct MockState {
    pub(crate) has_delivery_limit: bool,
    pub(crate) lacks_transactions: bool,
    /// Whether each session numbers its messages differently.
    pub(crate) has_unstable_positions: bool,
    /// Whether the source has a `ConsumerLock`, which is in the requested mode.
    pub(crate) has_lock: bool,
    /// The result of each attempt to acquire the lock. `None` is `Acquired`.
    pub(crate) lock_attempt: Mutex<Option<LockAttempt>>,
    pub(crate) lock_attempt_count: AtomicUsize,
    /// The initial mode, followed by that of each reset.
    pub(crate) modes: Mutex<Vec<ConsumerMode>>,
    pub(crate) ack_error: Mutex<Option<Error>>,
    pub(crate) receive_error: Option<Error>,
    pub(crate) send_delay: Duration,
    pub(crate) revocation: Notify,
    pub(crate) reset_count: AtomicU64,
    pub(crate) send_count: AtomicUsize,
    /// By offset.
    pub(crate) delivery_counts: Mutex<HashMap<u64, u32>>,
    /// The calls that declare topics and create groups, in order.
    pub(crate) topology_calls: Mutex<Vec<String>>,
}

/// Returns a handle on `broker` that behaves as `state` says.
pub(crate) fn create_mock(broker: &MemoryBroker, state: MockState) -> (MemoryBroker, Arc<MockState>) {
    let inner = broker.core().transport().clone();
    let state = Arc::new(state);
    let mut broker = broker.clone();
    broker.core_mut().set_transport(Arc::new(MockTransport { inner, state: state.clone() }));
    (broker, state)
}

struct MockTransport {
    inner: Arc<dyn Transport>,
    state: Arc<MockState>,
}

impl MockTransport {
    fn record_call(&self, call: String) {
        self.state.topology_calls.lock().unwrap().push(call);
    }
}

#[async_trait]
impl Transport for MockTransport {
    fn capabilities(&self) -> Capabilities {
        let stable_positions = !self.state.has_unstable_positions;
        let transactions = !self.state.lacks_transactions;
        Capabilities { stable_positions, transactions, ack_in_commit: false, ..self.inner.capabilities() }
    }

    async fn declare(&self, topic: &TopicSpec, topology: Topology) -> Result<Arc<str>, Error> {
        self.record_call(format!("{} keyed={}", topic.name, topic.keyed));
        self.inner.declare(topic, topology).await
    }

    async fn declare_dead_letter_topic(
        &self,
        topic: &TopicSpec,
        source: &TopicSpec,
        topology: Topology,
    ) -> Result<Arc<str>, Error> {
        self.record_call(format!("{} source={}", topic.name, source.name));
        self.inner.declare(topic, topology).await
    }

    async fn send(&self, batch: Batch, timeout: Duration) -> Vec<Fate> {
        self.state.send_count.fetch_add(1, Ordering::Relaxed);
        tokio::time::sleep(self.state.send_delay).await;
        self.inner.send(batch, timeout).await
    }

    async fn create_groups(&self, specs: &[SubscriptionSpec]) -> Result<(), Error> {
        self.record_call(format!("groups {:?}", Vec::from_iter(specs.iter().map(|spec| &spec.group))));
        Ok(())
    }

    async fn subscribe(&self, spec: &SubscriptionSpec) -> Result<Arc<dyn Source>, Error> {
        self.state.modes.lock().unwrap().push(spec.initial_mode());
        // The mock's lock replaces that of the memory broker.
        let mut unordered = spec.clone();
        unordered.ordered = false;
        let inner = self.inner.subscribe(&unordered).await?;
        Ok(Arc::new(MockSource { inner, state: self.state.clone(), topic: spec.topic.clone() }))
    }
}

struct MockSource {
    inner: Arc<dyn Source>,
    state: Arc<MockState>,
    topic: TopicSpec,
}

#[async_trait]
impl Source for MockSource {
    async fn receive(&self, limit: FetchLimit) -> Result<Deliveries, Error> {
        self.state.receive_error.clone().map_or(Ok(()), Err)?;
        let deliveries = self.inner.receive(limit).await?;
        let major =
            u64::from(self.state.has_unstable_positions) * self.state.reset_count.load(Ordering::Relaxed);
        let mut renumbered = Deliveries::new(&self.topic);
        for row in 0..deliveries.len() {
            let minor = deliveries.position(row).minor;
            *self.state.delivery_counts.lock().unwrap().entry(minor).or_default() += 1;
            renumbered.push(
                Position::new(major, minor),
                deliveries.timestamp(row),
                deliveries.records().get(row),
            );
        }
        Ok(renumbered)
    }

    async fn ack(&self, positions: &[Position], timeout: Duration) -> Result<(), Error> {
        self.state.ack_error.lock().unwrap().clone().map_or(Ok(()), Err)?;
        self.inner.ack(positions, timeout).await
    }

    fn consumer_lock(&self) -> Option<&dyn ConsumerLock> {
        self.state.has_lock.then_some(self)
    }

    fn has_delivery_limit(&self) -> bool {
        self.state.has_delivery_limit
    }

    async fn revoked(&self) -> Revocation {
        self.state.revocation.notified().await;
        Revocation::All
    }

    async fn reset(&self, mode: ConsumerMode) -> Result<(), Error> {
        self.state.reset_count.fetch_add(1, Ordering::Relaxed);
        self.state.modes.lock().unwrap().push(mode);
        self.inner.reset(ConsumerMode::Competing).await
    }

    async fn close(&self) {
        self.inner.close().await;
    }
}

#[async_trait]
impl ConsumerLock for MockSource {
    fn mode(&self) -> ConsumerMode {
        *self.state.modes.lock().unwrap().last().unwrap()
    }

    async fn try_acquire(&self) -> Result<LockAttempt, Error> {
        self.state.lock_attempt_count.fetch_add(1, Ordering::Relaxed);
        Ok(self.state.lock_attempt.lock().unwrap().clone().unwrap_or(LockAttempt::Acquired))
    }

    async fn wait_for_release(&self) -> Result<(), Error> {
        tokio::time::sleep(Duration::from_millis(500)).await;
        Ok(())
    }
}
