//! Pipelined publishes, with one result per record.
//!
//! A large batch first uses fast ingest, in which one reply confirms hundreds of records. That protocol stops at the
//! first rejection, and does not always report how many records it stored. After any unexpected reply, all unconfirmed
//! records are therefore resent as regular publishes, and the stream's deduplication confirms the stored ones.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::message::OutboundMessage;
use consignor_transport::support::SendResults;
use consignor_transport::{Batch, Error, Fate};
use tokio::time::timeout_at;

use super::state::ProducerState;
use crate::connection::client::Connection;
use crate::connection::deadline::Deadline;
use crate::connection::inbox::ReplyInbox;
use crate::connection::manager::ConnectionManager;
use crate::error::{StorageLimit, classify_error};
use crate::topology::lookup::resolve_stream;
use crate::topology::retention::space::{SpaceRecovery, SpaceRequest};
use crate::wire::encode::Encoder;
use crate::wire::publish_reply::PublishReply;

/// For a smaller batch, fast ingest is slower than regular publishes.
const MIN_FAST_INGEST_RECORDS: usize = 16;

/// The operation codes in a fast-ingest reply subject.
const INGEST_START: u8 = 0;
const INGEST_APPEND: u8 = 1;
const INGEST_COMMIT: u8 = 2;

pub(crate) async fn send_batch(
    connections: &ConnectionManager,
    producer: &ProducerState,
    batch: &Batch,
    timeout: Duration,
) -> Vec<Fate> {
    let deadline = Deadline::from_request_timeout(timeout);
    let connection = match connections.get_shared().await {
        Ok(connection) => connection,
        Err(error) => return SendResults::fail_all(batch.len(), error),
    };
    let mut in_flight = InFlightBatch::new(producer, &connection, batch);
    let mut inbox = None;
    let mut recovery = SpaceRecovery::new(&producer.space_manager);
    let send_records = in_flight.send_records(&mut inbox, &mut recovery, timeout);
    let outcome =
        connection.run_with_timeout(deadline, || describe_operation("send", batch), send_records).await;
    // Replies are not read while records are being written, so an error can leave buffered replies to process.
    while outcome.is_err()
        && let Some(inbox) = &mut inbox
        && let Some(reply) = inbox.try_receive_reply()
    {
        in_flight.handle_reply(inbox.get_tag(&reply), PublishReply::parse(&reply));
    }
    if recovery.has_raised_limits() {
        let _ = timeout_at(deadline.expires_at, recovery.finish(&connection)).await;
    }
    in_flight.into_results(outcome)
}

/// Names `operation` and the subject of the first record of `batch`, for a timeout error.
pub(super) fn describe_operation(operation: &str, batch: &Batch) -> String {
    match batch.iter().next() {
        Some(record) => format!("{operation} to subject {:?}", record.topic),
        None => operation.into(),
    }
}

/// A record that was sent with fast ingest.
struct IngestedRecord {
    /// The record's index in the batch.
    index: usize,
    /// False once a rejection has proven that the server did not store this copy.
    may_be_stored: bool,
}

struct InFlightBatch<'a> {
    producer: &'a ProducerState,
    connection: &'a Connection,
    batch: &'a Batch,
    encoder: Encoder,
    /// A record is marked as in flight by its regular publish. `ingested` tracks the fast-ingest copies.
    results: SendResults,
    /// The batch's dead-letter subjects, each with its stream's `max_msg_size`.
    dead_letter_limits: Vec<(&'a str, usize)>,
    /// The indices of the records that were rejected at a storage limit in the current round.
    rejected_for_space: Vec<(usize, StorageLimit)>,
    /// In ascending order of index. Fast ingest numbers these records from 1.
    ingested: Vec<IngestedRecord>,
    /// The length of the confirmed prefix of `ingested`.
    ingest_confirmed_count: usize,
    /// Set by an unexpected fast-ingest reply. Later fast-ingest acks may count a rejected record, and are ignored.
    has_ingest_failed: bool,
    /// The number of regular publishes that await their reply.
    pending_reply_count: usize,
}

impl<'a> InFlightBatch<'a> {
    fn new(producer: &'a ProducerState, connection: &'a Connection, batch: &'a Batch) -> Self {
        Self {
            producer,
            connection,
            batch,
            encoder: Encoder::new(connection.client.max_payload(), 0),
            results: SendResults::new(batch.len()),
            dead_letter_limits: Vec::new(),
            rejected_for_space: Vec::new(),
            ingested: Vec::new(),
            ingest_confirmed_count: 0,
            has_ingest_failed: false,
            pending_reply_count: 0,
        }
    }

    /// Stores the opened inbox in `inbox`, so that the caller can drain it after this future is dropped.
    async fn send_records(
        &mut self,
        inbox: &mut Option<ReplyInbox<'a>>,
        recovery: &mut SpaceRecovery<'_>,
        timeout: Duration,
    ) -> Result<(), Error> {
        let can_use_fast_ingest = self.resolve_streams(timeout).await?;
        let inbox = inbox.insert(self.connection.open_inbox().await?);
        if can_use_fast_ingest {
            self.ingest_records(inbox).await?;
            while !self.has_ingest_failed && self.ingest_confirmed_count < self.ingested.len() {
                let reply = inbox.receive_reply().await?;
                self.handle_ingest_reply(inbox.get_tag(&reply), &PublishReply::parse(&reply));
            }
        }
        loop {
            self.publish_records(inbox).await?;
            while self.pending_reply_count > 0 {
                let reply = inbox.receive_reply().await?;
                self.handle_reply(inbox.get_tag(&reply), PublishReply::parse(&reply));
            }
            let mut request = SpaceRequest::default();
            for &(index, limit) in &self.rejected_for_space {
                request.add_record(self.batch, index, limit);
            }
            if request.is_empty() || !recovery.free_space(self.connection, &request).await {
                return Ok(());
            }
            // A rejection at a storage limit proves that no copy of the record is stored.
            for (index, _) in std::mem::take(&mut self.rejected_for_space) {
                self.results.reset(index);
                if let Some(record) = self.find_ingested(index) {
                    record.may_be_stored = false;
                }
            }
        }
    }

    /// Rejects the records whose subject has no usable stream, and returns whether the batch can use fast ingest.
    async fn resolve_streams(&mut self, timeout: Duration) -> Result<bool, Error> {
        let mut can_use_fast_ingest = self.batch.len() >= MIN_FAST_INGEST_RECORDS;
        let mut first_stream = None;
        let mut errors_by_subject = HashMap::new();
        let mut subject = "";
        let mut subject_error = None;
        for (index, record) in self.batch.iter().enumerate() {
            if record.topic != subject {
                subject = record.topic;
                if !errors_by_subject.contains_key(subject) {
                    let stream = resolve_stream(self.connection, subject).await;
                    if let Err(error @ Error::Connection(_)) = stream {
                        return Err(error);
                    }
                    // A replicated stream counts a duplicate as stored while replicating the first copy can still fail.
                    can_use_fast_ingest &= stream.as_ref().is_ok_and(|stream| {
                        first_stream.get_or_insert_with(|| stream.clone()).name == stream.name
                            && stream.allows_fast_ingest
                            && !stream.is_replicated
                            && stream.duplicate_window >= timeout
                    });
                    if let Ok(stream) = &stream
                        && self.producer.is_dead_letter_subject(subject)
                    {
                        self.dead_letter_limits.push((subject, stream.max_message_bytes));
                        // The fallback from fast ingest relies on ids, which a large dead-lettered message may omit.
                        can_use_fast_ingest = false;
                    }
                    errors_by_subject.insert(subject, stream.err());
                }
                subject_error = errors_by_subject[subject].clone();
            }
            if let Some(error) = &subject_error {
                self.results.set(index, Fate::Refused(error.clone()));
            }
        }
        Ok(can_use_fast_ingest)
    }

    /// Sends each record that has no result with fast ingest.
    async fn ingest_records(&mut self, inbox: &ReplyInbox<'_>) -> Result<(), Error> {
        let mut next = self.encode_next(0);
        while let Some((index, mut message)) = next {
            next = self.encode_next(index + 1);
            let sequence = self.ingested.len() + 1;
            let operation = match next {
                None => INGEST_COMMIT,
                Some(_) if sequence == 1 => INGEST_START,
                Some(_) => INGEST_APPEND,
            };
            // Requests an ack per 500 records, and a failure on a gap. A batch is far smaller than the server's
            // queue, so the intermediate acks are not awaited for flow control.
            message.reply =
                Some(inbox.create_reply_subject(format_args!("500.fail.{sequence}.{operation}.$FI")));
            self.connection.publish(message).await?;
            self.ingested.push(IngestedRecord { index, may_be_stored: true });
        }
        Ok(())
    }

    /// Sends each record that has no result as a regular publish.
    async fn publish_records(&mut self, inbox: &ReplyInbox<'_>) -> Result<(), Error> {
        let mut start_index = 0;
        while let Some((index, mut message)) = self.encode_next(start_index) {
            message.reply = Some(inbox.create_reply_subject(index));
            self.connection.publish(message).await?;
            self.results.mark_in_flight(index);
            self.pending_reply_count += 1;
            start_index = index + 1;
        }
        Ok(())
    }

    /// The `tag` of a regular publish is the record's index.
    fn handle_reply(&mut self, tag: &str, reply: PublishReply<'_>) {
        let Ok(index) = tag.parse::<usize>() else { return self.handle_ingest_reply(tag, &reply) };
        if !self.results.is_in_flight(index) {
            return;
        }
        let result = match reply.error {
            None if reply.is_stored() => Fate::Confirmed,
            None => return,
            Some(rejection) => {
                let may_be_stored = self.find_ingested(index).is_some_and(|record| record.may_be_stored)
                    && !rejection.proves_id_absent();
                self.rejected_for_space.extend(rejection.find_storage_limit().map(|limit| (index, limit)));
                let error = classify_error(rejection);
                if may_be_stored || error.is_in_doubt() { Fate::InDoubt(error) } else { Fate::Refused(error) }
            }
        };
        self.results.set(index, result);
        self.pending_reply_count -= 1;
    }

    fn handle_ingest_reply(&mut self, tag: &str, reply: &PublishReply<'_>) {
        let stored_count = match reply.kind {
            Some("ack") => reply.sequence as usize,
            None if reply.is_stored() && reply.stored_count == self.ingested.len() => reply.stored_count,
            _ => {
                self.has_ingest_failed = true;
                let sequence = tag.split('.').nth(2).and_then(|sequence| sequence.parse::<usize>().ok());
                if (reply.error.is_some() || reply.kind == Some("gap"))
                    && let Some(record) =
                        sequence.and_then(|sequence| self.ingested.get_mut(sequence.checked_sub(1)?))
                {
                    record.may_be_stored = false;
                }
                return;
            }
        };
        if !self.has_ingest_failed {
            for record in self.ingested.iter().take(stored_count).skip(self.ingest_confirmed_count) {
                self.results.set(record.index, Fate::Confirmed);
            }
            self.ingest_confirmed_count = self.ingest_confirmed_count.max(stored_count);
        }
    }

    fn find_ingested(&mut self, index: usize) -> Option<&mut IngestedRecord> {
        let position = self.ingested.binary_search_by_key(&index, |record| record.index).ok()?;
        self.ingested.get_mut(position)
    }

    /// Encodes the first record from `start_index` on that has no result. A record that fails to encode is skipped, and
    /// gets the error as its result.
    fn encode_next(&mut self, start_index: usize) -> Option<(usize, OutboundMessage)> {
        for index in start_index..self.batch.len() {
            if self.results.get(index).is_some() {
                continue;
            }
            let record = self.batch.get(index);
            let encoded = match self.dead_letter_limits.iter().find(|(subject, _)| *subject == record.topic) {
                Some(&(_, max_bytes)) => self.encoder.encode_dead_letter(record, max_bytes),
                None => self.encoder.encode(record),
            };
            match encoded {
                Ok(message) => return Some((index, message)),
                Err(error) => self.results.set(index, Fate::NotSent(error)),
            }
        }
        None
    }

    /// A record without a result gets the error in `outcome`.
    fn into_results(mut self, outcome: Result<(), Error>) -> Vec<Fate> {
        for record in
            self.ingested.iter().skip(self.ingest_confirmed_count).filter(|record| record.may_be_stored)
        {
            self.results.mark_in_flight(record.index);
        }
        self.results.finish(|| {
            outcome.err().unwrap_or_else(|| Error::connection("NATS sent no reply to the publish"))
        })
    }
}
