//! Routing a batch to the primaries of its streams, and resending the records that reached the wrong node.

use std::collections::HashSet;
use std::time::Duration;

use consignor_transport::support::{SendResults, replace_results, split_batch};
use consignor_transport::{Batch, Error, Fate};
use futures_util::future::join_all;
use redis::cluster_routing::Slot;

use super::node_sender::NodeSender;
use super::pipeline::create_unsent_error;
use crate::config::streams::StreamMappings;
use crate::connection::deadline::Deadline;
use crate::connection::manager::ConnectionManager;
use crate::connection::redirect::RedirectPolicy;
use crate::wire::slots::ANY_SLOT;

pub(crate) async fn send_batch(
    connections: &ConnectionManager,
    mappings: &StreamMappings,
    batch: &Batch,
    timeout: Duration,
) -> Vec<Fate> {
    let deadline = Deadline::from_request_timeout(timeout);
    let policy = RedirectPolicy::new(timeout);
    let mut results = send_to_primaries(connections, mappings, batch, deadline).await;
    loop {
        let indices = select_misrouted(batch, &results);
        match indices.first().and_then(|index| results[*index].error()) {
            Some(error) if policy.wait_for_retry(connections, error).await => {}
            _ => return results,
        }
        let retry_batch = batch.select(indices.iter().copied());
        replace_results(
            &mut results,
            indices,
            send_to_primaries(connections, mappings, &retry_batch, deadline).await,
        );
    }
}

/// Returns the indices of the records that did not reach their primary, unless a resend could reorder their stream.
fn select_misrouted(batch: &Batch, results: &[Fate]) -> Vec<usize> {
    let is_misrouted = |result: &Fate| {
        matches!(result, Fate::Refused(Error::Connection(_)) | Fate::NotSent(Error::Connection(_)))
    };
    let Some(first_index) = results.iter().position(is_misrouted) else { return Vec::new() };
    let mut misrouted_streams = HashSet::new();
    let mut blocked_streams = HashSet::new();
    for (record, result) in batch.iter().zip(results) {
        if is_misrouted(result) {
            misrouted_streams.insert(record.topic);
        } else if matches!(result, Fate::InDoubt(_))
            || (result.error().is_none() && misrouted_streams.contains(record.topic))
        {
            blocked_streams.insert(record.topic);
        }
    }
    (first_index..results.len())
        .filter(|index| is_misrouted(&results[*index]) && !blocked_streams.contains(batch.get(*index).topic))
        .collect()
}

/// Splits `batch` by primary, and sends the parts concurrently.
async fn send_to_primaries(
    connections: &ConnectionManager,
    mappings: &StreamMappings,
    batch: &Batch,
    deadline: Deadline,
) -> Vec<Fate> {
    let send_to_slot = async |slot, batch: &Batch| match connections.get_connection(slot, deadline).await {
        Ok(connection) => {
            NodeSender { connections, connection: &connection, slot, mappings, deadline }
                .send_batch(batch)
                .await
        }
        Err(error) => SendResults::fail_all(batch.len(), error),
    };
    let topology = match connections.get_topology(deadline).await {
        Ok(topology) if topology.is_cluster() => topology,
        Ok(_) => return send_to_slot(ANY_SLOT, batch).await,
        Err(error) => return SendResults::fail_all(batch.len(), error),
    };
    let indices_by_primary = split_batch(batch, |stream| topology.get_primary(Slot::for_key(stream)).ok());
    let parts =
        Vec::from_iter(indices_by_primary.values().map(|indices| batch.select(indices.iter().copied())));
    let mut sends = Vec::new();
    for part in &parts {
        sends.push(send_to_slot(get_first_slot(part), part));
    }
    let part_results = join_all(sends).await;
    let mut results = SendResults::new(batch.len());
    for (indices, part_results) in indices_by_primary.into_values().zip(part_results) {
        results.merge(indices, part_results);
    }
    results.finish(create_unsent_error)
}

pub(super) fn get_first_slot(batch: &Batch) -> Slot {
    batch.iter().next().map_or(ANY_SLOT, |record| Slot::for_key(record.topic))
}
