//! RustStream's exactly-once pipeline for Kafka, which commits a window of handler calls at once. A handler awaits
//! its records' delivery, so filling the window needs many workers.

use std::borrow::Borrow;

use ruststream::OutgoingMessage;
use ruststream_rdkafka::EosPipeline;
use ruststream_rdkafka::prelude::*;

use super::programs::Receipt;
use crate::matrix::Workload;
use crate::messages::Order;
use crate::meter::METER;
use crate::names::{CREDITS, DEBITS, ORDERS, get_group_name};

#[subscriber(
    KafkaTopic::new(ORDERS).start(StartOffset::Earliest).commit(Commit::Transactional(get_group_name().into())),
    reply
)]
async fn reply_to_orders(order: &Order) -> Receipt {
    METER.record_handled(1);
    Receipt(order.to_receipt())
}

#[subscriber(KafkaTopic::new(ORDERS).start(StartOffset::Earliest).commit(Commit::Transactional(get_group_name().into())))]
async fn book(
    order: &Order,
    Ctx(source): Ctx<Source>,
    Out(slot): Out<impl Borrow<EosPipeline>>,
) -> HandlerOutcome {
    METER.record_handled(1);
    let pipeline: &EosPipeline = (**slot).borrow();
    let publish = async |topic| {
        let payload = serde_json::to_vec(&order.to_entry()).expect("entries encode");
        pipeline.publish(&source, OutgoingMessage::new(topic, payload.as_slice()), None).await
    };
    futures::try_join!(publish(DEBITS), publish(CREDITS)).expect("both entries are published");
    HandlerOutcome::ack()
}

pub async fn run(broker: KafkaBroker, workload: Workload) -> anyhow::Result<()> {
    let workers = nonzero!(1024);
    let policy = EosPublish::new(get_group_name());
    let app = RustStream::new(AppInfo::new("bench", "0")).with_broker(broker, |b| match workload {
        Workload::Confirm => {
            _ = b.include(reply_to_orders.workers(workers)).out_reply(policy).transform(EosReplies)
        }
        _ => b.include(book.workers(workers)).out(DefaultSlot, policy).build(),
    });
    let running = app.start().await?;
    // The last window closes on its 100 ms timer, and the consumer must still be in its group then.
    METER.wait_until_stopped().await;
    Ok(running.shutdown().await?)
}
