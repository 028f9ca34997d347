//! `consignor tail`.

use std::num::NonZeroUsize;

use anyhow::Result;
use consignor::prelude::*;
use consignor::{Reader, View};

use crate::interrupt::Interrupts;
use crate::outcome::Outcome;
use crate::output::{
    Output, escape_for_terminal, format_optional, format_payload, format_timestamp, message_to_json,
    print_diagnostic,
};

/// Show a topic's messages, without consuming them from any group
///
/// By default, shows new messages until Ctrl-C. RabbitMQ and SNS/SQS store a topic's messages in its groups' queues,
/// so on those brokers older messages are available only for a topic without a group.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  consignor tail orders
  consignor tail orders --from-start --limit 10
  consignor tail orders --no-follow --json | jq -r .payload")]
pub(crate) struct Options {
    /// The topic's name
    topic: String,
    /// Start with the stored messages
    #[arg(long)]
    from_start: bool,
    /// Show only the stored messages, and exit
    #[arg(long)]
    no_follow: bool,
    /// Exit after this many messages
    #[arg(long, short = 'n', value_name = "COUNT")]
    limit: Option<NonZeroUsize>,
}

pub(crate) async fn run(
    options: Options,
    broker: &AnyBroker,
    output: Output,
    interrupts: Interrupts,
) -> Result<Outcome> {
    let view = match options {
        Options { no_follow: true, .. } => View::Stored,
        Options { from_start: true, .. } => View::All,
        _ => View::New,
    };
    // Cancelling at the first signal would leak partially created resources on the broker.
    let mut reader = interrupts.run_until_aborted(broker.operator().read(&options.topic, view)).await??;
    if view == View::New {
        print_diagnostic(format_args!(
            "Waiting for new messages on {}. --from-start shows older ones too.",
            options.topic
        ));
    }
    let limit = options.limit.map_or(usize::MAX, NonZeroUsize::get);
    let result = interrupts.run_until_interrupted(print_messages(&mut reader, limit, output)).await;
    interrupts.run_until_aborted(reader.close()).await??;
    match result {
        Ok(result) => result.map(|()| Outcome::Complete),
        Err(_) => Ok(Outcome::new(view != View::Stored, true)),
    }
}

async fn print_messages(reader: &mut Reader, mut remaining_count: usize, output: Output) -> Result<()> {
    let mut header = Some(&["TIME", "ID", "KEY", "PAYLOAD"][..]);
    while remaining_count > 0
        && let Some(mut messages) = reader.next().await?
    {
        messages.truncate(remaining_count);
        remaining_count -= messages.len();
        let format_cells = |message: &MessageInfo| {
            vec![
                format_optional(format_timestamp(message)),
                message.id().into(),
                format_optional(message.key().map(escape_for_terminal)),
                format_payload(message),
            ]
        };
        output.print_list(header.take(), &messages, format_cells, message_to_json)?;
    }
    Ok(())
}
