//! Books each transfer as a debit and a credit that are published atomically and exactly once, although the
//! response to a commit is lost. `transactions_manual` has an equivalent handler without macros.
//!
//! ```text
//! cargo run --example transactions
//! ```

use consignor::memory::prelude::*;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize, Topic)]
#[topic("transfers")]
struct Transfer {
    cents: u64,
}

#[derive(Serialize, Topic)]
#[topic("debits")]
struct Debit(u64);

#[derive(Serialize, Topic)]
#[topic("credits")]
struct Credit(u64);

#[derive(OutSlot)]
#[publishes(Debit, Credit)]
struct Books;

#[subscriber(Transfer)]
async fn book(
    transfer: &Transfer,
    Out(books): Out<impl TransactionalPublisher, Books>,
) -> Result<HandlerOutcome, Error> {
    let scope = books.begin().await?;
    scope.message(&Debit(transfer.cents)).publish().await?;
    if transfer.cents > 1000 {
        scope.abort().await?;
        return Ok(HandlerOutcome::reject("over the limit"));
    }
    scope.message(&Credit(transfer.cents)).publish().await?;
    Ok(scope.commit_and_ack())
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let broker = MemoryBroker::new();
    broker.publisher().publish_batch::<Transfer>(&[250, 9000, 40].map(|cents| Transfer { cents })).await?;
    broker.faults().inject(Fault::lose_commit_confirmation().times(1));

    let app = Consignor::new(AppInfo::new("bank", "1.0.0")).with_broker(broker.clone(), |b| {
        b.include(book).out(Books, TransactionalPublish).exactly_once();
    });
    app.run_until(broker.idle()).await?;

    let counts =
        ["debits", "credits", "transfers.dead-letters.bank"].map(|topic| broker.messages(topic).len());
    println!("{} debits, {} credits, {} dead letter", counts[0], counts[1], counts[2]);
    assert_eq!(counts, [2, 2, 1]);
    Ok(())
}
