//! The cgroup values that a real kubelet wrote for seven pods, at every level.
//!
//! Each intended difference is in `docs/reference/kubelet-differences.md`, and is asserted here
//! as such.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::harness::{Driver, Setup, Test, guest_test};
use crate::lab::{Lab, cpus};
use crate::shell::{read, sh, write};

const PODS: [&str; 7] = [
    "besteffort",
    "burstable-no-limits",
    "burstable-limits",
    "with-sidecar",
    "guaranteed-fractional",
    "guaranteed-integer",
    "with-init",
];

pub fn tests() -> Vec<Test> {
    vec![guest_test!(seven_pods_get_the_kubelets_values).core()]
}

/// Each of cpuherd's cgroups, under the name and depth that the recording has for it.
fn cgroups(lab: &Lab) -> BTreeMap<(String, bool), PathBuf> {
    let mut found = BTreeMap::new();
    for workload in lab.status()["workloads"].as_array().unwrap() {
        let pod = workload["name"].as_str().unwrap();
        for (name, container) in workload["containers"].as_object().unwrap() {
            let cgroup = Path::new(container["cgroup"].as_str().unwrap());
            let level = match workload["qosClass"].as_str().unwrap() {
                "Guaranteed" => "kubepods".to_owned(),
                class => class.to_lowercase(),
            };
            found.insert((format!("{pod}/{name}"), false), cgroup.to_owned());
            found.insert((pod.to_owned(), false), cgroup.ancestors().nth(1).unwrap().to_owned());
            found.insert((level, true), cgroup.ancestors().nth(2).unwrap().to_owned());
        }
    }
    found
}

/// Every way of writing "no limit" as one.
fn plain(value: &str) -> &str {
    if value.parse::<u64>().is_ok_and(|number| number >= 1 << 62) { "max" } else { value }
}

fn number_in(file: &str, key: &str) -> u64 {
    let text = read(file);
    text.lines()
        .find_map(|line| line.strip_prefix(key))
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

/// What the recording has, but for the totals of this boot and the intended differences.
fn expected(lab: &Lab, what: &str, file: &str, recorded: &str) -> String {
    let is_systemd = lab.setup.driver == Driver::Systemd;
    match (what, file) {
        ("kubepods", "memory.max" | "memory.limit_in_bytes") => {
            ((number_in("/proc/meminfo", "MemTotal:") - (256 + 128) * 1024) * 1024).to_string()
        }
        ("kubepods", "pids.max") => {
            (number_in("/proc/sys/kernel/threads-max", "") - 1500).to_string()
        }
        // Pinned pods are protected from reclaim, and the top has their sum.
        ("guaranteed-integer" | "guaranteed-integer/main", "memory.min") => (128 << 20).to_string(),
        ("with-init", "memory.min") => (256 << 20).to_string(),
        ("with-init/main", "memory.min") => (64 << 20).to_string(),
        ("kubepods", "memory.min") => (384 << 20).to_string(),
        // Its 8Mi of huge pages count as memory there.
        ("guaranteed-integer" | "guaranteed-integer/main", "memory.max")
            if read("/proc/mounts").contains("memory_hugetlb_accounting") =>
        {
            (recorded.parse::<u64>().unwrap() + (8 << 20)).to_string()
        }
        // The recording has systemd's DefaultTasksMax, which nobody asked for.
        (_, "pids.max") if what.contains('/') => "max".to_owned(),
        // Each version was recorded under one driver, and systemd rounds a pod's quota up.
        ("burstable-limits", "cpu.max") if !is_systemd => "83300 100000".to_owned(),
        ("burstable-limits", "cpu.cfs_quota_us") if is_systemd => "84000".to_owned(),
        _ => plain(recorded).to_owned(),
    }
}

fn seven_pods_get_the_kubelets_values(setup: Setup) {
    let lab = Lab::with_settings(setup, &read("data/observed/kubelet.yaml"));
    lab.afterwards("echo 0 >/proc/sys/vm/nr_hugepages");
    write("/proc/sys/vm/nr_hugepages", "32");
    for pod in PODS {
        sh(&format!(
            "cpuherd run --detach -f data/observed/pods/{pod}.yaml -- sleep 9999 >/tmp/{pod}.out"
        ));
    }
    let ours = cgroups(&lab);
    let table =
        read(lab.by_version("data/observed/v1-cgroupfs.tsv", "data/observed/v2-systemd.tsv"));
    let mut rows = table.lines().map(|row| row.split('\t').collect::<Vec<_>>());
    let header = rows.next().unwrap();
    let (mut compared, mut effective) = (0, BTreeMap::new());
    for row in rows.filter(|row| !row[0].ends_with("(pause)")) {
        let what = row[0].trim_matches(['(', ')']);
        let is_qos_cgroup = !row.last().unwrap().replace("kubepods", "").contains("pod");
        let cgroup = &ours[&(what.to_owned(), is_qos_cgroup)];
        for (file, recorded) in header.iter().zip(&row) {
            if ["what", "path", "cgroup.subtree_control"].contains(file)
                || file.starts_with("cpuset.")
            {
                continue;
            }
            assert_eq!(
                plain(&read(lab.control(cgroup, file))),
                expected(&lab, what, file, recorded),
                "{what}: {file}"
            );
            compared += 1;
        }
        let (ours, theirs) = lab.by_version(
            ("cpuset.effective_cpus", "cpuset.cpus"),
            ("cpuset.cpus.effective", "cpuset.cpus.effective"),
        );
        let recorded = row[header.iter().position(|file| *file == theirs).unwrap()];
        if what.contains('/') {
            effective.insert(what, (cpus(&read(lab.control(cgroup, ours))), cpus(recorded)));
            let mems = lab.by_version("cpuset.effective_mems", "cpuset.mems.effective");
            // It is pinned and has no huge pages, so its memory is bound beside its CPU.
            let nodes = match what {
                "with-init/main" if effective[what].0.is_subset(&cpus("0-3")) => "0",
                "with-init/main" => "1",
                _ => "0-1",
            };
            assert_eq!(read(lab.control(cgroup, mems)), nodes, "{what}");
        }
    }
    assert!(compared >= 19 * 9 && effective.len() == 9, "only {compared} values were compared");

    // The kubelet never gave back the init container's two CPUs, so its pool is that much smaller.
    let (pair, single) =
        (effective["guaranteed-integer/main"].0.clone(), effective["with-init/main"].0.clone());
    assert!(["2-3", "4-5", "6-7"].map(cpus).contains(&pair), "{pair} is not a core");
    assert!(single.len() == 1 && single.is_disjoint(&pair) && single != cpus("0"), "{single}");
    let pool = &cpus("0-7") - &(&pair | &single);
    for (what, (ours, _)) in effective.iter().filter(|(_, (_, theirs))| *theirs == cpus("0,6-7")) {
        assert_eq!(*ours, pool, "{what}");
    }
    assert_eq!(cpus(read("/tmp/with-init.out").trim_start_matches("Cpus_allowed_list:")).len(), 2);

    let score = |container: &str| {
        let pid = read(lab.file(&ours[&(container.to_owned(), false)], "pids", "cgroup.procs"));
        read(format!("/proc/{pid}/oom_score_adj"))
    };
    assert_eq!(
        ["besteffort/main", "burstable-limits/main", "with-init/main"].map(score),
        ["1000", "984", "-997"]
    );
}
