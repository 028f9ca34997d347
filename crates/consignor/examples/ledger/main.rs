//! Imports payments in batches, books a debit and a credit for each in one transaction, and audits the result.
//!
//! ```text
//! cargo run --release --example ledger -- [--payments FILE] [--broker URL]
//! ```

mod audit;
mod payments;

use std::collections::HashSet;
use std::process::ExitCode;
use std::time::{Duration, Instant, SystemTime};

use consignor::memory::prelude::*;
use serde::{Deserialize, Serialize};

use crate::audit::Audit;
use crate::payments::Payment;

const USAGE: &str = r#"usage: ledger [--payments FILE] [--broker URL]

  --payments FILE  JSON Lines such as {"id": 1, "from": "alice", "to": "bob", "amount": 1250},
                   with the amount in cents; by default, 100,000 generated payments
  --broker URL     redis://, kafka://, nats:// or amqp://, each with its cargo feature;
                   by default, the memory broker"#;

type BoxError = Box<dyn std::error::Error>;

/// One side of a payment.
#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    payment: String,
    account: String,
    amount: u64,
}

#[derive(Topic)]
#[topic("debits", message = Entry)]
struct Debits;

#[derive(Topic)]
#[topic("credits", message = Entry)]
struct Credits;

#[derive(Serialize, Deserialize, Topic)]
#[topic("confirmations")]
struct Confirmation {
    payment: String,
}

#[derive(OutSlot)]
#[publishes(Debits, Credits)]
struct Books;

/// Publishes both entries atomically.
#[subscriber(Payment)]
async fn book(
    payment: &Payment,
    Out(books): Out<impl TransactionalPublisher, Books>,
) -> Result<HandlerOutcome, Error> {
    let entry = |account: &str| Entry {
        payment: payment.id.clone(),
        account: account.into(),
        amount: payment.amount,
    };
    let scope = books.begin().await?;
    scope.publish::<Debits>(&entry(&payment.from)).await?;
    scope.publish::<Credits>(&entry(&payment.to)).await?;
    Ok(scope.commit_and_ack())
}

#[subscriber(Payment, reply)]
async fn confirm(payments: &[Payment]) -> Vec<Confirmation> {
    payments.iter().map(|payment| Confirmation { payment: payment.id.clone() }).collect()
}

fn create_ledger_app<B: Transactions>(broker: B, name: &str) -> impl App + use<B> {
    Consignor::new(AppInfo::new(name, "1.0.0")).with_broker(broker, |b| {
        b.include(book.group(format!("{name}-book"))).out(Books, TransactionalPublish);
        b.include(confirm.batch(nonzero!(100)).group(format!("{name}-confirm")))
            .out_reply(TransactionalPublish)
            .transactional();
    })
}

/// Publishes a batch, and resends its unconfirmed records until all are confirmed. Returns the number of resends.
///
/// `.batch(..).retry(..)` does the same in one line; this function shows the per-record results that it uses.
async fn import_batch<B>(publisher: &Publisher<B>, batch: &[Payment]) -> Result<usize, Error> {
    let mut unconfirmed = batch.to_vec();
    let mut resent_count = 0;
    for _ in 0..10 {
        match publisher.publish_batch::<Payment>(&unconfirmed).await {
            Ok(()) => return Ok(resent_count),
            Err(Error::PartialBatch(failure)) if failure.permanent().is_empty() => {
                unconfirmed =
                    failure.to_republish().iter().map(|&index| unconfirmed[index].clone()).collect();
            }
            Err(Error::PartialBatch(failure)) => return Err(failure.into()),
            Err(error) if error.is_retryable() => tokio::time::sleep(Duration::from_millis(100)).await,
            Err(error) => return Err(error),
        }
        resent_count += unconfirmed.len();
    }
    publisher.publish_batch::<Payment>(&unconfirmed).await.map(|()| resent_count)
}

/// Rejects every 331st payment once, starting with the second.
fn create_intermittent_fault() -> Fault {
    let mut count = 0_u64;
    let mut rejected_payloads = HashSet::new();
    Fault::refuse(move |record| {
        count += u64::from(record.topic.ends_with("payments"));
        record.topic.ends_with("payments")
            && count % 331 == 2
            && rejected_payloads.insert(record.payload.map(Vec::from))
    })
}

async fn run<B: Transactions>(broker: B, payments: Vec<Payment>) -> Result<bool, BoxError> {
    // Each run has its own topics, so that the entries of an earlier run do not affect the audit.
    let name = format!("ledger-{}", SystemTime::UNIX_EPOCH.elapsed()?.as_millis());
    let faults = Faults::new();
    let prefix = name.clone();
    let broker = faults.wrap(broker).rename(move |topic| format!("{prefix}-{topic}"));
    let running = create_ledger_app(broker.clone(), &name).start().await?;

    let publisher = broker.publisher();
    let started_at = Instant::now();
    let mut resent_count = 0;
    faults.inject(create_intermittent_fault());
    faults.inject(Fault::fail_commit().times(2));
    for batch in payments.chunks(1000) {
        resent_count += import_batch(&publisher, batch).await?;
    }
    println!(
        "imported     {} payments to {name}-payments; resent {resent_count} after partial failures",
        payments.len()
    );

    let audit = Audit::read_back(broker, &name, &payments, running).await?;
    let seconds = (audit.completed_at - started_at).as_secs_f64();
    let is_balanced = audit.print_report(&payments);
    println!(
        "rate         {:.0} payments a second, from import to read-back ({seconds:.2} s)",
        payments.len() as f64 / seconds
    );
    println!("{}", if is_balanced { "The books balance." } else { "The books DO NOT balance." });
    Ok(is_balanced)
}

async fn parse_and_run() -> Result<bool, BoxError> {
    let mut file = None;
    let mut url = String::from("memory://");
    let mut arguments = std::env::args_os().skip(1);
    while let Some(flag) = arguments.next() {
        match (flag.to_str(), arguments.next()) {
            (Some("--payments"), Some(path)) => file = Some(path),
            (Some("--broker"), Some(value)) => url = value.to_string_lossy().into(),
            (Some("--help" | "-h"), _) => {
                println!("{USAGE}");
                return Ok(true);
            }
            _ => return Err(format!("the option {flag:?} is unknown, or has no value\n\n{USAGE}").into()),
        }
    }
    let payments =
        file.map_or_else(|| Ok(payments::generate(100_000)), |path| payments::read(path.as_ref()))?;
    run(AnyBroker::from_url(&url)?, payments).await
}

#[tokio::main]
async fn main() -> ExitCode {
    match parse_and_run().await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("ledger: {error}");
            ExitCode::from(2)
        }
    }
}
