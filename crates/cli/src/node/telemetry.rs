//! Where logs and traces go.

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result, bail};
use coppice_tasks::STAGE_TARGET;
use opentelemetry::trace::TracerProvider;
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::resource::{EnvResourceDetector, ResourceDetector};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Metadata;
use tracing_subscriber::filter::{LevelFilter, filter_fn};
use tracing_subscriber::prelude::*;

const ENDPOINTS: [&str; 2] = ["OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"];
const INSTANCE: &str = "service.instance.id";

/// Dropping it sends the traces that are left.
pub struct Telemetry(Option<SdkTracerProvider>);

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn wants_traces(variable: impl Fn(&str) -> Option<String>) -> bool {
    let is = |value: &str, word| value.trim().eq_ignore_ascii_case(word);
    let has_otlp = |exporters: String| exporters.split(',').any(|name| is(name, "otlp"));
    ENDPOINTS.into_iter().any(|name| variable(name).is_some())
        && !variable("OTEL_SDK_DISABLED").is_some_and(|value| is(&value, "true"))
        && variable("OTEL_TRACES_EXPORTER").is_none_or(has_otlp)
}

fn is_within(level: LevelFilter, item: &Metadata) -> bool {
    *item.level() <= if item.target().starts_with("coppice") { level } else { LevelFilter::WARN }
}

impl Telemetry {
    /// Logs at `level`, unless `COPPICE_LOG` names another. Call it outside a runtime.
    pub fn start(level: LevelFilter) -> Result<Self> {
        let level = variable("COPPICE_LOG").map_or(Ok(level), |name| name.parse());
        let level = level.context("cannot read COPPICE_LOG")?;
        let log = tracing_subscriber::fmt::layer().with_writer(stderr).with_target(false);
        let log = match variable("COPPICE_LOG_FORMAT").map(|it| it.to_lowercase()).as_deref() {
            None | Some("text") => log.with_ansi(stderr().is_terminal()).boxed(),
            Some("json") => log.json().flatten_event(true).with_span_list(false).boxed(),
            Some(other) => bail!("COPPICE_LOG_FORMAT must be text or json, not `{other}`"),
        };
        // A request's span gives its IDs to warnings too.
        let is_logged = move |item: &Metadata| {
            is_within(if item.is_span() { level.max(LevelFilter::INFO) } else { level }, item)
        };
        let provider = wants_traces(variable).then(provider).transpose()?;
        let traces = provider.as_ref().map(|provider| {
            let is_traced = |item: &Metadata| {
                item.target() == STAGE_TARGET || is_within(LevelFilter::INFO, item)
            };
            let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("coppice"));
            layer.with_location(false).with_threads(false).with_filter(filter_fn(is_traced))
        });
        tracing_subscriber::registry()
            .with(log.with_filter(filter_fn(is_logged)))
            .with(traces)
            .init();
        Ok(Self(provider))
    }
}

fn provider() -> Result<SdkTracerProvider> {
    coppice_http::install_tls_provider();
    let builder = || SpanExporter::builder().with_http();
    let exporter = builder().build().or_else(|_| {
        // A host without CA certificates can still use plain HTTP.
        let client = reqwest::blocking::Client::builder().tls_certs_only([]).build()?;
        anyhow::Ok(builder().with_http_client(client).build()?)
    });
    let exporter = exporter.context("cannot send traces as the OTEL_* variables say")?;
    opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
    let builder = SdkTracerProvider::builder().with_batch_exporter(exporter);
    Ok(builder.with_resource(resource()).build())
}

/// Who sends the traces. What the variables say outranks the defaults here.
fn resource() -> Resource {
    let given = EnvResourceDetector::new().detect();
    let given = |key| given.get(&Key::from_static_str(key)).map(|value| value.to_string());
    let name = variable("OTEL_SERVICE_NAME").or_else(|| given("service.name"));
    let instance = given(INSTANCE).unwrap_or_else(|| {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        format!("{host}-{}", std::process::id())
    });
    let resource = Resource::builder().with_service_name(name.unwrap_or("coppice".into()));
    resource.with_attribute(KeyValue::new(INSTANCE, instance)).build()
}

impl Drop for Telemetry {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.as_ref().map(SdkTracerProvider::shutdown) {
            tracing::warn!(%error, "cannot send the last traces");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_standard_switches_turn_traces_off() {
        for (name, value, expected) in [
            ("OTEL_SDK_DISABLED", "TRUE", false),
            ("OTEL_SDK_DISABLED", "false", true),
            ("OTEL_TRACES_EXPORTER", "none", false),
            ("OTEL_TRACES_EXPORTER", "console, otlp", true),
        ] {
            let set = [(name, value), (ENDPOINTS[0], "http://127.0.0.1:4318")];
            let variable = |name: &str| set.iter().find(|it| it.0 == name).map(|it| it.1.into());
            assert_eq!(wants_traces(variable), expected, "{name}={value}");
        }
    }
}
