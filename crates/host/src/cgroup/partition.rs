//! Writes the two files of a cpuset partition, where success says less than it seems to.

use std::path::Path;

use cpuherd_engine::cgroup::{Layout, PartitionState, Value};
use cpuherd_model::CpuSet;
use cpuherd_node::Fault;

use super::control::{read_file, write_if_present};

const EXCLUSIVE: &str = "cpuset.cpus.exclusive";

/// A cgroup that has gone has taken its partition with it.
pub(super) fn write(path: &Path, value: &Value) -> Result<(), Fault> {
    if *value == Value::Partition(PartitionState::Member)
        && read_file(path)?.is_some_and(|state| state.contains("due to hotplug"))
    {
        return end_after_hotplug(path);
    }
    write_if_present(path, &format!("{value}\n"))?;
    // The write succeeds even if the partition is invalid.
    if matches!(value, Value::Partition(state) if state.is_valid())
        && let Some(text) = read_file(path)?.filter(|text| text.trim() != value.to_string())
    {
        return Err(Fault::new(format_args!("{} has {:?}", path.display(), text.trim())));
    }
    Ok(())
}

/// Makes a member of a partition whose CPUs have all gone offline.
///
/// The kernel clears its exclusive flag only if the listed CPUs could carry the host's deadline
/// bandwidth. Otherwise the flag stays without a word, and every later write fails with EBUSY. So
/// for that moment it lists most of the shared pool. It cannot become valid by that, since its
/// parent lists none of those.
fn end_after_hotplug(path: &Path) -> Result<(), Fault> {
    let cpus = |file: &Path| {
        Ok::<CpuSet, Fault>(read_file(file)?.and_then(|list| list.parse().ok()).unwrap_or_default())
    };
    let (own, pod) = (path.with_file_name(EXCLUSIVE), path.with_file_name(".."));
    let pool = cpus(&pod.join(Layout::PAUSE).join("cpuset.cpus.effective"))?;
    // A sibling has to keep a CPU that is not listed.
    let stand_in: CpuSet = (&pool - &cpus(&pod.join(EXCLUSIVE))?).iter().skip(1).collect();
    let listed = cpus(&own)?;
    let is_replaced = !stand_in.is_empty() && write_if_present(&own, &stand_in.to_string()).is_ok();
    write_if_present(path, "member")?;
    if is_replaced { write_if_present(&own, &format!("{listed}\n")) } else { Ok(()) }
}
