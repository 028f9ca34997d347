//! `consignor dead-letters`.

mod selection;

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use anyhow::{Result, bail};
use consignor::prelude::*;
use consignor::{DeadLetterMessage, DeadLetterReader};
use serde_json::{Value, json};

use self::selection::{DeadLetterScanner, Selection};
use crate::interrupt::Interrupts;
use crate::outcome::Outcome;
use crate::output::{
    self, Output, escape_for_terminal, format_optional, format_payload, format_timestamp, message_to_json,
    print_diagnostic,
};

/// List, show, redrive or purge the messages in dead-letter queues
#[derive(clap::Subcommand)]
#[command(after_help = "\
Examples:
  consignor dead-letters list orders
  consignor dead-letters show orders order-17
  consignor dead-letters redrive orders --group shop --reason 'timed out'
  consignor dead-letters purge orders --group shop")]
pub(crate) enum Command {
    /// List dead-lettered messages, one per line
    #[command(after_help = "Example:\n  consignor dead-letters list orders --group shop")]
    List(Selection),
    /// Show dead-lettered messages with their headers and payloads
    #[command(after_help = "Example:\n  consignor dead-letters show orders order-17")]
    Show(Selection),
    /// Republish dead-lettered messages to the group that failed, and remove each once its copy is confirmed
    #[command(
        after_help = "Example:\n  consignor dead-letters redrive orders --group shop --reason 'timed out'"
    )]
    Redrive(Selection),
    /// Delete dead-lettered messages permanently, after a confirmation prompt
    #[command(after_help = "Example:\n  consignor dead-letters purge orders order-17 order-18 --yes")]
    Purge {
        #[command(flatten)]
        selection: Selection,
        /// Skip the confirmation prompt
        #[arg(long, short)]
        yes: bool,
    },
}

pub(crate) async fn run(
    command: Command,
    broker: &AnyBroker,
    output: Output,
    interrupts: Interrupts,
) -> Result<Outcome> {
    let (Command::List(selection)
    | Command::Show(selection)
    | Command::Redrive(selection)
    | Command::Purge { selection, .. }) = &command;
    let mut scanner = DeadLetterScanner::new(selection, broker.operator(), interrupts.clone()).await?;
    match command {
        Command::List(_) | Command::Show(_) => {
            print_dead_letters(&mut scanner, matches!(command, Command::Show(_)), output).await
        }
        Command::Redrive(_) => redrive_dead_letters(&mut scanner, output).await,
        Command::Purge { yes, .. } => purge_dead_letters(&mut scanner, yes, output, &interrupts).await,
    }
}

async fn print_dead_letters(
    scanner: &mut DeadLetterScanner<'_>,
    shows_details: bool,
    output: Output,
) -> Result<Outcome> {
    let mut header = Some(&["TIME", "GROUP", "ID", "ATTEMPTS", "REASON"][..]);
    let mut count = 0;
    let print_page = async |_: &mut DeadLetterReader, group: &str, page: Vec<DeadLetterMessage>| {
        count += page.len();
        if shows_details && !output.json {
            return Ok(output::print_text(&String::from_iter(
                page.iter().map(|dead_letter| format_details(group, dead_letter)),
            ))?);
        }
        let format_cells = |dead_letter: &DeadLetterMessage| {
            let [time, attempts] = [
                format_optional(format_timestamp(dead_letter.message())),
                format_optional(dead_letter.attempts()),
            ];
            vec![time, group.into(), dead_letter.id().into(), attempts, format_optional(dead_letter.reason())]
        };
        Ok(output.print_list(header.take(), &page, format_cells, |dead_letter| {
            dead_letter_to_json(group, dead_letter)
        })?)
    };
    let is_complete = scanner.for_each_page(print_page).await?;
    if is_complete && count == 0 {
        print_diagnostic("No dead-lettered message matches.");
    }
    Ok(Outcome::new(is_complete, count > 0))
}

fn format_details(group: &str, dead_letter: &DeadLetterMessage) -> String {
    let message = dead_letter.message();
    let mut fields = vec![
        ("Id", dead_letter.id().to_owned()),
        ("Group", group.to_owned()),
        ("Time", format_optional(format_timestamp(message))),
        ("Attempts", format_optional(dead_letter.attempts())),
        ("Reason", format_optional(dead_letter.reason())),
        ("Key", format_optional(message.key().map(escape_for_terminal))),
    ];
    let headers = message.headers().iter().filter(|(name, _)| !name.starts_with("x-dead-letter-"));
    fields.extend(headers.map(|(name, value)| ("Header", format!("{name}={}", escape_for_terminal(value)))));
    fields.push(("Payload", format_payload(message)));
    String::from_iter(
        fields.iter().map(|(name, value)| format!("{name:<10}{}\n", escape_for_terminal(value))),
    ) + "\n"
}

fn dead_letter_to_json(group: &str, dead_letter: &DeadLetterMessage) -> Value {
    let mut json = message_to_json(dead_letter.message());
    json["id"] = dead_letter.id().into();
    json["group"] = group.into();
    json["attempts"] = dead_letter.attempts().into();
    json["reason"] = dead_letter.reason().into();
    json
}

async fn redrive_dead_letters(scanner: &mut DeadLetterScanner<'_>, output: Output) -> Result<Outcome> {
    let mut redriven_count = 0;
    let mut failed_count = 0;
    let mut is_in_doubt = false;
    let redrive_page = async |reader: &mut DeadLetterReader, group: &str, page: Vec<DeadLetterMessage>| {
        let result = reader.redrive(&page).await;
        is_in_doubt |= result.as_ref().is_err_and(Error::is_in_doubt);
        let errors = Vec::from_iter((0..page.len()).map(|index| match &result {
            Err(Error::PartialBatch(failure)) => failure.error_at(index),
            result => result.as_ref().err(),
        }));
        redriven_count += errors.iter().filter(|error| error.is_none()).count();
        // `TooLarge` is specific to one message. Any other error would also affect the following pages.
        if let Some(error) =
            errors.iter().flatten().next().filter(|error| !matches!(error, Error::TooLarge(_)))
        {
            bail!("{error}; the unsent messages remain in the dead-letter queue");
        }
        for (dead_letter, error) in
            page.iter().zip(errors).filter_map(|(dead_letter, error)| Some((dead_letter, error?)))
        {
            let json = json!({ "group": group, "id": dead_letter.id(), "error": error.to_string() });
            output.print_failure(format_args!("{} was not redriven: {error}", dead_letter.id()), &json);
            failed_count += 1;
        }
        Ok(())
    };
    let is_complete = scanner.for_each_page(redrive_page).await? && failed_count == 0;
    let json = json!({ "redriven": redriven_count, "complete": is_complete });
    output.print_result(format_args!("Redrove {}.", format_count(redriven_count)), &json);
    Ok(Outcome::new(is_complete, redriven_count > 0 || is_in_doubt))
}

async fn purge_dead_letters(
    scanner: &mut DeadLetterScanner<'_>,
    skips_prompt: bool,
    output: Output,
    interrupts: &Interrupts,
) -> Result<Outcome> {
    // The confirmation covers only the counted messages, not those that arrive while the prompt is open.
    let hasher = RandomState::new();
    let mut confirmed_hashes = HashSet::new();
    let compute_hash =
        |group: &str, dead_letter: &DeadLetterMessage| hasher.hash_one((group, dead_letter.message().id()));
    if !skips_prompt {
        let mut count = 0;
        let collect_page = async |_: &mut DeadLetterReader, group: &str, page: Vec<DeadLetterMessage>| {
            count += page.len();
            confirmed_hashes.extend(page.iter().map(|dead_letter| compute_hash(group, dead_letter)));
            Ok(())
        };
        if !scanner.for_each_page(collect_page).await? {
            bail!("nothing was deleted");
        }
        if count > 0
            && !interrupts
                .run_until_interrupted(prompt_for_confirmation(&format!(
                    "Delete {} {scanner} permanently?",
                    format_count(count)
                )))
                .await?
        {
            bail!("nothing was deleted; answer y, or pass --yes");
        }
    }
    let mut purged_count = 0;
    let purge_page = async |reader: &mut DeadLetterReader, group: &str, mut page: Vec<DeadLetterMessage>| {
        page.retain(|dead_letter| {
            skips_prompt || confirmed_hashes.contains(&compute_hash(group, dead_letter))
        });
        reader.remove(&page).await?;
        purged_count += page.len();
        Ok(())
    };
    let is_complete = scanner.for_each_page(purge_page).await?;
    output.print_result(
        format_args!("Deleted {}.", format_count(purged_count)),
        &json!({ "purged": purged_count, "complete": is_complete }),
    );
    Ok(Outcome::new(is_complete, purged_count > 0))
}

async fn prompt_for_confirmation(question: &str) -> bool {
    print_diagnostic(format_args!("{question} [y/N]"));
    let (sender, receiver) = tokio::sync::oneshot::channel();
    // Uses a thread, since after Ctrl-C the Tokio runtime would wait for a blocking task.
    std::thread::spawn(move || sender.send(std::io::stdin().lines().next()));
    matches!(receiver.await, Ok(Some(Ok(line))) if ["y", "yes"].contains(&&*line.trim().to_lowercase()))
}

fn format_count(count: usize) -> String {
    format!("{count} dead letter{}", if count == 1 { "" } else { "s" })
}
