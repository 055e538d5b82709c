//! The daemon's pages on the network: metrics and health. None of them changes anything.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Context;
use cpuherd_cluster::http::{self, Page};
use cpuherd_engine::{Ledger, exclusive_cpus};
use cpuherd_model::Mode;
use cpuherd_node::Outcome;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::reconciler::SWEEP;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const TEXT: &str = "text/plain; charset=utf-8";
/// The daemon wakes for every sweep, and systemd may keep a cycle waiting.
const LONGEST_SILENCE: Duration = SWEEP.saturating_mul(4);
/// Alerts look for a rise in these, which needs a zero to rise from.
const ALARMING: [&str; 6] =
    ["failed", "contested", "repaired", "refused", "degraded", "disconnected"];

/// Every label's value is a word of cpuherd's or a number, so none needs escaping.
type Labelled<M> = Family<[(&'static str, String); 1], M>;

#[derive(Clone, Debug)]
pub struct Metrics {
    connected: Gauge,
    mode: Labelled<Gauge>,
    cpus: Labelled<Gauge>,
    free: Labelled<Gauge>,
    largest_aligned: Labelled<Gauge>,
    containers: Labelled<Gauge>,
    differences: Gauge,
    events: Labelled<Counter>,
    answers: Labelled<Histogram>,
    health: Arc<Mutex<Health>>,
}

#[derive(Clone, Debug)]
struct Health {
    last_beat: Instant,
    why_unready: Option<String>,
}

fn set(family: &Labelled<Gauge>, label: &'static str, value: &str, count: usize) {
    family.get_or_create(&[(label, value.to_owned())]).set(count.try_into().unwrap_or(i64::MAX));
}

impl Metrics {
    pub fn new() -> Self {
        let why_unready = Some("it is starting".to_owned());
        let metrics = Self {
            connected: Gauge::default(),
            mode: Family::default(),
            cpus: Family::default(),
            free: Family::default(),
            largest_aligned: Family::default(),
            containers: Family::default(),
            differences: Gauge::default(),
            events: Family::default(),
            answers: Family::new_with_constructor(|| {
                Histogram::new(exponential_buckets(0.0005, 4.0, 8))
            }),
            health: Arc::new(Mutex::new(Health { last_beat: Instant::now(), why_unready })),
        };
        for code in ALARMING {
            drop(metrics.events.get_or_create(&[("code", code.to_owned())]));
        }
        metrics
    }

    pub fn registry(&self, is_plugin: bool) -> Registry {
        let (mut registry, all) = (Registry::with_prefix("cpuherd"), self.clone());
        registry.register("cpus", "CPUs by what they are used for", all.cpus);
        registry.register("free_cpus", "CPUs that could still be made exclusive", all.free);
        let help = "The most exclusive CPUs that one container could get on one NUMA node";
        registry.register("largest_aligned_cpus", help, all.largest_aligned);
        registry.register(
            "containers",
            "Containers that are entitled to exclusive CPUs",
            all.containers,
        );
        registry.register(
            "differences",
            "Changes that the kernel has yet to take",
            all.differences,
        );
        registry.register("events", "Lines of the log, by their code", all.events);
        if is_plugin {
            registry.register(
                "runtime_connected",
                "Whether the runtime calls cpuherd",
                all.connected,
            );
            registry.register("mode", "What cpuherd does to pods", all.mode);
            registry.register(
                "nri_seconds",
                "How long the runtime waited for an answer",
                all.answers,
            );
        }
        registry
    }

    pub fn serve(&self, address: SocketAddr, registry: Registry) -> anyhow::Result<()> {
        let metrics = self.clone();
        http::serve(address, move |path| metrics.page(path, &registry)).map(drop).with_context(
            || format!("cannot listen on {address}; give --listen a free port of this host"),
        )
    }

    fn page(&self, path: &str, registry: &Registry) -> Option<Page> {
        let verdict = |why_not: Option<String>| Page {
            is_ok: why_not.is_none(),
            content_type: TEXT,
            body: why_not.unwrap_or("ok".to_owned()) + "\n",
        };
        let Health { last_beat, why_unready } = self.health(|health| health.clone());
        let silence = last_beat.elapsed();
        let stuck =
            (silence > LONGEST_SILENCE).then(|| format!("stuck for {} s", silence.as_secs()));
        match path {
            "/healthz" => Some(verdict(stuck)),
            "/readyz" => Some(verdict(stuck.or(why_unready))),
            "/metrics" => {
                let mut body = String::new();
                let is_ok = prometheus_client::encoding::text::encode(&mut body, registry).is_ok();
                Some(Page { is_ok, content_type: OPEN_METRICS, body })
            }
            _ => None,
        }
    }

    fn health<T>(&self, with: impl FnOnce(&mut Health) -> T) -> T {
        with(&mut self.health.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn beat(&self, why_unready: Option<String>) {
        self.health(|health| *health = Health { last_beat: Instant::now(), why_unready });
    }

    pub fn count(&self, code: &str) {
        self.events.get_or_create(&[("code", code.to_owned())]).inc();
    }

    pub fn answered(&self, event: &str, after: Duration) {
        self.answers.get_or_create(&[("event", event.to_owned())]).observe(after.as_secs_f64());
    }

    pub fn show_plugin(&self, is_connected: bool, in_force: Mode) {
        self.connected.set(is_connected.into());
        for (name, mode) in Mode::NAMES {
            set(&self.mode, "mode", name, (mode == in_force).into());
        }
    }

    pub fn show_node(&self, ledger: &Ledger, outcome: &Outcome) {
        set(&self.cpus, "kind", "exclusive", ledger.exclusive_cpus().len());
        set(&self.cpus, "kind", "shared", outcome.shared_cpus.len());
        set(&self.cpus, "kind", "reserved", ledger.reserved_cpus.len());
        // A node that has gone offline has no row in `room`.
        self.free.clear();
        self.largest_aligned.clear();
        for room in &outcome.room {
            let node = room.id.map_or("unknown".to_owned(), |id| id.to_string());
            set(&self.free, "numa", &node, room.free);
            set(&self.largest_aligned, "numa", &node, room.largest_aligned);
        }
        let (mut pinned, mut degraded) = (0, 0);
        for allocation in ledger.allocations().filter(|one| one.is_enforced) {
            let owner = allocation.owner;
            for (container, grant) in allocation.running().filter(|_| !owner.is_unpinned()) {
                let is_entitled = exclusive_cpus(owner.request(), container, &ledger.settings) > 0
                    || owner.was_refused(&container.name);
                pinned += usize::from(grant.is_exclusive());
                degraded += usize::from(is_entitled && !grant.is_exclusive());
            }
        }
        set(&self.containers, "state", "pinned", pinned);
        set(&self.containers, "state", "degraded", degraded);
        self.differences.set(outcome.differences.try_into().unwrap_or(i64::MAX));
    }
}

#[cfg(test)]
pub(super) mod tests;
