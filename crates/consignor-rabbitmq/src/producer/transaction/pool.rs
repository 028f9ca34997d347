//! Allocating a free journal queue for a commit.

use std::sync::Arc;
use std::time::Duration;

use consignor_transport::Error;
use tokio::time::{Instant, timeout};

use super::journal::{Journal, JournalTopic, is_recent};
use super::recovery::query_journal_queue;
use super::slot::JournalSlot;
use crate::connection::manager::PooledConnection;
use crate::topology::declarer::Declarer;
use crate::topology::names;

/// The maximum number of journal queues per topic, and so of concurrent commits.
const MAX_QUEUES_PER_TOPIC: usize = 1024;
/// A quorum queue without a leader accepts a declaration, and then never responds to a read.
const OPEN_TIMEOUT: Duration = Duration::from_secs(5);

impl Journal {
    /// Opens the first journal queue of `topic` that is free, empty and available, or creates another.
    pub(super) async fn open_free_slot(
        self: &Arc<Self>,
        pooled: &Arc<PooledConnection>,
        topic: &JournalTopic,
    ) -> Result<JournalSlot, Error> {
        let mut declarer = Declarer::new(&pooled.connection, self.get_queue_settings());
        for index in 0..MAX_QUEUES_PER_TOPIC {
            if topic.state.lock().open_failed_at.get(&index).copied().is_some_and(is_recent) {
                continue;
            }
            let open = async {
                let Some(mut slot) = self.open_slot(pooled, topic, index).await? else { return Ok(None) };
                slot.start_consuming().await.map(|()| Some(slot))
            };
            let opened =
                match query_journal_queue(&mut declarer, &names::format_journal_queue(&topic.address, index))
                    .await?
                {
                    None => open.await?,
                    Some((_, 0)) => {
                        // Recorded before the attempt, because the caller's deadline may expire before `OPEN_TIMEOUT`.
                        topic.state.lock().open_failed_at.insert(index, Instant::now());
                        let Ok(opened) = timeout(OPEN_TIMEOUT, open).await else { continue };
                        if !matches!(opened, Err(Error::Connection(_))) {
                            topic.state.lock().open_failed_at.remove(&index);
                        }
                        opened?
                    }
                    Some(_) => None,
                };
            if let Some(slot) = opened {
                return Ok(slot);
            }
        }
        let message = format!("all {MAX_QUEUES_PER_TOPIC} journal queues of {:?} are in use", topic.address);
        Err(Error::refused(message).retryable(true))
    }
}
