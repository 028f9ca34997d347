//! The results of one variant as a Markdown table.

use clap::ValueEnum;

use super::row::{Cell, Row, get_mean_ratio_to_best_peer};
use crate::matrix::{Implementation, Variant, get_cli_name};

const ABSENT: &str = "–";

type Ratio = fn(&Row) -> Option<f64>;

pub struct Table {
    variant: Variant,
    implementations: Vec<Implementation>,
    ratios: Vec<(&'static str, Ratio)>,
}

impl Table {
    /// Creates a table with the columns for which `rows` have data.
    pub fn new(variant: Variant, rows: &[Row]) -> Self {
        let mut implementations = Implementation::value_variants().to_vec();
        implementations.retain(|&it| {
            rows.iter().flat_map(|row| &row.cells).any(|cell| cell.benchmark.implementation == it)
        });
        let mut ratios: Vec<(_, Ratio)> = Vec::new();
        if implementations.iter().any(|it| it.is_peer()) {
            ratios.push(("÷ best peer", Row::get_ratio_to_best_peer));
        }
        if implementations.contains(&Implementation::Raw) {
            ratios.push(("÷ raw", Row::get_ratio_to_raw));
        }
        if implementations.contains(&Implementation::ConsignorMetrics) {
            ratios.push(("on ÷ off", Row::get_ratio_with_metrics));
        }
        Self { variant, implementations, ratios }
    }

    pub fn format_header(&self) -> String {
        let mut names: Vec<String> = self.implementations.iter().copied().map(get_cli_name).collect();
        names.extend(self.ratios.iter().map(|ratio| ratio.0).chain(["Peak MB"]).map(str::to_owned));
        let title = get_cli_name(self.variant);
        let separators = "--:|".repeat(names.len());
        format!("## {title}\n\n| Broker | Workload | {} |\n|---|---|{separators}", names.join(" | "))
    }

    pub fn format_row(&self, row: &Row) -> String {
        let cell = |&implementation: &Implementation| {
            row.cells.iter().find(|cell| cell.benchmark.implementation == implementation)
        };
        let ratios = self.ratios.iter().map(|(_, ratio)| ratio(row).map(|ratio| format!("{ratio:.2}")));
        let columns: Vec<String> = (self.implementations.iter().map(|it| cell(it).map(format_cell)))
            .chain(ratios)
            .chain([row.get_peak_megabytes().map(|peak| format!("{peak:.0}"))])
            .map(|column| column.unwrap_or(ABSENT.to_owned()))
            .collect();
        format!("| {} | {} | {} |", get_cli_name(row.broker), get_cli_name(row.workload), columns.join(" | "))
    }

    pub fn format_footer(&self, rows: &[Row]) -> String {
        let unit = match self.variant {
            Variant::Latency => {
                "Milliseconds, p50 / p99. A ratio above 1 means that Consignor's p99 is lower."
            }
            _ => "Median messages a second. Ratios are those of Consignor's slower handler style.",
        };
        let mean = get_mean_ratio_to_best_peer(rows)
            .map(|mean| format!("Geometric mean against the best peer, without book-wait: {mean:.2}\n"));
        format!("\n{unit} The peak memory is Consignor's.\n{}", mean.unwrap_or_default())
    }
}

fn format_cell(cell: &Cell) -> String {
    let latency =
        cell.get_median(|it| Some(it.latency?.p50)).zip(cell.get_median(|it| Some(it.latency?.p99)));
    match (latency, cell.get_median(|it| Some(it.rate))) {
        (Some((p50, p99)), _) => format!("{p50:.2} / {p99:.2}"),
        (_, Some(rate @ 1e6..)) => format!("{:.2}M", rate / 1e6),
        (_, Some(rate @ 1e5..)) => format!("{:.0}k", rate / 1e3),
        (_, Some(rate @ 1e3..)) => format!("{:.1}k", rate / 1e3),
        (_, Some(rate)) => format!("{rate:.0}"),
        (_, None) => "failed".to_owned(),
    }
}
