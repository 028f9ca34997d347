//! Selecting and scanning dead-lettered messages.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Result, anyhow, ensure};
use consignor::prelude::*;
use consignor::{DeadLetterMessage, DeadLetterReader, Operator};

use crate::interrupt::Interrupts;
use crate::output::{is_broken_pipe, print_diagnostic};

#[derive(clap::Args)]
pub(crate) struct Selection {
    /// The topic on which the messages failed
    topic: String,
    /// Only the messages with these ids
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Only this group's messages. By default, those of all groups that the broker lists
    #[arg(long, short)]
    group: Option<String>,
    /// Only the messages whose reason contains this text
    // An unset shell variable must not select every message.
    #[arg(long, value_name = "TEXT", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    reason: Option<String>,
    /// The dead-letter topic, if the subscription names one with `DeadLetter::to`
    #[arg(long, value_name = "TOPIC")]
    from: Option<String>,
    /// The app's own name for the topic, if it maps or renames it and you pass --from
    #[arg(long, value_name = "NAME", requires = "from")]
    origin: Option<String>,
}

pub(super) struct DeadLetterScanner<'a> {
    selection: &'a Selection,
    groups: Vec<String>,
    operator: Operator,
    interrupts: Interrupts,
    ids: BTreeSet<&'a str>,
    /// The `ids` that no scanned message has matched yet.
    unmatched_ids: BTreeSet<&'a str>,
}

impl<'a> DeadLetterScanner<'a> {
    pub(super) async fn new(
        selection: &'a Selection,
        operator: Operator,
        interrupts: Interrupts,
    ) -> Result<Self> {
        let topic = &selection.topic;
        let mut groups = Vec::from_iter(selection.group.clone());
        if groups.is_empty() {
            let all_groups = interrupts.run_until_interrupted(operator.groups()).await??;
            groups.extend(
                all_groups
                    .into_iter()
                    .filter(|(group_topic, _)| group_topic == topic)
                    .map(|(_, group)| group),
            );
        }
        ensure!(
            !groups.is_empty(),
            "the broker lists no group of {topic:?}; check the name, or pass --group"
        );
        let ids = BTreeSet::from_iter(selection.ids.iter().map(String::as_str));
        Ok(Self { selection, groups, operator, interrupts, unmatched_ids: ids.clone(), ids })
    }

    /// Calls `handle_page` for each page of selected messages. Prints each error, and returns true if there was none.
    pub(super) async fn for_each_page(
        &mut self,
        mut handle_page: impl AsyncFnMut(&mut DeadLetterReader, &str, Vec<DeadLetterMessage>) -> Result<()>,
    ) -> Result<bool> {
        let selection = self.selection;
        let interrupts = self.interrupts.clone();
        let destination = selection.from.clone().map_or(DeadLetter::PerGroup, DeadLetter::To);
        let mut is_complete = true;
        let mut has_opened_any = false;
        for group in self.groups.clone() {
            let open_reader = self.operator.dead_letters(&selection.topic, &group, &destination);
            let result = match interrupts.run_until_interrupted(open_reader).await {
                Ok(Ok(mut reader)) => {
                    has_opened_any = true;
                    if let Some(origin) = &selection.origin {
                        reader.set_origin(origin);
                    }
                    let scanned = self.scan_group(&mut reader, &group, &mut handle_page).await;
                    let closed = interrupts.run_until_aborted(reader.close()).await;
                    scanned.and(closed.and_then(|closed| Ok(closed?)))
                }
                // The list includes other clients' groups, which may have no dead-letter topic.
                Ok(Err(error @ Error::Topology(_))) if selection.group.is_none() => {
                    print_diagnostic(format_args!("Skipping group {group}: {error}"));
                    continue;
                }
                Ok(Err(error @ Error::Topology(_))) => {
                    Err(anyhow!("{error}; check the names, or pass --from"))
                }
                Ok(Err(error)) => Err(error.into()),
                Err(interrupted) => Err(interrupted),
            };
            match result {
                Err(error) if is_broken_pipe(&error) => return Err(error),
                Err(error) => print_diagnostic(format_args!("error: group {group}: {error}")),
                Ok(()) => continue,
            }
            is_complete = false;
            if interrupts.is_interrupted() {
                break;
            }
        }
        ensure!(
            has_opened_any || !is_complete,
            "no group has a default dead-letter topic; pass --from to name a custom one"
        );
        for id in self.unmatched_ids.iter().filter(|_| is_complete) {
            print_diagnostic(format_args!("error: no dead letter {self} has the id {id:?}"));
        }
        Ok(is_complete && self.unmatched_ids.is_empty())
    }

    async fn scan_group(
        &mut self,
        reader: &mut DeadLetterReader,
        group: &str,
        handle_page: &mut impl AsyncFnMut(&mut DeadLetterReader, &str, Vec<DeadLetterMessage>) -> Result<()>,
    ) -> Result<()> {
        let reason_filter = self.selection.reason.as_deref().unwrap_or_default();
        // A cancelled call can leave messages invisible, or copied but not removed, so only a second signal cancels it.
        while let Some(mut page) = self.interrupts.run_until_aborted(reader.next()).await?? {
            ensure!(!self.interrupts.is_interrupted(), "interrupted");
            page.retain(|dead_letter| self.ids.is_empty() || self.ids.contains(dead_letter.id()));
            page.iter().for_each(|dead_letter| _ = self.unmatched_ids.remove(dead_letter.id()));
            page.retain(|dead_letter| dead_letter.reason().unwrap_or_default().contains(reason_filter));
            if !page.is_empty() {
                self.interrupts.run_until_aborted(handle_page(reader, group, page)).await??;
            }
        }
        Ok(())
    }
}

impl fmt::Display for DeadLetterScanner<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "of {} on {}", self.groups.join(", "), self.selection.topic)
    }
}
