//! Publishing all lines in one transaction.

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
    // The transaction's size limits also bound `lines`, since each line is added to both.
    let mut lines = Vec::new();
    let mut transaction = template.publisher.transaction().await.inspect_err(|error| report.stop(error)).ok();
    while let Some(open_transaction) = transaction.as_ref().filter(|_| report.get_stop_reason().is_none())
        && let Some(batch) = input.next_batch().await
    {
        if let Err(error) = add_lines::<T>(open_transaction, template, &batch).await {
            report.stop(format_args!("{error}, and --atomic publishes all lines or none"));
        }
        lines.extend(
            batch.into_iter().map(|line| Line { text: bytes::Bytes::copy_from_slice(&line.text), ..line }),
        );
    }
    if input.error.is_some() {
        report.stop("the input ended prematurely");
    }

    let mut is_in_doubt = false;
    while let Some(open_transaction) = transaction.take().filter(|_| report.get_stop_reason().is_none()) {
        match report.interrupts.run_until_aborted(open_transaction.commit()).await {
            Ok(Ok(())) => return report.record_lines(lines),
            // A second commit could store all lines twice.
            Ok(Err(error)) if error.is_in_doubt() || !error.is_retryable() => {
                is_in_doubt = error.is_in_doubt();
                report.stop(error);
            }
            Ok(Err(error)) => {
                report.wait_before_retry(&error, options.retry_for).await;
                transaction = rebuild_transaction::<T>(template, &lines)
                    .await
                    .inspect_err(|error| report.stop(error))
                    .ok();
            }
            Err(interrupted) => {
                is_in_doubt = true;
                report.stop(interrupted);
            }
        }
    }

    let stop_reason = report.get_stop_reason();
    let mut batch = Some(lines);
    while let Some(mut lines) = batch {
        for line in &mut lines {
            line.error = line.error.take().or_else(|| stop_reason.clone());
            line.is_in_doubt = is_in_doubt;
        }
        report.record_lines(lines);
        batch = input.next_batch().await;
    }
}

async fn add_lines<T: Topic<Message = Line>>(
    transaction: &Transaction,
    template: &MessageTemplate,
    lines: &[Line],
) -> Result<(), String> {
    for line in lines {
        let format_error = |error: &dyn std::fmt::Display| format!("line {}: {error}", line.number);
        line.error.iter().try_for_each(|error| Err(format_error(error)))?;
        let message =
            transaction.message_for::<T>(line).with(|metadata| template.fill_metadata(line, metadata));
        message.publish().await.map_err(|error| format_error(&error))?;
    }
    Ok(())
}

async fn rebuild_transaction<T: Topic<Message = Line>>(
    template: &MessageTemplate,
    lines: &[Line],
) -> Result<Transaction, String> {
    let transaction = template.publisher.transaction().await.map_err(|error| error.to_string())?;
    add_lines::<T>(&transaction, template, lines).await.map(|()| transaction)
}
