//! The daemon's pages on the network: metrics and health. They show what the loop has published.

mod audit;
mod node;

use std::fmt;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Context;
use cpuherd_cluster::Network;
use cpuherd_cluster::http::{self, Page};
use cpuherd_node::SWEEP;
use prometheus_client::encoding::{DescriptorEncoder, EncodeGaugeValue};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

use crate::published::{DaemonState, Published};
use crate::{Logger, Opener};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";
/// The loop wakes for every sweep, and systemd may keep a reconciliation waiting.
const LONGEST_SILENCE: Duration = SWEEP.saturating_mul(4);

pub type AnswerTimes = Family<[(&'static str, &'static str); 1], Histogram>;
type Labels = Vec<(&'static str, String)>;

pub fn registry(
    published: &Published,
    log: &Logger,
    answer_times: Option<AnswerTimes>,
    open: Opener,
) -> Registry {
    let mut registry = Registry::with_prefix("cpuherd");
    registry.register("events", "Lines of the log, by their code", log.counts.clone());
    if let Some(answer_times) = answer_times {
        registry.register("nri_seconds", "How long the runtime waited for an answer", answer_times);
    }
    registry.register_collector(Box::new(node::NodeGauges(published.clone())));
    registry.register_collector(Box::new(audit::Audit::new(published.clone(), open)));
    registry
}

pub fn serve(
    network: &Network,
    address: SocketAddr,
    published: &Published,
    registry: Registry,
) -> anyhow::Result<()> {
    let published = published.clone();
    http::serve(network, address, move |path| page(path, &published.latest(), &registry))
        .map(drop)
        .with_context(|| {
            format!("cannot listen on {address}; give --listen a free port of this host")
        })
}

fn page(path: &str, state: &DaemonState, registry: &Registry) -> Option<Page> {
    let verdict = |why_not: Option<String>| Page {
        is_ok: why_not.is_none(),
        content_type: TEXT,
        body: why_not.unwrap_or("ok".to_owned()) + "\n",
    };
    let silence = state.since.elapsed();
    let stuck = (silence > LONGEST_SILENCE).then(|| format!("stuck for {} s", silence.as_secs()));
    match path {
        "/healthz" => Some(verdict(stuck)),
        "/readyz" => {
            let starting = state.node.is_none().then(|| "it is starting".to_owned());
            let of_plugin = state.plugin.as_ref().and_then(|plugin| plugin.why_unready.clone());
            Some(verdict(stuck.or(starting).or(of_plugin)))
        }
        "/metrics" => {
            let mut body = String::new();
            let is_ok = prometheus_client::encoding::text::encode(&mut body, registry).is_ok();
            Some(Page { is_ok, content_type: OPEN_METRICS, body })
        }
        _ => None,
    }
}

fn gauge<V: EncodeGaugeValue>(
    page: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    rows: impl IntoIterator<Item = (Labels, V)>,
) -> fmt::Result {
    let mut metric = page.encode_descriptor(name, help, None, MetricType::Gauge)?;
    rows.into_iter().try_for_each(|(labels, value)| {
        if labels.is_empty() {
            metric.encode_gauge(&value)
        } else {
            metric.encode_family(&labels)?.encode_gauge(&value)
        }
    })
}

#[cfg(test)]
mod tests;
