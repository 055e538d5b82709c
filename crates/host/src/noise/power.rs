//! A CPU's governor and idle states. Most virtual machines have neither.

use std::time::Duration;

use cpuherd_audit::sample::{IdleState, Power};
use cpuherd_model::CpuId;

use crate::Root;
use crate::topology::sysfs::CPUS;

pub(super) fn read(root: &Root, cpu: CpuId) -> Power {
    let text = |file: &str| root.read_text(format!("{CPUS}/cpu{cpu}/{file}")).ok();
    // The longest wait that this CPU may be given: 0 is no limit, and `n/a` is no wait at all.
    let limit = match text("power/pm_qos_resume_latency_us").as_deref() {
        Some("n/a") => 0,
        limit => {
            limit.and_then(|limit| limit.parse().ok()).filter(|&us| us > 0).unwrap_or(u64::MAX)
        }
    };
    let state = |folder: &String| {
        let value = |file: &str| text(&format!("cpuidle/{folder}/{file}"));
        let latency = value("latency")?.parse().ok().filter(|&latency| latency <= limit)?;
        value("disable").filter(|disabled| disabled == "0")?;
        Some(IdleState {
            name: value("name")?,
            exit_latency: Duration::from_micros(latency),
            entries: value("usage")?.parse().ok()?,
        })
    };
    let folders = root.list(format!("{CPUS}/cpu{cpu}/cpuidle")).unwrap_or_default();
    Power {
        governor: text("cpufreq/scaling_governor"),
        idle_states: folders.iter().filter_map(state).collect(),
    }
}
