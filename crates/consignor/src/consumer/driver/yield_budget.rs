//! Cooperative scheduling for a worker whose handler never awaits.

use std::time::Duration;

use tokio::time::Instant;

const TIME_SLICE: Duration = Duration::from_micros(500);
const MAX_CALLS_PER_SLICE: u32 = 1024;

/// Makes a worker yield about once per `TIME_SLICE`, without reading the clock for each call.
pub(super) struct YieldBudget {
    calls_per_slice: u32,
    remaining_calls: u32,
    slice_start: Instant,
}

impl YieldBudget {
    pub(super) fn new() -> Self {
        Self { calls_per_slice: 1, remaining_calls: 1, slice_start: Instant::now() }
    }

    /// True for every call of a slow handler, and for a sample of a fast handler's calls.
    #[inline]
    pub(super) fn is_first_call_of_slice(&self) -> bool {
        self.remaining_calls == self.calls_per_slice
    }

    /// Counts a call, and returns whether the worker must yield.
    #[inline]
    pub(super) fn count_call(&mut self) -> bool {
        self.remaining_calls -= 1;
        self.remaining_calls == 0
    }

    /// Yields, and scales the next slice's budget by the duration of this one.
    pub(super) async fn yield_now(&mut self) {
        let factor = TIME_SLICE.div_duration_f32(self.slice_start.elapsed()).min(2.0);
        self.calls_per_slice = ((self.calls_per_slice as f32 * factor) as u32).clamp(1, MAX_CALLS_PER_SLICE);
        tokio::task::yield_now().await;
        self.remaining_calls = self.calls_per_slice;
        self.slice_start = Instant::now();
    }
}
