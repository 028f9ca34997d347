//! Estimating the size of a subject's acked messages. The server counts bytes only for a whole stream.

use consignor_transport::Error;

use super::purge::SubjectLog;
use crate::topology::lookup::fetch_stream_with_count;

const SAMPLE_COUNT: u64 = 16;

/// Returns the number of oldest messages to delete so that the acked messages fit `max_bytes`. The acked messages have
/// sequences from `first` to `last`, and are followed by `backlog` unacked messages.
pub(super) async fn estimate_excess_count(
    log: &SubjectLog<'_>,
    (first, last): (u64, u64),
    backlog: u64,
    max_bytes: u64,
) -> Result<u64, Error> {
    let stream = fetch_stream_with_count(log.connection, log.stream.name(), log.subject).await?;
    let acked_count = stream.get_message_count(log.subject).saturating_sub(backlog);
    if acked_count.saturating_mul(log.connection.client.max_payload() as u64) < max_bytes / 2 {
        return Ok(0);
    }
    let mut sizes = Vec::new();
    for index in 0..SAMPLE_COUNT {
        let sequence = first + (last - first) / (SAMPLE_COUNT - 1) * index;
        let sample = log.find_message(if index + 1 == SAMPLE_COUNT { last } else { sequence }).await?;
        sizes.extend(sample.filter(|sample| sample.sequence <= last).map(|sample| sample.stored_bytes));
    }
    Ok(calculate_excess_count(&sizes, acked_count, max_bytes))
}

/// Each of `sizes`, oldest first, represents an equal fraction of `message_count`. The result leaves 10% of
/// `max_bytes` free, so that a busy topic is not purged in every pass.
fn calculate_excess_count(sizes: &[u64], message_count: u64, max_bytes: u64) -> u64 {
    let count_per_sample = message_count as f64 / sizes.len().max(1) as f64;
    if sizes.iter().sum::<u64>() as f64 * count_per_sample <= max_bytes as f64 {
        return 0;
    }
    let mut budget = max_bytes as f64 * 0.9;
    let mut retained_count = 0.0;
    for size in sizes.iter().rev().map(|&size| size as f64) {
        let fitting_count = count_per_sample.min(budget / size);
        retained_count += fitting_count;
        budget -= fitting_count * size;
        if fitting_count < count_per_sample {
            break;
        }
    }
    message_count.saturating_sub(retained_count as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_messages_fill_the_budget() {
        assert_eq!(calculate_excess_count(&[100, 100], 1000, 100_000), 0);
        assert_eq!(calculate_excess_count(&[100, 100], 1000, 50_000), 550);
        assert_eq!(calculate_excess_count(&[10, 1000], 1000, 50_000), 955);
        assert_eq!(calculate_excess_count(&[1000, 10], 1000, 50_000), 460);
        assert_eq!(calculate_excess_count(&[100], 1000, 0), 1000);
        assert_eq!(calculate_excess_count(&[], 1000, 0), 0);
    }
}
