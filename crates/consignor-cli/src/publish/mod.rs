//! `consignor publish`. Every input line is reported as either published or unconfirmed.

mod atomic;
mod input;
mod json;
mod leftovers;
mod message;
mod options;
mod report;
mod streaming;

use anyhow::Result;
use consignor::prelude::*;

use self::input::Input;
use self::json::LineParser;
use self::leftovers::Leftovers;
use self::message::{Lines, MessageTemplate};
pub(crate) use self::options::Options;
use self::report::PublishReport;
use crate::interrupt::Interrupts;
use crate::outcome::Outcome;
use crate::output::Output;

pub(crate) async fn run(
    options: Options,
    broker: &AnyBroker,
    output: Output,
    interrupts: Interrupts,
) -> Result<Outcome> {
    match options.key {
        Some(_) => publish_input::<Lines<true>>(options, broker, output, interrupts).await,
        None => publish_input::<Lines<false>>(options, broker, output, interrupts).await,
    }
}

async fn publish_input<T: Topic<Message = message::Line>>(
    options: Options,
    broker: &AnyBroker,
    output: Output,
    interrupts: Interrupts,
) -> Result<Outcome> {
    let broker =
        broker.clone().topology(if options.no_create { Topology::Verify } else { Topology::Declare });
    let template = MessageTemplate::new::<T>(&options, &broker)?;
    let file = options.file.as_deref().filter(|path| *path != "-");
    let leftovers = Leftovers::prepare(options.leftovers.as_deref(), file)?;
    let parser = LineParser::new(options.key.as_deref(), options.id.as_deref(), options.arrays);
    let mut input = Input::open(file, parser, interrupts.clone())?;
    let mut report = PublishReport::new(leftovers, &input, output, interrupts);

    // The topic is not created if the input is not in the JSON Lines format.
    match input.detect_wrong_format().await {
        Some(error) if input.is_file() => anyhow::bail!("{error}. Nothing was published."),
        Some(error) => report.stop(error),
        None => report.run_or_stop(broker.operator().declare(&template.topic)).await,
    }
    if options.atomic {
        atomic::publish_lines::<T>(&mut input, &template, &options, &mut report).await;
    } else {
        streaming::publish_lines::<T>(&mut input, &template, &options, &mut report).await;
    }
    Ok(report.finish(&options.topic, input.error))
}
