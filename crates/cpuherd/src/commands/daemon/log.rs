//! The daemon's log: journal entries with fields under systemd, and plain lines elsewhere.

use std::fmt::Display;

use cpuherd_engine::kubernetes::{Notice, NoticeKind};
use cpuherd_node::{Event, Severity};
use tracing_subscriber::layer::SubscriberExt;

use super::metrics::Metrics;
use crate::output;

#[derive(Debug)]
pub struct Log {
    is_journal: bool,
    pub metrics: Metrics,
    /// The kubelet retries a container for ever, and a resync looks at each again.
    said_of_pods: Vec<Notice>,
}

/// The variable is inherited, so it counts only if it describes this process's standard error.
fn stderr_is_the_journal() -> bool {
    let stream =
        rustix::fs::fstat(std::io::stderr()).map(|stat| format!("{}:{}", stat.st_dev, stat.st_ino));
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

impl Log {
    pub fn new() -> Self {
        let journal = stderr_is_the_journal().then(tracing_journald::layer).and_then(Result::ok);
        let install = |journal: tracing_journald::Layer| {
            let priorities = tracing_journald::PriorityMappings {
                debug: tracing_journald::Priority::Informational,
                ..Default::default()
            };
            let journal = journal
                .with_field_prefix(Some("CPUHERD".to_owned()))
                .with_priority_mappings(priorities);
            let only_ours =
                tracing_subscriber::filter::filter_fn(|entry| entry.target() == module_path!());
            tracing::subscriber::set_global_default(
                tracing_subscriber::registry().with(only_ours).with(journal),
            )
            .is_ok()
        };
        Self {
            is_journal: journal.is_some_and(install),
            metrics: Metrics::new(),
            said_of_pods: Vec::new(),
        }
    }

    /// Returns false for a notice that was logged before.
    pub fn event(&mut self, event: &Event) -> bool {
        if let Event::Pod(notice) = event {
            // The words of a refusal change with what is free.
            let is_refusal =
                |said: &Notice| said.kind == NoticeKind::CannotPin && said.uid == notice.uid;
            let is_repeat =
                |said: &Notice| said == notice || (is_refusal(said) && is_refusal(notice));
            if self.said_of_pods.iter().any(is_repeat) {
                return false;
            }
            self.said_of_pods.retain(|said| notice.kind != NoticeKind::Pinned || !is_refusal(said));
            self.said_of_pods.push(notice.clone());
        }
        self.write(event.severity(), event.code(), event.workload(), event);
        true
    }

    /// Lets the notices that are `past` be logged again.
    pub fn forget(&mut self, past: impl Fn(&Notice) -> bool) {
        self.said_of_pods.retain(|notice| !past(notice));
    }

    pub fn say(&self, severity: Severity, code: &str, message: impl Display) {
        self.write(severity, code, None, message);
    }

    fn write(
        &self,
        severity: Severity,
        event: &str,
        workload: Option<&str>,
        message: impl Display,
    ) {
        self.metrics.count(event);
        if !self.is_journal {
            return output::notice(message);
        }
        let message = output::printable(&message.to_string());
        match severity {
            Severity::Routine => tracing::debug!(event, workload, "{message}"),
            Severity::Notice => tracing::info!(event, workload, "{message}"),
            Severity::Warning => tracing::warn!(event, workload, "{message}"),
            Severity::Error => tracing::error!(event, workload, "{message}"),
        }
    }
}
