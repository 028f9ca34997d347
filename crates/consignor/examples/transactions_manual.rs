//! A partial batch and a transactional handler, without Consignor's macros.
//!
//! ```text
//! cargo run --example transactions_manual
//! ```

use consignor::memory::prelude::*;

struct Transfers;

impl Topic for Transfers {
    type Message = u64;
    type Codec = Json;
    const NAME: &'static str = "transfers";
}

struct Debits;

impl Topic for Debits {
    type Message = u64;
    type Codec = Json;
    const NAME: &'static str = "debits";
}

struct Credits;

impl Topic for Credits {
    type Message = u64;
    type Codec = Json;
    const NAME: &'static str = "credits";
}

struct Books;

impl OutSlot for Books {
    const NAME: &'static str = "books";
    type Destination = Reads;
}

impl PublishedThrough<Books> for Debits {}
impl PublishedThrough<Books> for Credits {}

struct Book {
    limit: u64,
}

impl<Y: OutEntry<Books, Wire: TransactionalPublisher>> Handle<u64, (), Outs<(Y,)>> for Book {
    async fn handle(
        &self,
        cents: &u64,
        outs: &Outs<(Y,)>,
        _: &mut Context<'_>,
    ) -> Result<(), HandlerOutcome> {
        if *cents > self.limit {
            return Err(HandlerOutcome::reject("over the limit"));
        }
        let retry = |_| HandlerOutcome::retry();
        let scope = outs.get(Books).begin().await.map_err(retry)?;
        scope.publish::<Debits>(cents).await.map_err(retry)?;
        scope.publish::<Credits>(cents).await.map_err(retry)?;
        scope.commit_and_ack().into()
    }
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let broker = MemoryBroker::new();
    let transfers = [250, 9000, 40];
    broker.faults().inject(Fault::refuse_at([2]));
    match broker.publisher().publish_batch::<Transfers>(&transfers).await {
        Err(Error::PartialBatch(failure)) => {
            println!("{} confirmed; resending {:?}", failure.succeeded(), failure.to_republish());
            let unconfirmed = Vec::from_iter(failure.to_republish().iter().map(|&index| transfers[index]));
            broker.publisher().publish_batch::<Transfers>(&unconfirmed).await?;
        }
        all_or_none => all_or_none?,
    }

    let app = Consignor::new(AppInfo::new("bank", "1.0.0")).with_broker(broker.clone(), |b| {
        let book = subscriber("transfers", Book { limit: 1000 }).build();
        b.include(book).out(Books, TransactionalPublish).exactly_once();
    });
    app.run_until(broker.idle()).await?;

    let counts =
        ["debits", "credits", "transfers.dead-letters.bank"].map(|topic| broker.messages(topic).len());
    println!("{} debits, {} credits, {} dead letter", counts[0], counts[1], counts[2]);
    assert_eq!(counts, [2, 2, 1]);
    Ok(())
}
