//! Publishes a batch with an oversized record in the middle, reads the per-record results, resends the unconfirmed
//! records, and consumes the topic. It needs no transactions, so it runs on every broker.
//!
//! ```text
//! cargo run --example batch -- [--broker URL]
//! ```

use std::time::{Duration, SystemTime};

use consignor::memory::prelude::*;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

type BoxError = Box<dyn std::error::Error>;

#[derive(Clone, Serialize, Deserialize, Topic)]
#[topic("parcels")]
struct Parcel {
    id: usize,
    note: String,
}

#[subscriber(Parcel)]
async fn receive(parcel: &Parcel, State(received): State<UnboundedSender<usize>>) {
    let _ = received.send(parcel.id);
}

async fn run(broker: impl Broker) -> Result<(), BoxError> {
    let name = format!("batch-{}", SystemTime::UNIX_EPOCH.elapsed()?.as_millis());
    let faults = Faults::new();
    let prefix = name.clone();
    let broker = faults.wrap(broker).rename(move |topic| format!("{prefix}-{topic}"));
    let publisher = broker.publisher();

    let mut parcels: Vec<_> = (0..25).map(|id| Parcel { id, note: String::new() }).collect();
    parcels[12].note = "x".repeat(broker.core().transport().capabilities().max_record_bytes);
    faults.inject(Fault::refuse_at([3]));

    let failure = match publisher.publish_batch::<Parcel>(&parcels).await {
        Err(Error::PartialBatch(failure)) => failure,
        Err(error) => return Err(error.into()),
        Ok(()) => return Err("the broker accepted a record that exceeds its size limit".into()),
    };
    println!(
        "{} confirmed; to republish: {:?}; permanent: {:?}",
        failure.succeeded(),
        failure.to_republish(),
        failure.permanent()
    );
    for &index in failure.permanent() {
        println!("fixing record {index}: {}", failure.error_at(index).ok_or("no error")?);
        parcels[index].note.clear();
    }
    let unconfirmed: Vec<_> = failure.to_republish().iter().map(|&index| parcels[index].clone()).collect();
    publisher.publish_batch::<Parcel>(&unconfirmed).await?;

    let (sender, mut received) = unbounded_channel::<usize>();
    let app = Consignor::new(AppInfo::new(name, "1.0.0"))
        .with_state(sender)
        .with_broker(broker, |b| b.include(receive).build());
    let running = app.start().await?;
    let mut ids = Vec::new();
    while ids.len() < parcels.len() {
        ids.extend(tokio::time::timeout(Duration::from_secs(30), received.recv()).await?);
    }
    running.shutdown().await?;
    ids.sort_unstable();
    println!("read back: {ids:?}");
    if ids.into_iter().eq(0..parcels.len()) { Ok(()) } else { Err("a parcel is missing".into()) }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => "memory://".to_owned(),
        [flag, url] if flag == "--broker" => url.clone(),
        _ => return Err("usage: batch [--broker URL]".into()),
    };
    run(AnyBroker::from_url(&url)?).await
}
