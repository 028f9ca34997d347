use std::sync::{Arc, Mutex};
use std::time::Duration;

use consignor::Mounts;
pub(crate) use consignor::memory::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize, Topic)]
#[topic("jobs", key = key)]
pub(crate) struct Job {
    pub(crate) id: u64,
    pub(crate) key: u64,
}

#[derive(Debug, Serialize, Deserialize, Topic)]
#[topic("done")]
pub(crate) struct Done {
    pub(crate) id: u64,
}

#[derive(Debug, Serialize, Topic)]
#[topic("audit")]
pub(crate) struct Audit {
    pub(crate) id: u64,
}

#[derive(OutSlot)]
#[publishes(Done, Audit)]
pub(crate) struct Results;

pub(crate) const DEAD_LETTER_TOPIC: &str = "jobs.dead-letters.app";

/// Jobs `0..count`, spread over `key_count` keys.
pub(crate) fn create_jobs(count: u64, key_count: u64) -> Vec<Job> {
    (0..count).map(|id| Job { id, key: id % key_count }).collect()
}

pub(crate) async fn create_broker(jobs: Vec<Job>) -> MemoryBroker {
    let broker = MemoryBroker::new();
    broker.publisher().publish_batch::<Job>(&jobs).await.unwrap();
    broker
}

pub(crate) fn match_id(id: u64) -> impl Fn(consignor::Record<'_>) -> bool {
    move |record| parse_id(record.payload) == id
}

fn parse_id(payload: Option<&[u8]>) -> u64 {
    serde_json::from_slice::<serde_json::Value>(payload.unwrap()).unwrap()["id"].as_u64().unwrap()
}

/// The `id` of each message on a topic.
pub(crate) fn list_ids(broker: &MemoryBroker, topic: &str) -> Vec<u64> {
    broker.messages(topic).iter().map(|message| parse_id(message.payload.as_deref())).collect()
}

/// One header of each message on a topic, or "" where it is missing.
pub(crate) fn list_header_values(broker: &MemoryBroker, topic: &str, name: &str) -> Vec<String> {
    broker
        .messages(topic)
        .iter()
        .map(|message| message.headers.view().get_str(name).unwrap_or_default().into())
        .collect()
}

/// Collects values from handlers.
pub(crate) struct Recorder<T = u64>(Arc<Mutex<Vec<T>>>);

impl<T> Default for Recorder<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for Recorder<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Clone> Recorder<T> {
    pub(crate) fn push(&self, item: T) {
        self.0.lock().unwrap().push(item);
    }

    pub(crate) fn to_vec(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}

pub(crate) fn create_app<S>(
    broker: &MemoryBroker,
    state: S,
    register: impl FnOnce(&mut Mounts<MemoryBroker, S>),
) -> Consignor<S> {
    Consignor::new(AppInfo::new("app", "1")).with_state(state).with_broker(broker.clone(), register)
}

pub(crate) async fn sleep_seconds(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}

/// Runs the app for ten minutes, by which time it must have acked every job.
pub(crate) async fn run_until_drained(broker: &MemoryBroker, app: impl App) {
    app.run_until(sleep_seconds(600)).await.unwrap();
    assert_eq!(broker.backlog("jobs", "app"), 0);
}

/// Runs handlers whose state is a `Recorder` until all jobs are acked, and returns the recorded values.
pub(crate) async fn run_and_record<T: Clone + Send + 'static>(
    broker: &MemoryBroker,
    register: impl FnOnce(&mut Mounts<MemoryBroker, Recorder<T>>),
) -> Vec<T> {
    let recorder = Recorder::default();
    run_until_drained(broker, create_app(broker, recorder.clone(), register)).await;
    recorder.to_vec()
}
