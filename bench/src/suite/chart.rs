//! Draws Consignor's ratio to the best peer: a panel per broker, and a bar per workload.

use super::row::Row;
use crate::matrix::{Variant, get_cli_name};

const PANELS_PER_ROW: usize = 3;
const PANEL_WIDTH: f64 = 310.0;
const LINE_HEIGHT: f64 = 20.0;
const TOP_MARGIN: f64 = 80.0;
const LABEL_WIDTH: f64 = 104.0;
/// The scale is logarithmic, and bars are clamped to these ratios.
const RATIO_RANGE: (f64, f64) = (0.25, 16.0);
const PIXELS_PER_DOUBLING: f64 = 26.0;

pub fn render_svg(rows: &[Row]) -> String {
    let bars: Vec<(&Row, f64)> =
        rows.iter().filter_map(|row| Some((row, row.get_ratio_to_best_peer()?))).collect();
    let panels: Vec<_> =
        bars.chunk_by(|a, b| (a.0.variant, a.0.broker) == (b.0.variant, b.0.broker)).collect();
    let mut body = String::new();
    let mut y = TOP_MARGIN;
    for panel_row in panels.chunks(PANELS_PER_ROW) {
        for (column, bars) in panel_row.iter().enumerate() {
            let x = column as f64 * PANEL_WIDTH;
            body += &format!("<g transform='translate({x} {y})'>\n{}</g>\n", render_panel(bars));
        }
        y += (panel_row.iter().map(|bars| bars.len()).max().unwrap_or(0) + 3) as f64 * LINE_HEIGHT;
    }
    let width = PANELS_PER_ROW as f64 * PANEL_WIDTH;
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{y}' viewBox='0 0 {width} {y}' \
         font-family='sans-serif' font-size='12' fill='#222'>\n\
         <rect width='{width}' height='{y}' fill='#fff'/>\n\
         <text x='12' y='26' font-size='16' font-weight='bold'>Consignor's speed ÷ the best peer's</text>\n\
         <text x='12' y='46' fill='#555'>Logarithmic, cut at {}x. Blue is ahead, grey is within 5%, and orange is \
         behind. Cells without a peer are left out.</text>\n{body}</svg>\n",
        RATIO_RANGE.1
    )
}

fn render_panel(bars: &[(&Row, f64)]) -> String {
    let Row { variant, broker, .. } = *bars[0].0;
    let title = if variant == Variant::Base {
        get_cli_name(broker)
    } else {
        format!("{}, {}", get_cli_name(broker), get_cli_name(variant))
    };
    let mut svg = format!("<text x='12' font-size='14' font-weight='bold'>{title}</text>\n");
    let bottom = bars.len() as f64 * LINE_HEIGHT + 8.0;
    for tick in [0.5, 1.0, 2.0, 4.0, 8.0] {
        let x = get_x_coordinate(tick);
        let colour = if tick == 1.0 { "#222" } else { "#ddd" };
        svg += &format!(
            "<path d='M{x} 6V{bottom}' stroke='{colour}'/>\
             <text x='{x}' y='{}' font-size='10' fill='#555' text-anchor='middle'>{tick}x</text>\n",
            bottom + 12.0
        );
    }
    svg.extend(
        bars.iter()
            .zip(1..)
            .map(|(&(row, ratio), line)| render_bar(row, ratio, f64::from(line) * LINE_HEIGHT)),
    );
    svg
}

fn render_bar(row: &Row, ratio: f64, y: f64) -> String {
    let left = get_x_coordinate(ratio.min(1.0));
    let right = get_x_coordinate(ratio.max(1.0));
    let colour = match ratio {
        ..0.95 => "#d95f02",
        1.05.. => "#2b6cb0",
        _ => "#888",
    };
    let decimals = if ratio < 10.0 { 2 } else { 0 };
    format!(
        "<text x='12' y='{y}'>{}</text>\
         <rect x='{left:.1}' y='{}' width='{:.1}' height='13' fill='{colour}'/>\
         <text x='{:.1}' y='{y}'>{ratio:.decimals$}x</text>\n",
        get_cli_name(row.workload),
        y - 11.0,
        (right - left).max(1.0),
        right + 4.0,
    )
}

fn get_x_coordinate(ratio: f64) -> f64 {
    LABEL_WIDTH + (ratio.clamp(RATIO_RANGE.0, RATIO_RANGE.1) / RATIO_RANGE.0).log2() * PIXELS_PER_DOUBLING
}
