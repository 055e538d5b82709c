//! Reads and writes a cgroup's values, in the files and spelling of its version.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

use cpuherd_engine::cgroup::{CgroupPath, CgroupVersion, Controller, Knob, PartitionState, Value};
use cpuherd_model::{Bounds, Bytes, Id, IdSet, Micros};
use cpuherd_node::Fault;
use rustix::io::Errno;

use super::{Hierarchies, Hierarchy, partition};

const V1_PERIOD: &str = "cpu.cfs_period_us";

/// A cgroup that is removed while its file is open gives ENODEV.
pub(super) fn is_gone(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || Errno::from_io_error(error) == Some(Errno::NODEV)
}

/// The text of a control file, or `None` if it is not there.
pub(super) fn read_file(path: &Path) -> Result<Option<String>, Fault> {
    let mut text = String::with_capacity(256);
    // Through `take`, the standard library does not ask for a size, which these files lack.
    match File::open(path).and_then(|file| file.take(u64::MAX).read_to_string(&mut text)) {
        Ok(_) => Ok(Some(text)),
        Err(error) if is_gone(&error) => Ok(None),
        Err(error) => Err(Fault::io("read", path, &error)),
    }
}

/// The file is never created, so a missing controller shows up as an error.
pub(super) fn write_file(path: &Path, value: &str) -> Result<(), Fault> {
    let written = File::options()
        .write(true)
        .open(path)
        .and_then(|mut file| file.write_all(value.as_bytes()));
    written.map_err(|error| Fault {
        remedy: remedy(path, &error).map(String::from),
        ..Fault::write(path, value, &error)
    })
}

/// Writes a file whose absence is no error.
pub(super) fn write_if_present(path: &Path, value: &str) -> Result<(), Fault> {
    write_file(path, value).or_else(|fault| match fault.errno() {
        Some(Errno::NOENT | Errno::NODEV) => Ok(()),
        _ => Err(fault),
    })
}

fn remedy(path: &Path, error: &io::Error) -> Option<&'static str> {
    let file = path.file_name()?.to_str()?;
    Some(match (Errno::from_io_error(error)?, file) {
        (Errno::NOENT, _) => {
            "Check that the cgroup exists, and that its parent enables the controller."
        }
        (Errno::ROFS, _) => "Mount the cgroup filesystem read-write.",
        (Errno::BUSY, "cgroup.subtree_control") => {
            "It has processes of its own. If cgroup.procs lists one as 0, that is in another PID \
                 namespace, as `unshare --fork` is: move it to a child cgroup from outside."
        }
        (Errno::INVAL, "cgroup.subtree_control" | "cgroup.procs") => {
            "On a kernel with CONFIG_RT_GROUP_SCHED, real-time threads must stay in the root cgroup; `ps -eLo cls,pid,comm` shows them."
        }
        (Errno::INVAL, "cpu.cfs_quota_us") => {
            "A cgroup above has a lower CPU quota; raise that one, or ask for less."
        }
        (Errno::BUSY, "cpuset.cpus" | "cpuset.mems") => {
            "A cpuset below it still lists what it is to give up."
        }
        (Errno::ACCESS | Errno::INVAL, "cpuset.cpus" | "cpuset.mems") => {
            "Check that these are online, that the parent has them, and that no exclusive cpuset does."
        }
        _ => return None,
    })
}

/// The number after `key` in a file of `key value` lines.
pub(super) fn field(text: &str, key: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next() == Some(key)).then(|| words.next()?.parse().ok())?)
}

fn parse(knob: Knob, text: &str) -> Option<Value> {
    let mut words = text.split_whitespace();
    Some(match (knob, words.next()) {
        (Knob::Cpus | Knob::Exclusive, _) => Value::Cpus(text.parse().ok()?),
        (Knob::Partition, _) => Value::Partition(match text.trim() {
            "member" => PartitionState::Member,
            "root" => PartitionState::Root,
            "isolated" => PartitionState::Isolated,
            _ => PartitionState::Invalid,
        }),
        (Knob::Mems, _) => Value::Mems(text.parse().ok()?),
        (_, Some("max" | "-1")) => Value::Max,
        (Knob::Quota, quota) => Value::Bandwidth {
            quota: Micros(quota?.parse().ok()?),
            period: Micros(words.next()?.parse().ok()?),
        },
        (_, number) => Value::limit(number?.parse().ok()?),
    })
}

impl Hierarchy {
    pub fn file(&self, cgroup: &CgroupPath, knob: Knob) -> PathBuf {
        self.folder(cgroup).join(knob.file(self.version))
    }

    pub fn read(&self, cgroup: &CgroupPath, knob: Knob) -> Result<Option<Value>, Fault> {
        let path = self.file(cgroup, knob);
        let Some(mut text) = read_file(&path)? else { return Ok(None) };
        if (knob, self.version) == (Knob::Quota, CgroupVersion::V1) && !text.starts_with('-') {
            let Some(period) = read_file(&path.with_file_name(V1_PERIOD))? else { return Ok(None) };
            text += &period;
        }
        let unexpected = || {
            Fault::new(format_args!("{} has {text:?}, which cpuherd cannot read", path.display()))
        };
        parse(knob, &text).map(Some).ok_or_else(unexpected)
    }

    pub fn write(&self, cgroup: &CgroupPath, knob: Knob, value: &Value) -> Result<(), Fault> {
        let path = self.file(cgroup, knob);
        if knob.is_of_partitions() {
            return partition::write(&path, value);
        }
        let text = match (value, self.version) {
            (Value::Max, CgroupVersion::V1) if knob != Knob::Pids => "-1".to_owned(),
            (Value::Bandwidth { quota, period }, CgroupVersion::V1) => {
                let (period_file, period) = (path.with_file_name(V1_PERIOD), period.0.to_string());
                if read_file(&period_file)?.is_some_and(|now| now.trim() != period) {
                    // The old quota over the new period could be more than the parent allows.
                    write_file(&path, "-1")?;
                    write_file(&period_file, &period)?;
                }
                quota.0.to_string()
            }
            _ => value.to_string(),
        };
        if let Knob::HugePages(_) = knob {
            // Since Linux 5.7 reservations have a limit too, which fails `mmap` and not a later
            // access. It goes first because only the other one is read back.
            let name = knob.file(self.version).replacen("B.", "B.rsvd.", 1);
            write_if_present(&path.with_file_name(name), &text)?;
        }
        write_file(&path, &text)
    }

    /// What a cpuset really allows: on v2, what the nearest cgroup with the controller does.
    pub fn effective<T: Id>(&self, cgroup: &CgroupPath, knob: Knob) -> Option<IdSet<T>> {
        let what = if knob == Knob::Cpus { "cpus" } else { "mems" };
        let file = match self.version {
            CgroupVersion::V1 => format!("cpuset.effective_{what}"),
            CgroupVersion::V2 => format!("cpuset.{what}.effective"),
        };
        let folder = self.folder(cgroup);
        let mut folders =
            folder.ancestors().take_while(|folder| folder.starts_with(&self.mount_point));
        folders.find_map(|folder| read_file(&folder.join(&file)).ok()?)?.parse().ok()
    }
}

impl Hierarchies {
    /// The CPUs, nodes and memory that the cgroup root may use.
    pub fn bounds(&self) -> Bounds {
        let (root, unified) =
            (CgroupPath::ROOT, self.tracking().filter(|one| one.version == CgroupVersion::V2));
        let with = |controller| {
            let left_out =
                || self.left_out.iter().find(|one| one.controllers.contains(&controller));
            self.of(controller).or_else(left_out).or(unified)
        };
        let memory = with(Controller::Memory).and_then(|hierarchy| {
            let limit_at = |folder: &Path| match hierarchy.version {
                CgroupVersion::V1 => field(
                    &read_file(&folder.join("memory.stat")).ok()??,
                    "hierarchical_memory_limit",
                ),
                CgroupVersion::V2 => {
                    read_file(&folder.join("memory.max")).ok()??.trim().parse().ok()
                }
            };
            hierarchy.root_and_ancestors().filter_map(limit_at).min()
        });
        Bounds {
            cpus: with(Controller::Cpuset).and_then(Hierarchy::cpus_of_root),
            nodes: with(Controller::Cpuset).and_then(|cpuset| cpuset.effective(&root, Knob::Mems)),
            memory: memory.map(Bytes),
        }
    }

    /// A cgroup's memory, less the caches that the kernel can drop.
    pub fn memory_in_use(&self, cgroup: &CgroupPath) -> Result<Bytes, Fault> {
        let Some(hierarchy) = self.of(Controller::Memory) else { return Ok(Bytes(0)) };
        let read =
            |file| read_file(&hierarchy.folder(cgroup).join(file)).map(Option::unwrap_or_default);
        let (usage, caches): (_, &[_]) = match hierarchy.version {
            CgroupVersion::V1 => {
                ("memory.usage_in_bytes", &["total_active_file", "total_inactive_file"])
            }
            CgroupVersion::V2 => {
                ("memory.current", &["active_file", "inactive_file", "slab_reclaimable"])
            }
        };
        let usage: u64 = read(usage)?.trim().parse().unwrap_or(0);
        let statistics = if usage == 0 { String::new() } else { read("memory.stat")? };
        Ok(Bytes(
            usage.saturating_sub(caches.iter().filter_map(|key| field(&statistics, key)).sum()),
        ))
    }

    /// How many of a cgroup's processes the kernel has killed for want of memory.
    pub fn oom_kills(&self, cgroup: &CgroupPath) -> Option<u64> {
        let hierarchy = self.of(Controller::Memory)?;
        let file = if hierarchy.version == CgroupVersion::V1 {
            "memory.oom_control"
        } else {
            "memory.events"
        };
        field(&read_file(&hierarchy.folder(cgroup).join(file)).ok()??, "oom_kill")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_no_limit_reads_as_one() {
        let cases = [
            (Knob::Memory, "max\n"),
            (Knob::Memory, "9223372036854771712\n"),
            (Knob::Quota, "max 100000\n"),
            (Knob::Quota, "-1\n"),
        ];
        for (knob, text) in cases {
            assert_eq!(parse(knob, text), Some(Value::Max), "{text}");
        }
        assert_eq!(parse(Knob::Memory, "lots"), None);
    }

    #[test]
    fn a_field_is_found_by_its_whole_name() {
        assert_eq!(field("oom_kill_disable 0\nunder_oom 0\noom_kill 2\n", "oom_kill"), Some(2));
    }
}
