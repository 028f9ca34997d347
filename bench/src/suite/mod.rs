//! Runs the matrix, and prints each row as soon as it is complete.

mod chart;
mod launcher;
mod proxy;
mod report;
mod row;
mod sizes;
mod targets;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use clap::builder::{PossibleValue, PossibleValuesParser};

use self::launcher::Launcher;
use self::row::{Cell, Row};
use crate::benchmark_run::BenchmarkRun;
use crate::matrix::{Broker, Implementation, Variant, Workload, get_cli_name};

const ALL: &str = "all";

#[derive(clap::Args)]
pub struct Suite {
    /// The brokers to measure on [default: all]
    brokers: Vec<Broker>,
    /// Compare Consignor with its targets, and fail if it misses one
    #[arg(long)]
    check: bool,
    /// The number of measurements from which each median is taken
    #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// The workloads to measure [default: all]
    #[arg(long, value_delimiter = ',', value_name = "WORKLOAD,...")]
    only: Vec<Workload>,
    /// The variants to measure
    #[arg(long, value_delimiter = ',', value_name = "VARIANT,...", default_value = "base")]
    #[arg(value_parser = create_variant_parser())]
    variant: Vec<String>,
    /// The implementations to measure [default: those that affect a target]
    #[arg(long = "contenders", value_delimiter = ',', value_name = "CONTENDER,...")]
    implementations: Vec<Implementation>,
    /// Draw the ratios to the best peer as an SVG image
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Print the servers and programs that this run needs, and measure nothing
    #[arg(long = "list-needs", hide = true)]
    list_requirements: bool,
}

fn create_variant_parser() -> PossibleValuesParser {
    let variants = Variant::value_variants().iter().filter_map(Variant::to_possible_value);
    PossibleValuesParser::new(variants.chain([PossibleValue::new(ALL).help("All variants")]))
}

impl Suite {
    pub fn run(&self) -> Result<ExitCode> {
        let brokers = get_selected_or_all(&self.brokers);
        let variants = self.get_variants();
        if self.list_requirements {
            let servers: Vec<_> =
                brokers.into_iter().filter(|&it| it != Broker::Memory).map(get_cli_name).collect();
            println!("{}", servers.join(" "));
            println!("{}", if variants.contains(&Variant::Metrics) { "metrics" } else { "" });
            return Ok(ExitCode::SUCCESS);
        }

        if brokers.contains(&Broker::Kafka) {
            warm_up_kafka()?;
        }
        let mut rows = Vec::new();
        for variant in variants {
            self.measure_variant(variant, &brokers, &mut rows)?;
        }
        ensure!(!rows.is_empty(), "no measurement matches these options");

        let mut failures: Vec<String> = rows.iter().flat_map(Row::list_failures).collect();
        if self.check {
            failures.extend(targets::list_missed_targets(&rows));
        }
        if self.check || !failures.is_empty() {
            failures.iter().for_each(|failure| println!("- {failure}"));
            println!("{}: {}", if self.check { "misses" } else { "failures" }, failures.len());
        }
        Ok(if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }

    fn get_variants(&self) -> Vec<Variant> {
        let is_selected =
            |&variant: &Variant| self.variant.iter().any(|it| it == ALL || *it == get_cli_name(variant));
        Variant::value_variants().iter().copied().filter(is_selected).collect()
    }

    fn measure_variant(&self, variant: Variant, brokers: &[Broker], rows: &mut Vec<Row>) -> Result<()> {
        let mut planned = Vec::new();
        for &broker in brokers {
            planned.extend(
                get_selected_or_all(&self.only).into_iter().map(|it| self.plan_row(variant, broker, it)),
            );
        }
        planned.retain(|row| !row.cells.is_empty());
        if planned.is_empty() {
            return Ok(());
        }

        let table = report::Table::new(variant, &planned);
        let first_index = rows.len();
        println!("{}", table.format_header());
        for mut row in planned {
            self.measure_row(&mut row)?;
            println!("{}", table.format_row(&row));
            rows.push(row);
            if let Some(file) = &self.chart {
                std::fs::write(file, chart::render_svg(rows))
                    .with_context(|| format!("cannot write the chart to {}", file.display()))?;
            }
        }
        println!("{}", table.format_footer(&rows[first_index..]));
        Ok(())
    }

    fn plan_row(&self, variant: Variant, broker: Broker, workload: Workload) -> Row {
        let cells = get_selected_or_all(&self.implementations)
            .into_iter()
            .filter(|it| it.supports(variant, workload, broker))
            .filter(|it| {
                !self.implementations.is_empty() || it.is_selected_by_default(variant, workload, broker)
            })
            .map(|implementation| BenchmarkRun { implementation, workload, broker, messages: 0, variant })
            .map(|benchmark| BenchmarkRun { messages: sizes::estimate_message_count(benchmark), ..benchmark })
            .map(|benchmark| Cell { benchmark, measurements: Ok(Vec::new()) });
        Row { variant, broker, workload, cells: cells.collect() }
    }

    /// Interleaves the implementations, so that a temporary slowdown of the machine affects all of them.
    fn measure_row(&self, row: &mut Row) -> Result<()> {
        let launcher = Launcher::new(row.variant, row.broker)?;
        for _ in 0..self.rounds {
            for cell in &mut row.cells {
                let Ok(measurements) = &mut cell.measurements else { continue };
                match launcher.measure_with_min_duration(&mut cell.benchmark) {
                    Ok(measurement) => measurements.push(measurement),
                    Err(error) => cell.measurements = Err(error),
                }
            }
        }
        Ok(())
    }
}

fn get_selected_or_all<T: ValueEnum + PartialEq>(selected: &[T]) -> Vec<T> {
    T::value_variants().iter().filter(|it| selected.is_empty() || selected.contains(it)).cloned().collect()
}

/// A new Kafka broker must JIT-compile its hot paths and create its internal topics, which would slow the first
/// measurement.
fn warm_up_kafka() -> Result<()> {
    let benchmark = BenchmarkRun {
        implementation: Implementation::Raw,
        workload: Workload::Book,
        broker: Broker::Kafka,
        messages: 240_000,
        variant: Variant::Base,
    };
    Launcher::new(benchmark.variant, benchmark.broker)?
        .measure(benchmark)
        .map(drop)
        .context("the Kafka warm-up run failed")
}
