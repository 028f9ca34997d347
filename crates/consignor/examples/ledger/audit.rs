//! Reads the ledger's output back from the broker, and compares it with the payments.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use consignor::prelude::*;

use crate::payments::Payment;
use crate::{Confirmation, Credits, Debits, Entry};

/// How long the audit waits for the next message before it reports the remaining ones as missing.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the audit waits for duplicates after the ledger has stopped.
const DUPLICATE_TIMEOUT: Duration = Duration::from_millis(300);

#[derive(Default)]
struct Received {
    debits: Vec<Entry>,
    credits: Vec<Entry>,
    confirmations: Vec<Entry>,
    last_received_at: Option<Instant>,
}

#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Received>>);

impl Recorder {
    fn lock(&self) -> MutexGuard<'_, Received> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record(&self, update: impl FnOnce(&mut Received)) {
        let mut received = self.lock();
        update(&mut received);
        received.last_received_at = Some(Instant::now());
    }

    /// Waits until `is_done` returns true, or no message has arrived for `idle_timeout`.
    async fn wait_until(&self, idle_timeout: Duration, is_done: impl Fn(&Received) -> bool) {
        let started = Instant::now();
        while !is_done(&self.lock())
            && self.lock().last_received_at.map_or(started, |time| time.max(started)).elapsed() < idle_timeout
        {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}

#[subscriber(Debits)]
async fn record_debits(entries: &[Entry], State(recorder): State<Recorder>) {
    recorder.record(|received| received.debits.extend_from_slice(entries));
}

#[subscriber(Credits)]
async fn record_credits(entries: &[Entry], State(recorder): State<Recorder>) {
    recorder.record(|received| received.credits.extend_from_slice(entries));
}

#[subscriber(Confirmation)]
async fn record_confirmations(batch: &[Confirmation], State(recorder): State<Recorder>) {
    let entries =
        batch.iter().map(|c| Entry { payment: c.payment.clone(), account: String::new(), amount: 0 });
    recorder.record(|received| received.confirmations.extend(entries));
}

pub(crate) struct Audit {
    received: Received,
    pub(crate) completed_at: Instant,
}

impl Audit {
    /// Consumes until every expected entry has arrived, stops the ledger, and then consumes any duplicates.
    pub(crate) async fn read_back(
        broker: impl Broker,
        name: &str,
        payments: &[Payment],
        ledger: Running,
    ) -> Result<Self, Error> {
        let recorder = Recorder::default();
        let readers = Consignor::new(AppInfo::new(format!("{name}-audit"), "1.0.0"))
            .with_state(recorder.clone())
            .with_broker(broker, |b| {
                b.include(record_debits.batch(nonzero!(1000)));
                b.include(record_credits.batch(nonzero!(1000)));
                b.include(record_confirmations.batch(nonzero!(1000)));
            });
        let readers = readers.start().await?;
        let is_complete = |received: &Received| {
            [&received.debits, &received.credits, &received.confirmations]
                .iter()
                .all(|list| list.len() >= payments.len())
        };
        recorder.wait_until(RECEIVE_TIMEOUT, is_complete).await;
        let completed_at = Instant::now();
        ledger.shutdown().await?;
        recorder.wait_until(DUPLICATE_TIMEOUT, |_| false).await;
        readers.shutdown().await?;
        Ok(Self { received: std::mem::take(&mut recorder.lock()), completed_at })
    }

    /// Prints the audit, and returns whether each payment has exactly its two entries and its confirmation.
    pub(crate) fn print_report(&self, payments: &[Payment]) -> bool {
        let checks = [
            compare_entries(
                "debits",
                &self.received.debits,
                payments.iter().map(|p| (&*p.id, &*p.from, p.amount)),
            ),
            compare_entries(
                "credits",
                &self.received.credits,
                payments.iter().map(|p| (&*p.id, &*p.to, p.amount)),
            ),
            compare_entries(
                "confirmed",
                &self.received.confirmations,
                payments.iter().map(|p| (&*p.id, "", 0)),
            ),
        ];
        let sum_amounts =
            |entries: &[Entry]| entries.iter().map(|entry| u128::from(entry.amount)).sum::<u128>();
        let paid: u128 = payments.iter().map(|payment| u128::from(payment.amount)).sum();
        println!(
            "cents        {paid} paid, {} debited, {} credited",
            sum_amounts(&self.received.debits),
            sum_amounts(&self.received.credits)
        );
        checks == [true; 3]
    }
}

fn compare_entries<'a>(
    label: &str,
    received: &'a [Entry],
    expected: impl Iterator<Item = (&'a str, &'a str, u64)>,
) -> bool {
    let mut copies: HashMap<_, usize> = expected.map(|entry| (entry, 0)).collect();
    let mut unexpected = 0;
    for entry in received {
        *copies.get_mut(&(&*entry.payment, &*entry.account, entry.amount)).unwrap_or(&mut unexpected) += 1;
    }
    let missing = copies.values().filter(|&&copies| copies == 0).count();
    let duplicated: usize = copies.values().map(|copies| copies.saturating_sub(1)).sum();
    println!(
        "{label:<12} {} read back: {missing} missing, {duplicated} duplicated, {unexpected} unexpected",
        received.len()
    );
    missing + duplicated + unexpected == 0
}
