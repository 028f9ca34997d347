//! Publishing one batch at a time, with retries until each of its lines has a final result.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use consignor::prelude::*;

use super::input::Input;
use super::message::{Line, MessageTemplate};
use super::options::Options;
use super::report::PublishReport;

pub(super) async fn publish_lines<T: Topic<Message = Line>>(
    input: &mut Input,
    template: &MessageTemplate,
    options: &Options,
    report: &mut PublishReport,
) {
    let mut sender =
        LineSender { template, options, report, blocked_keys: HashMap::new(), hasher: RandomState::new() };
    while let Some(lines) = input.next_batch().await {
        let lines = sender.send_lines::<T>(lines).await;
        sender.report.record_lines(lines);
    }
}

struct LineSender<'a> {
    template: &'a MessageTemplate,
    options: &'a Options,
    report: &'a mut PublishReport,
    /// The number of the first permanently failed line of each key, by the key's hash.
    blocked_keys: HashMap<u64, u64>,
    hasher: RandomState,
}

impl LineSender<'_> {
    /// Returns the lines in input order. Each unconfirmed line has an `error`.
    async fn send_lines<T: Topic<Message = Line>>(&mut self, mut pending: Vec<Line>) -> Vec<Line> {
        let mut completed = Vec::new();
        loop {
            let stop_reason = self.report.get_stop_reason();
            for line in pending.iter_mut().filter(|line| line.error.is_none()) {
                line.error = stop_reason.clone().or_else(|| self.find_blocking_error(line));
            }
            completed.extend(pending.extract_if(.., |line| line.error.is_some()));

            if pending.is_empty() {
                break;
            }
            let batch = self
                .template
                .publisher
                .batch::<T>(&pending)
                .each(|line, metadata| self.template.fill_metadata(line, metadata));
            let batch = if self.options.unordered { batch } else { batch.ordered() };
            // After the first signal the broker's responses are still awaited, so that the leftovers file is exact.
            let failure = match self.report.interrupts.run_until_aborted(batch.publish_each()).await {
                Ok(Ok(())) => {
                    self.report.record_confirmation();
                    break;
                }
                Ok(Err(failure)) => failure,
                Err(_) => {
                    for line in &mut pending {
                        line.error = Some("interrupted before the broker responded".into());
                        line.is_in_doubt = true;
                    }
                    break;
                }
            };
            if failure.succeeded() > 0 {
                self.report.record_confirmation();
            }
            pending = self.partition_by_result(pending, &failure, &mut completed);
            if pending.iter().any(|line| self.find_blocking_error(line).is_none()) {
                self.report.wait_before_retry(failure.source(), self.options.retry_for).await;
            }
        }
        if !completed.is_empty() {
            pending.append(&mut completed);
            pending.sort_by_key(|line| line.number);
        }
        pending
    }

    /// Returns the lines with a retryable error, and adds the others to `completed`.
    fn partition_by_result(
        &mut self,
        lines: Vec<Line>,
        failure: &BatchFailure,
        completed: &mut Vec<Line>,
    ) -> Vec<Line> {
        let mut retryable = Vec::new();
        for (index, mut line) in lines.into_iter().enumerate() {
            line.is_in_doubt |= failure.in_doubt().binary_search(&index).is_ok();
            match failure.error_at(index) {
                Some(error) if error.is_retryable() => retryable.push(line),
                Some(error) => {
                    if let Some(key) = line.key.as_ref().filter(|_| !self.options.unordered) {
                        self.blocked_keys.entry(self.hasher.hash_one(key)).or_insert(line.number);
                    }
                    completed.push(Line { error: Some(error.to_string()), ..line });
                }
                None => completed.push(line),
            }
        }
        retryable
    }

    /// Returns an error message if an earlier line with the same key has failed permanently.
    fn find_blocking_error(&self, line: &Line) -> Option<String> {
        let key = line.key.as_ref().filter(|_| !self.blocked_keys.is_empty())?;
        let failed_line_number = self
            .blocked_keys
            .get(&self.hasher.hash_one(key))
            .filter(|&&failed_line_number| failed_line_number < line.number)?;
        Some(format!(
            "not sent, because line {failed_line_number} has the same key and failed; pass --unordered to send it"
        ))
    }
}
