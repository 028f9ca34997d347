//! Recording each line's result: the counters, the error output, the progress bar and the leftovers file.

use std::fmt::Display;
use std::time::Duration;

use consignor::Error;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;
use tokio::time::Instant;

use super::input::Input;
use super::leftovers::Leftovers;
use super::message::Line;
use crate::interrupt::Interrupts;
use crate::outcome::Outcome;
use crate::output::{Output, print_diagnostic};

const MIN_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(2);

pub(super) struct PublishReport {
    pub(super) interrupts: Interrupts,
    output: Output,
    progress: ProgressBar,
    /// The leftovers file, or the error that occurred when writing it.
    leftovers: std::io::Result<Leftovers>,
    is_file: bool,
    /// The reason why no further line is sent.
    stop_reason: Option<String>,
    /// The latest consecutive lines with the same error: the first line, and the number of the last.
    failed_range: Option<(Line, u64)>,
    /// The time of the first failure since the last confirmation.
    failing_since: Option<Instant>,
    published_count: u64,
    unconfirmed_count: u64,
    in_doubt_count: u64,
}

impl PublishReport {
    pub(super) fn new(leftovers: Leftovers, input: &Input, output: Output, interrupts: Interrupts) -> Self {
        let (progress, template) = match input.size {
            Some(size) => (ProgressBar::new(size), "{wide_bar} {percent}%  {msg}  {eta} left"),
            None => (ProgressBar::no_length(), "{spinner} {msg}"),
        };
        progress.set_style(ProgressStyle::with_template(template).expect("the template is valid"));
        Self {
            interrupts,
            output,
            progress,
            leftovers: Ok(leftovers),
            is_file: input.is_file(),
            stop_reason: None,
            failed_range: None,
            failing_since: None,
            published_count: 0,
            unconfirmed_count: 0,
            in_doubt_count: 0,
        }
    }

    pub(super) fn stop(&mut self, reason: impl Display) {
        if self.stop_reason.is_none() {
            let abort_hint = if self.is_file { "" } else { " Press Ctrl-C to stop reading the input." };
            self.progress.suspend(|| {
                print_diagnostic(format_args!(
                    "Stopping: {reason}. The remaining lines are saved to the leftovers file.{abort_hint}"
                ))
            });
            self.stop_reason = Some(reason.to_string());
        }
    }

    /// Runs `operation`, and stops publishing if it fails or is interrupted.
    pub(super) async fn run_or_stop(&mut self, operation: impl Future<Output = Result<(), Error>>) {
        if let Err(error) =
            self.interrupts.run_until_interrupted(operation).await.and_then(|result| Ok(result?))
        {
            self.stop(error);
        }
    }

    pub(super) fn get_stop_reason(&mut self) -> Option<String> {
        if self.interrupts.is_interrupted() {
            self.stop("interrupted");
        }
        self.stop_reason.clone()
    }

    pub(super) fn record_confirmation(&mut self) {
        self.failing_since = None;
    }

    /// Sleeps for the backoff delay, or stops publishing if no line has been confirmed for `retry_timeout`.
    pub(super) async fn wait_before_retry(&mut self, error: &Error, retry_timeout: Duration) {
        if self.failing_since.is_none() {
            self.progress.suspend(|| print_diagnostic(format_args!("Retrying: {error}")));
        }
        let elapsed = self.failing_since.get_or_insert_with(Instant::now).elapsed();
        if elapsed >= retry_timeout {
            return self.stop(error);
        }
        let delay = elapsed.clamp(MIN_RETRY_DELAY, MAX_RETRY_DELAY).min(retry_timeout - elapsed);
        let _ = self.interrupts.run_until_interrupted(tokio::time::sleep(delay)).await;
    }

    /// Records the next `lines` in input order. A line without an `error` is confirmed.
    pub(super) fn record_lines(&mut self, lines: Vec<Line>) {
        self.progress.inc(lines.iter().map(|line| line.text.len() as u64 + 1).sum());
        for line in lines {
            if line.error.is_some() {
                self.record_unconfirmed(line);
            } else {
                self.published_count += 1;
                self.flush_failed_range();
            }
        }
        // After a stop, the unsent lines are reported as one range by `finish`.
        if self.stop_reason.is_none() {
            self.flush_failed_range();
        }
        self.progress.set_message(format!(
            "{} published, {} unconfirmed",
            self.published_count, self.unconfirmed_count
        ));
    }

    fn record_unconfirmed(&mut self, line: Line) {
        if let Ok(Err(error)) = self.leftovers.as_mut().map(|leftovers| leftovers.write_line(&line)) {
            self.stop(format_args!("cannot write the leftovers file: {error}"));
            self.leftovers = Err(error);
        }
        if line.is_partial {
            return;
        }
        self.unconfirmed_count += 1;
        self.in_doubt_count += u64::from(line.is_in_doubt);
        match &mut self.failed_range {
            Some((first, last)) if (&first.error, first.is_in_doubt) == (&line.error, line.is_in_doubt) => {
                *last = line.number;
            }
            _ => {
                self.flush_failed_range();
                self.failed_range = Some((Line { text: Default::default(), ..line }, line.number));
            }
        }
    }

    fn flush_failed_range(&mut self) {
        let Some((Line { number, error, is_in_doubt, .. }, last)) = self.failed_range.take() else { return };
        let lines = if number == last { format!("line {number}") } else { format!("lines {number}-{last}") };
        let doubt_suffix = if is_in_doubt { " (in doubt: may be stored)" } else { "" };
        let json =
            json!({ "first_line": number, "last_line": last, "error": error, "in_doubt": is_in_doubt });
        let error = error.unwrap_or_default();
        self.progress
            .suspend(|| self.output.print_failure(format_args!("{lines}{doubt_suffix}: {error}"), &json));
    }

    pub(super) fn finish(mut self, topic: &str, input_error: Option<anyhow::Error>) -> Outcome {
        self.flush_failed_range();
        self.progress.finish_and_clear();
        let Self { published_count, unconfirmed_count, in_doubt_count, .. } = self;
        let mut text = format!(
            "Published {published_count} of {} lines to {topic}.",
            published_count + unconfirmed_count
        );
        let mut path = None;
        match self
            .leftovers
            .and_then(|leftovers| (unconfirmed_count > 0).then(|| leftovers.save()).transpose())
        {
            Ok(saved) => path = saved.map(|saved| saved.to_string_lossy().into_owned()),
            Err(error) => print_diagnostic(format_args!(
                "error: cannot write the leftovers file ({error}); use the reported line numbers instead"
            )),
        }
        text.extend((in_doubt_count > 0).then(|| format!(" In doubt (may be stored): {in_doubt_count}.")));
        text.extend(path.as_ref().map(|path| format!(" Left over: {unconfirmed_count}, in {path}")));
        if let Some(error) = &input_error {
            print_diagnostic(format_args!("error: {error}"));
        }
        let is_complete = unconfirmed_count == 0
            && input_error.is_none()
            && (published_count > 0 || self.stop_reason.is_none());
        let json = json!({
            "published": published_count,
            "outstanding": unconfirmed_count,
            "in_doubt": in_doubt_count,
            "leftovers": path,
            "complete": is_complete,
        });
        self.output.print_result(text, &json);
        Outcome::new(is_complete, published_count + in_doubt_count > 0)
    }
}
