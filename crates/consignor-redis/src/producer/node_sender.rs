//! Sending to one server, which may be at its `maxmemory`.

use std::collections::BTreeMap;

use consignor_transport::support::{BlockedKeys, SendResults, replace_results};
use consignor_transport::{Batch, Error, Fate};
use redis::cluster_routing::Slot;
use redis::{FromRedisValue, InfoDict, cmd};

use super::pipeline::{MAX_CHUNK_BYTES, MAX_CHUNK_RECORDS, create_unsent_error, send_pipelined};
use crate::config::streams::StreamMappings;
use crate::connection::deadline::Deadline;
use crate::connection::headroom::Headroom;
use crate::connection::manager::ConnectionManager;
use crate::connection::pooled::PooledConnection;
use crate::topology::eviction::{MAX_RETRY_COUNT, evict_acked, is_all_handler_output, is_out_of_memory};
use crate::wire::script_records::ScriptRecords;
use crate::wire::scripts::APPEND;

/// Sends the records for one node.
pub(super) struct NodeSender<'a> {
    pub(super) connections: &'a ConnectionManager,
    pub(super) connection: &'a PooledConnection,
    /// One of the node's slots.
    pub(super) slot: Slot,
    pub(super) mappings: &'a StreamMappings,
    pub(super) deadline: Deadline,
}

impl NodeSender<'_> {
    /// Evicts acked entries if the server needs their memory. A handler's output may then exceed `maxmemory`.
    pub(super) async fn send_batch(&self, batch: &Batch) -> Vec<Fate> {
        // A rejected record cannot be resent if a later record of its key is confirmed, so a batch evicts first.
        if batch.len() > 1 && !self.has_headroom(batch).await {
            evict_acked(self.connections, self.slot, self.deadline).await;
            if is_all_handler_output(batch) {
                return self.send_over_limit(batch).await;
            }
        }
        let mut results = send_pipelined(self.connection, self.mappings, batch, self.deadline).await;
        for retry_index in 0..MAX_RETRY_COUNT {
            let indices = select_resendable(batch, &results);
            if indices.is_empty() {
                break;
            }
            // The first retry runs even if nothing was evicted, since another process may just have evicted.
            if evict_acked(self.connections, self.slot, self.deadline).await == 0 && retry_index > 0 {
                break;
            }
            self.sample_headroom().await;
            let (output_indices, other_indices): (Vec<_>, Vec<_>) =
                indices.into_iter().partition(|&index| batch.is_handler_output(index));
            let output_results = self.send_over_limit(&batch.select(output_indices.iter().copied())).await;
            replace_results(&mut results, output_indices, output_results);
            let other_batch = batch.select(other_indices.iter().copied());
            let other_results =
                send_pipelined(self.connection, self.mappings, &other_batch, self.deadline).await;
            replace_results(&mut results, other_indices, other_results);
        }
        results
    }

    async fn has_headroom(&self, batch: &Batch) -> bool {
        let byte_count = batch.runs().map(|(_, records, rows)| records.size_of(rows) as u64).sum();
        if self.connection.headroom.lock().reserve_bytes(byte_count) {
            return true;
        }
        self.sample_headroom().await;
        self.connection.headroom.lock().reserve_bytes(byte_count)
    }

    async fn sample_headroom(&self) {
        if let Ok(reply) = self.connection.run_command(cmd("INFO").arg("memory"), self.deadline).await
            && let Ok(info) = InfoDict::from_redis_value(reply)
        {
            *self.connection.headroom.lock() = Headroom::from_info(&info);
        }
    }

    /// Only a script can write to a server at `maxmemory`. Each call has one stream, so that streams fail separately.
    async fn send_over_limit(&self, batch: &Batch) -> Vec<Fate> {
        let mut results = SendResults::new(batch.len());
        let mut indices_by_stream = BTreeMap::<_, Vec<_>>::new();
        for (index, record) in batch.iter().enumerate() {
            match ScriptRecords::count_arguments(&record) {
                Ok(_) => indices_by_stream.entry(record.topic).or_default().push(index),
                Err(error) => results.set(index, Fate::NotSent(error)),
            }
        }
        for mut unsent in indices_by_stream.values().map(Vec::as_slice) {
            while !unsent.is_empty() {
                let mut byte_count = 0;
                let chunk_indices = unsent.iter().take(MAX_CHUNK_RECORDS).take_while(|&&index| {
                    let has_capacity = byte_count < MAX_CHUNK_BYTES;
                    byte_count += batch.get(index).size();
                    has_capacity
                });
                let chunk;
                (chunk, unsent) = unsent.split_at(chunk_indices.count());
                let result = match self.append_chunk(&batch.select(chunk.iter().copied())).await {
                    Ok(()) => Fate::Confirmed,
                    Err(error) if error.is_in_doubt() => Fate::InDoubt(error),
                    Err(error) => Fate::Refused(error),
                };
                results.set_all(chunk.iter().copied(), &result);
                if let Some(error) = result.error() {
                    results.set_all(unsent.iter().copied(), &Fate::NotSent(error.clone().in_doubt(false)));
                    break;
                }
            }
        }
        results.finish(create_unsent_error)
    }

    async fn append_chunk(&self, chunk: &Batch) -> Result<(), Error> {
        let records = ScriptRecords::new(chunk)?;
        let mut call = APPEND.create_call(&Vec::from_iter(records.streams()));
        records.write_arguments(self.mappings, true, call.args());
        self.connection.run_script(&call, self.deadline).await.map(drop)
    }
}

/// Returns the indices of the records that were rejected for lack of memory, unless a later record of their key may be
/// stored.
fn select_resendable(batch: &Batch, results: &[Fate]) -> Vec<usize> {
    let is_rejected = |result: &Fate| matches!(result, Fate::Refused(error) if is_out_of_memory(error));
    let Some(first_index) = results.iter().position(is_rejected) else { return Vec::new() };
    let mut blocked_keys = BlockedKeys::default();
    let mut indices = Vec::new();
    for index in (first_index..results.len()).rev() {
        if matches!(results[index], Fate::Confirmed | Fate::InDoubt(_)) {
            blocked_keys.block(batch.get(index));
        } else if is_rejected(&results[index]) && !blocked_keys.is_blocked(batch.get(index)) {
            indices.push(index);
        }
    }
    indices.reverse();
    indices
}
