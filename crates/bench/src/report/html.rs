//! A report for a browser: one file, with a plot of each measure's samples and stages.

use coppice_protocol::watching::{Percentiles, Stage};

use super::{Measure, Report, Samples};

const STYLE: &str = "body{font:15px system-ui,sans-serif;max-width:860px;margin:2em auto;color:#1d2a22}\
    h2{font-size:1.05em;margin:1.8em 0 .2em}p{margin:.2em 0;white-space:pre-line}\
    svg{width:100%;font-size:12px}.ours{fill:#2c7a4b}.theirs{fill:#8a8f98}.tail{fill:#bcd9c6}\
    circle{opacity:.45}line{stroke:#b3261e;stroke-dasharray:4}";
/// Where a plot's zero is, how wide its range, and how high a row.
const LEFT: f64 = 190.0;
const WIDTH: f64 = 470.0;
const ROW: usize = 20;
/// More dots would only cover each other.
const MOST_DOTS: usize = 200;

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

impl Report {
    pub fn html(&self) -> String {
        let measures: String = self.measures.iter().map(Measure::html).collect();
        let skipped: String =
            self.skipped.iter().map(|what| format!("<p>Skipped: {}</p>", escape(what))).collect();
        format!(
            "<!doctype html><meta charset=utf-8><title>Coppice benchmark</title><style>{STYLE}</style>\
             <h1>Coppice benchmark</h1><p>{}</p><p>A dot is a sample, and a dashed line a limit. \
             A stage's bar is dark to its p50 and light to its p99. Figures are p50 / p95 / p99.</p>\
             {measures}{skipped}\n",
            escape(&self.setting())
        )
    }
}

impl Measure {
    fn html(&self) -> String {
        let mut series = vec![("Coppice", "ours", &self.coppice)];
        series.extend(self.baseline.iter().map(|it| (it.name, "theirs", &it.samples)));
        let bounds = series.iter().flat_map(|(.., it)| [it.min, it.max]).chain(self.limit);
        let (least, most) = bounds.fold((0f64, f64::EPSILON), |(a, b), it| (a.min(it), b.max(it)));
        let x = |value: f64| LEFT + WIDTH * (value - least) / (most - least);
        let rows = series.iter().map(|(name, class, Samples { samples, percentiles, .. })| {
            let some = samples.iter().step_by(samples.len().div_ceil(MOST_DOTS).max(1));
            let dot = |&it| format!(r#"<circle class="{class}" cx="{:.1}" cy="10" r="4"/>"#, x(it));
            let limit = self
                .limit
                .iter()
                .map(|&it| format!(r#"<line x1="{0:.1}" x2="{0:.1}" y2="{ROW}"/>"#, x(it)));
            ((*name).to_owned(), some.map(dot).chain(limit).collect(), *percentiles)
        });
        let longest = self.stages.iter().map(|it| it.ms.p99).fold(f64::EPSILON, f64::max);
        let stages = self.stages.iter().map(|Stage { operation, stage, ms, .. }| {
            let bars = [("tail", ms.p99), ("ours", ms.p50)].map(|(class, ms)| {
                let width = WIDTH * ms / longest;
                format!(
                    r#"<rect class="{class}" x="{LEFT}" y="4" width="{width:.1}" height="12"/>"#
                )
            });
            (format!("{operation}: {stage}"), bars.concat(), *ms)
        });
        let (name, unit, verdict) = (self.name, self.unit, escape(&self.verdict()));
        format!("<h2>{name} ({unit})</h2><p>{verdict}</p>{}{}", plot(rows), plot(stages))
    }
}

/// Each row has a label, its marks and its figures.
fn plot(rows: impl ExactSizeIterator<Item = (String, String, Percentiles)>) -> String {
    let height = ROW * rows.len();
    let rows = rows.enumerate().map(|(index, (label, marks, Percentiles { p50, p95, p99 }))| {
        format!(
            r#"<g transform="translate(0 {})"><text y="14">{label}</text>{marks}<text x="860" y="14" text-anchor="end">{p50:.2} / {p95:.2} / {p99:.2}</text></g>"#,
            ROW * index
        )
    });
    let rows: String = rows.collect();
    if height == 0 { rows } else { format!(r#"<svg viewBox="0 0 860 {height}">{rows}</svg>"#) }
}
