//! The broker's settings.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use consignor_transport::Tls;
use consignor_transport::support::BrokerUrl;

const DEFAULT_ACKED_MAX_AGE: Duration = Duration::from_hours(24);
const DEFAULT_ACKED_MAX_BYTES: u64 = 1 << 30;

#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) url: BrokerUrl,
    pub(crate) tls: Option<Tls>,
    pub(crate) credentials_file: Option<PathBuf>,
    /// The name of the default stream, to which a subject is added if no stream captures it.
    pub(crate) stream_name: String,
    /// The `num_replicas` of a new stream.
    pub(crate) replica_count: usize,
    /// The `max_age` of a new default stream.
    pub(crate) max_age: Option<Duration>,
    /// The `max_bytes` of a new stream.
    pub(crate) max_bytes: Option<u64>,
    pub(crate) retain_acked: RetentionPolicy,
    pub(crate) lease: Duration,
    /// Externally managed subjects, by topic.
    pub(crate) existing_subjects: HashMap<String, String>,
    /// Externally managed consumers, by topic and group.
    pub(crate) existing_consumers: HashMap<(String, String), String>,
}

impl Config {
    pub(crate) fn new(url: BrokerUrl) -> Self {
        Self {
            url,
            tls: None,
            credentials_file: None,
            stream_name: "CONSIGNOR".into(),
            replica_count: 1,
            max_age: None,
            max_bytes: None,
            retain_acked: RetentionPolicy::default(),
            lease: Duration::from_secs(10),
            existing_subjects: HashMap::new(),
            existing_consumers: HashMap::new(),
        }
    }
}

/// The limits on a topic's acked messages. `None` selects the default limit, which never trims inside the duplicate
/// window, because a restarted server rebuilds its deduplication table from the stored messages.
#[derive(Clone, Copy, Default)]
pub(crate) struct RetentionPolicy {
    pub(crate) max_age: Option<Duration>,
    pub(crate) max_bytes: Option<u64>,
}

impl RetentionPolicy {
    pub(crate) fn get_max_age(&self, duplicate_window: Duration) -> Duration {
        self.max_age.unwrap_or(DEFAULT_ACKED_MAX_AGE.max(duplicate_window))
    }

    pub(crate) fn get_max_bytes(&self) -> u64 {
        self.max_bytes.unwrap_or(DEFAULT_ACKED_MAX_BYTES)
    }

    /// Returns the age below which the size limit deletes no message.
    pub(crate) fn get_min_age(&self, duplicate_window: Duration) -> Duration {
        if self.max_bytes.is_some() { Duration::ZERO } else { duplicate_window }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_explicit_limits_trim_inside_the_duplicate_window() {
        let [short, long] = [Duration::from_mins(2), Duration::from_hours(48)];
        let default = RetentionPolicy::default();
        assert_eq!([default.get_max_age(short), default.get_max_age(long)], [Duration::from_hours(24), long]);
        assert_eq!((default.get_max_bytes(), default.get_min_age(short)), (1 << 30, short));

        let explicit = RetentionPolicy { max_age: Some(Duration::ZERO), max_bytes: Some(1) };
        assert_eq!([explicit.get_max_age(short), explicit.get_min_age(short)], [Duration::ZERO; 2]);
    }
}
