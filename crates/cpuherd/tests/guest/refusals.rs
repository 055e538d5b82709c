//! What the simulation's model assumes of Linux and systemd, tried on the real ones with plain
//! file writes. cpuherd itself takes no part.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::io::Errno;

use crate::harness::{Driver, Hierarchy, Setup, Test, guest_test};
use crate::shell::{read, sh, try_sh, wait_until, write};

const MOUNT: &str = "/sys/fs/cgroup";

pub fn tests() -> Vec<Test> {
    let v1 = [
        guest_test!(a_cpuset_stays_within_its_parent),
        guest_test!(a_process_needs_cpus_and_memory_nodes),
        guest_test!(hotplug_takes_a_cpu_for_good_and_throws_processes_upwards),
        guest_test!(a_quota_stays_within_those_above),
        guest_test!(memory_stays_within_memory_plus_swap),
    ];
    let v2 = [
        guest_test!(only_the_real_root_has_processes_and_hands_down),
        guest_test!(files_come_and_go_with_the_parents_controllers),
        guest_test!(a_cpuset_with_nothing_falls_back_on_its_parent),
        guest_test!(systemd_keeps_only_the_controllers_that_units_need),
    ];
    let both = [
        guest_test!(a_cpuset_in_use_cannot_be_emptied),
        guest_test!(a_cgroup_in_use_cannot_be_removed),
        guest_test!(the_real_root_takes_no_limit),
        guest_test!(a_limit_below_usage_is_refused_or_kills),
        guest_test!(systemd_writes_its_properties_over_direct_writes),
        guest_test!(systemd_removes_a_scope_that_has_emptied),
    ];
    let v1 = v1.map(|test| test.on(&[Hierarchy::V1, Hierarchy::Hybrid]));
    let v2 = v2.map(|test| test.on(&[Hierarchy::V2]));
    v1.into_iter().chain(v2).chain(both).map(|test| test.with(&[Driver::Cgroupfs])).collect()
}

/// Runs a script when the test ends, however it does.
struct Finally(String);

impl Drop for Finally {
    fn drop(&mut self) {
        try_sh(&self.0);
    }
}

/// A cgroup with a child, and a process that can be put in either.
struct Family {
    parent: PathBuf,
    child: PathBuf,
    process: Child,
    _restore_root: Option<Finally>,
}

fn root(setup: Setup, controller: &str) -> PathBuf {
    Path::new(MOUNT).join(if setup.hierarchy == Hierarchy::V2 { "" } else { controller })
}

impl Family {
    /// On v2 the parent has `controller`, and has not handed it down.
    fn new(setup: Setup, controller: &str) -> Self {
        let control = Path::new(MOUNT).join("cgroup.subtree_control");
        let is_off = control.exists() && !read(&control).split(' ').any(|one| one == controller);
        let restore_root = is_off.then(|| {
            write(&control, &format!("+{controller}"));
            Finally(format!("echo -{controller} >{}", control.display()))
        });
        let parent = root(setup, controller).join("refusals");
        let child = parent.join("child");
        fs::create_dir_all(&child).unwrap();
        let process = Command::new("sleep").arg("600").spawn().unwrap();
        Self { parent, child, process, _restore_root: restore_root }
    }

    /// The parent has CPUs 4-7 and the child 6-7.
    fn with_cpusets(setup: Setup) -> Self {
        let family = Self::new(setup, "cpuset");
        if setup.hierarchy == Hierarchy::V2 {
            write(family.parent.join("cgroup.subtree_control"), "+cpuset");
        }
        for (cgroup, cpus) in [(&family.parent, "4-7"), (&family.child, "6-7")] {
            write(cgroup.join("cpuset.mems"), "0");
            write(cgroup.join("cpuset.cpus"), cpus);
        }
        family
    }

    fn pid(&self) -> String {
        self.process.id().to_string()
    }

    fn enter(&self, cgroup: &Path) {
        write(cgroup.join("cgroup.procs"), &self.pid());
    }
}

impl Drop for Family {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        _ = fs::remove_dir(&self.child);
        _ = fs::remove_dir(&self.parent);
    }
}

#[track_caller]
fn refuses(cgroup: &Path, file: &str, text: &str, errno: Errno) {
    let got = fs::write(cgroup.join(file), text).map_err(|error| Errno::from_io_error(&error));
    assert_eq!(got, Err(Some(errno)), "writing {text:?} to {file}");
}

/// CPU 7 is offline until the result is dropped.
fn unplug() -> Finally {
    let file = "/sys/devices/system/cpu/cpu7/online";
    // Every v1 cpuset loses it for good, and not only this test's.
    let cpusets = format!("find {MOUNT}/cpuset -mindepth 2 -name cpuset.cpus | grep -v /refusals/");
    let restore = try_sh(&format!("for f in $({cpusets}); do echo \"echo $(<$f) >$f\"; done"));
    write(file, "0");
    Finally(format!("echo 1 >{file}\n{}", restore.stdout))
}

fn a_cpuset_stays_within_its_parent(setup: Setup) {
    let Family { parent, child, .. } = &Family::with_cpusets(setup);
    refuses(child, "cpuset.cpus", "3-7", Errno::ACCESS);
    refuses(child, "cpuset.mems", "0-1", Errno::ACCESS);
    refuses(parent, "cpuset.cpus", "4-6", Errno::BUSY);
    refuses(parent, "cpuset.mems", "1", Errno::BUSY);
    write(parent.join("cpuset.cpus"), "0-7");
    assert_eq!(read(child.join("cpuset.effective_cpus")), "6-7");
}

fn a_process_needs_cpus_and_memory_nodes(setup: Setup) {
    let family = Family::new(setup, "cpuset");
    for file in ["cpuset.cpus", "cpuset.mems"] {
        assert_eq!(read(family.parent.join(file)), "");
        refuses(&family.parent, "cgroup.procs", &family.pid(), Errno::NOSPC);
        write(family.parent.join(file), "0");
    }
    family.enter(&family.parent);
}

fn hotplug_takes_a_cpu_for_good_and_throws_processes_upwards(setup: Setup) {
    let family = Family::with_cpusets(setup);
    write(family.child.join("cpuset.cpus"), "7");
    family.enter(&family.child);
    let unplugged = unplug();
    wait_until("the process is thrown out", || read(family.parent.join("tasks")) == family.pid());
    refuses(&family.parent, "cpuset.cpus", "4-7", Errno::INVAL);
    drop(unplugged);
    wait_until("the root has CPU 7", || read(root(setup, "cpuset").join("cpuset.cpus")) == "0-7");
    assert_eq!(read(family.parent.join("cpuset.cpus")), "4-6");
    assert_eq!(read(family.child.join("cpuset.cpus")), "");
}

fn a_quota_stays_within_those_above(setup: Setup) {
    let Family { parent, child, .. } = &Family::new(setup, "cpu");
    write(parent.join("cpu.cfs_quota_us"), "50000");
    refuses(child, "cpu.cfs_quota_us", "60000", Errno::INVAL);
    write(child.join("cpu.cfs_quota_us"), "50000");
    refuses(parent, "cpu.cfs_quota_us", "40000", Errno::INVAL);
    refuses(child, "cpu.cfs_period_us", "50000", Errno::INVAL);
    write(child.join("cpu.cfs_quota_us"), "-1");
    write(parent.join("cpu.cfs_quota_us"), "40000");
}

fn memory_stays_within_memory_plus_swap(setup: Setup) {
    let Family { child, .. } = &Family::new(setup, "memory");
    refuses(child, "memory.memsw.limit_in_bytes", "64M", Errno::INVAL);
    write(child.join("memory.limit_in_bytes"), "64M");
    write(child.join("memory.memsw.limit_in_bytes"), "64M");
    refuses(child, "memory.limit_in_bytes", "65M", Errno::INVAL);
}

fn only_the_real_root_has_processes_and_hands_down(setup: Setup) {
    let family = Family::new(setup, "memory");
    family.enter(Path::new(MOUNT));
    family.enter(&family.parent);
    refuses(&family.parent, "cgroup.subtree_control", "+memory", Errno::BUSY);
    family.enter(&family.child);
    write(family.parent.join("cgroup.subtree_control"), "+memory");
    refuses(&family.parent, "cgroup.procs", &family.pid(), Errno::BUSY);
}

fn files_come_and_go_with_the_parents_controllers(setup: Setup) {
    let Family { parent, child, .. } = &Family::new(setup, "memory");
    let (control, limit) = ("cgroup.subtree_control", child.join("memory.max"));
    assert!(!limit.exists());
    refuses(child, control, "+memory", Errno::NOENT);
    write(parent.join(control), "+memory");
    write(&limit, "64M");
    write(child.join(control), "+memory");
    refuses(parent, control, "-memory", Errno::BUSY);
    write(child.join(control), "-memory");
    write(parent.join(control), "-memory");
    assert!(!limit.exists());
    write(parent.join(control), "+memory");
    assert_eq!(read(&limit), "max");
}

fn a_cpuset_with_nothing_falls_back_on_its_parent(setup: Setup) {
    let Family { child, .. } = &Family::with_cpusets(setup);
    let effective = || read(child.join("cpuset.cpus.effective"));
    for (asked, given) in [("\n", "4-7"), ("0-1", "4-7"), ("3-4", "4"), ("7", "7")] {
        write(child.join("cpuset.cpus"), asked);
        assert_eq!(effective(), given, "for {asked:?}");
    }
    let unplugged = unplug();
    wait_until("it has its parent's CPUs", || effective() == "4-6");
    assert_eq!(read(child.join("cpuset.cpus")), "7");
    drop(unplugged);
    wait_until("it has its own CPU again", || effective() == "7");
}

fn a_cpuset_in_use_cannot_be_emptied(setup: Setup) {
    let family = Family::with_cpusets(setup);
    family.enter(&family.child);
    refuses(&family.child, "cpuset.cpus", "\n", Errno::NOSPC);
    refuses(&family.child, "cpuset.mems", "\n", Errno::NOSPC);
}

fn a_cgroup_in_use_cannot_be_removed(setup: Setup) {
    let family = Family::new(setup, "pids");
    family.enter(&family.child);
    for cgroup in [&family.child, &family.parent] {
        assert_eq!(Errno::from_io_error(&fs::remove_dir(cgroup).unwrap_err()), Some(Errno::BUSY));
    }
}

fn the_real_root_takes_no_limit(setup: Setup) {
    if setup.hierarchy == Hierarchy::V2 {
        for file in ["memory.max", "cpu.max", "cpuset.cpus", "pids.max"] {
            assert!(!Path::new(MOUNT).join(file).exists(), "{file}");
        }
    } else {
        refuses(&root(setup, "memory"), "memory.limit_in_bytes", "64G", Errno::INVAL);
        refuses(&root(setup, "cpu"), "cpu.cfs_quota_us", "800000", Errno::INVAL);
    }
}

fn a_limit_below_usage_is_refused_or_kills(setup: Setup) {
    let mut family = Family::new(setup, "memory");
    family.enter(&family.parent);
    // Without swap, the kernel cannot take back a file in memory.
    let _remove = Finally("rm /dev/shm/refusals".to_owned());
    let procs = family.parent.join("cgroup.procs");
    sh(&format!("echo $$ >{}; head -c 16M /dev/zero >/dev/shm/refusals", procs.display()));
    if setup.hierarchy == Hierarchy::V2 {
        write(family.parent.join("memory.swap.max"), "0");
        write(family.parent.join("memory.max"), "4M");
        wait_until("the process is killed", || family.process.try_wait().unwrap().is_some());
    } else {
        write(family.parent.join("memory.swappiness"), "0");
        refuses(&family.parent, "memory.limit_in_bytes", "4M", Errno::BUSY);
    }
}

/// Starts `refusals.slice/refusals.scope`, with all controllers delegated, around one process.
fn start_scope() -> Finally {
    sh(
        "systemd-run -q --scope -u refusals --slice refusals -p Delegate=yes sleep 600 &>/dev/null &",
    );
    wait_until("the scope runs", || try_sh("systemctl is-active refusals.scope").status == Some(0));
    Finally("systemctl stop refusals.slice; systemctl revert refusals.slice".to_owned())
}

fn systemd_keeps_only_the_controllers_that_units_need(_: Setup) {
    let _stop = start_scope();
    let control = Path::new(MOUNT).join("refusals.slice/cgroup.subtree_control");
    assert!(read(&control).contains("cpuset"));
    sh("systemctl stop refusals.scope; systemctl set-property --runtime refusals.slice TasksMax=9");
    wait_until("systemd takes cpuset back", || !read(&control).contains("cpuset"));
}

fn systemd_writes_its_properties_over_direct_writes(setup: Setup) {
    let _stop = start_scope();
    let file = root(setup, "pids").join("refusals.slice/refusals.scope/pids.max");
    let before = read(&file);
    write(&file, "123");
    sh("systemctl set-property --runtime refusals.scope TasksMax=456");
    wait_until("systemd sets the limit", || read(&file) == "456");
    write(&file, &before);
    // On systemd 257 a reload alone leaves the file; the model takes the harsher view.
    sh("systemctl daemon-reload; systemctl set-property --runtime refusals.scope CPUWeight=7");
    wait_until("another property brings it back", || read(&file) == "456");
}

fn systemd_removes_a_scope_that_has_emptied(setup: Setup) {
    let _stop = start_scope();
    let slice = root(setup, "systemd").join("refusals.slice");
    let scope = slice.join("refusals.scope");
    fs::create_dir(scope.join("leaf")).unwrap();
    sh(&format!("kill {}", read(scope.join("cgroup.procs"))));
    wait_until("the scope is gone", || !scope.exists());
    assert!(slice.exists());
}
