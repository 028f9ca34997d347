//! How much a connection may publish before it samples the server's memory usage again.

use std::time::Duration;

use redis::InfoDict;
use tokio::time::Instant;

const MAX_SAMPLE_AGE: Duration = Duration::from_secs(1);
/// A connection uses this fraction of the free memory for each sample, since it is not the only writer.
const FREE_MEMORY_DIVISOR: u64 = 4;

pub(crate) struct Headroom {
    /// `None` if the server has no `maxmemory`, or does not report it.
    budget_bytes: Option<u64>,
    sampled_at: Instant,
}

impl Headroom {
    pub(crate) fn from_info(info: &InfoDict) -> Self {
        let get_number = |name| info.get(name).unwrap_or(0_u64);
        let used_bytes = get_number("used_memory").saturating_sub(get_number("mem_not_counted_for_evict"));
        let max_bytes = Some(get_number("maxmemory")).filter(|max_bytes| *max_bytes > 0);
        let budget_bytes =
            max_bytes.map(|max_bytes| max_bytes.saturating_sub(used_bytes) / FREE_MEMORY_DIVISOR);
        Self { budget_bytes, sampled_at: Instant::now() }
    }

    /// Returns false if the sample is too old, or its budget is below `byte_count`.
    pub(crate) fn reserve_bytes(&mut self, byte_count: u64) -> bool {
        let Some(budget_bytes) = &mut self.budget_bytes else { return true };
        let has_capacity = byte_count <= *budget_bytes && self.sampled_at.elapsed() < MAX_SAMPLE_AGE;
        *budget_bytes = budget_bytes.saturating_sub(byte_count);
        has_capacity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_server_with_maxmemory_has_a_budget() {
        for info in ["", "used_memory:600\r\nmaxmemory:0\r\n"] {
            assert!(Headroom::from_info(&InfoDict::new(info)).reserve_bytes(u64::MAX));
        }
        let info = "used_memory:700\r\nmem_not_counted_for_evict:100\r\nmaxmemory:1000\r\n";
        assert_eq!(Headroom::from_info(&InfoDict::new(info)).budget_bytes, Some(100));
        assert!(!Headroom::from_info(&InfoDict::new(info)).reserve_bytes(101));
    }
}
