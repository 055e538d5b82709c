//! `cpuherd topology`.

use serde_json::json;

use crate::cpuherd;

#[test]
fn a_hybrid_machine_is_drawn_by_kind_of_core() {
    let machine = "numa: [{id: 0, memoryBytes: 8589934592, hugepages: {2048: 16}}]
cpus:
- {cpu: 0, core: 0, socket: 0, numa: 0, coreType: 0}
- {cpu: 1, core: 0, socket: 0, numa: 0, coreType: 0}
- {cpu: 2, core: 4, socket: 0, numa: 0, coreType: 1}
- {cpu: 3, core: 5, socket: 0, numa: 0, coreType: 1, isolated: true}
- {cpu: 4, online: false}";
    let expected = "\
4 CPUs, 3 cores, 1 NUMA node, 1 socket, 8Gi of memory

Node 0: socket 0, 8Gi of memory, 16 x 2Mi pages, CPUs 0-3
  type 0    type 1
  0         2 3
  1

The CPUs of one column are threads of one core.
Cores of type 0 are the fastest.
Offline: 4
Isolated by the kernel: 3
";
    assert_eq!(cpuherd(&["topology", "--topology", "-"], machine).stdout, expected);
}

#[test]
fn every_cpu_of_a_large_machine_is_drawn_once_in_80_columns() {
    for cores_in_a_cache in [8, 96] {
        let cpu = |id: u32| {
            let core = id % 192;
            json!({"cpu": id, "core": core, "numa": core % 2, "l3": core / 2 / cores_in_a_cache})
        };
        let machine = json!({"cpus": (0..384).map(cpu).collect::<Vec<_>>()});
        let drawing = cpuherd(&["topology", "--topology", "-"], &machine.to_string()).stdout;
        assert!(drawing.lines().all(|line| line.len() <= 80), "{drawing}");
        let is_cells = |line: &&str| line.chars().all(|c| c == ' ' || c.is_ascii_digit());
        let cells = drawing.lines().filter(is_cells).flat_map(str::split_whitespace);
        let mut drawn: Vec<u32> = cells.map(|cell| cell.parse().unwrap()).collect();
        drawn.sort_unstable();
        assert_eq!(drawn, (0..384).collect::<Vec<_>>(), "{drawing}");
    }
}

#[test]
fn this_hosts_json_is_accepted_back() {
    let saved = cpuherd(&["topology", "-o", "json"], "");
    assert!(saved.json()["cpus"].as_array().unwrap().iter().any(|cpu| cpu["online"] == true));
    assert_eq!(
        cpuherd(&["topology", "-o", "json", "--topology", "-"], &saved.stdout).stdout,
        saved.stdout
    );
}

#[test]
fn a_root_without_sysfs_says_what_to_do() {
    let root = tempfile::tempdir().unwrap();
    let outcome = cpuherd(&["topology", "--root", root.path().to_str().unwrap()], "");
    assert_eq!(outcome.status, 2);
    assert!(outcome.stderr.contains("cpu/online") && outcome.stderr.contains("--topology"));
}
