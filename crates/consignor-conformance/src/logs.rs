//! Captures the process's log, for tests that assert what is and is not logged.

use std::io;
use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;
use tracing::Level;
use tracing_subscriber::filter::dynamic_filter_fn;
use tracing_subscriber::prelude::*;

type Lines = Mutex<Vec<String>>;

/// The active recorders, each with its most verbose level.
static RECORDERS: Mutex<Vec<(Weak<Lines>, Level)>> = Mutex::new(Vec::new());

/// Records every log line of the process, at all levels, until it is dropped. That includes the lines of client
/// libraries and of concurrent tests, so search by a name that only this test uses.
pub struct LogRecorder(Arc<Lines>);

impl LogRecorder {
    /// Starts recording. The first call installs the process's global subscriber.
    pub fn start() -> Self {
        Self::start_at(Level::TRACE)
    }

    /// Records at least warnings and errors. Formatting all levels makes concurrent tests several times slower.
    pub fn start_for_warnings() -> Self {
        Self::start_at(Level::WARN)
    }

    fn start_at(level: Level) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            let is_recording = dynamic_filter_fn(|metadata, _| {
                RECORDERS.lock().iter().any(|(_, level)| metadata.level() <= level)
            });
            let layer =
                tracing_subscriber::fmt::layer().without_time().with_ansi(false).with_writer(|| LineWriter);
            tracing_subscriber::registry().with(layer.with_filter(is_recording)).init();
        });
        let lines = Arc::default();
        RECORDERS.lock().push((Arc::downgrade(&lines), level));
        Self(lines)
    }

    /// Returns the recorded lines that contain all of `substrings`. Each starts with its level, such as `WARN`.
    pub fn find(&self, substrings: &[&str]) -> Vec<String> {
        let lines = self.0.lock();
        lines
            .iter()
            .filter(|line| substrings.iter().all(|substring| line.contains(substring)))
            .cloned()
            .collect()
    }
}

impl Drop for LogRecorder {
    fn drop(&mut self) {
        RECORDERS.lock().retain(|(lines, _)| lines.as_ptr() != Arc::as_ptr(&self.0));
    }
}

/// Appends each `write` to all recorders as one line. The formatter makes one `write` per event.
struct LineWriter;

impl io::Write for LineWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = String::from_utf8_lossy(bytes);
        for lines in RECORDERS.lock().iter().filter_map(|(lines, _)| lines.upgrade()) {
            lines.lock().push(line.trim().to_owned());
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lines_logged_while_recording_are_found() {
        let log_number = |number: u8| tracing::trace!(number, "recorded");
        drop(LogRecorder::start());
        log_number(1);
        let logs = LogRecorder::start();
        log_number(2);
        assert_eq!(logs.find(&["recorded"]), ["TRACE consignor_conformance::logs::tests: recorded number=2"]);
    }
}
