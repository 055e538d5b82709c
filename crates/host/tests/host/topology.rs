use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use cpuherd_host::read_machine;
use cpuherd_model::{Bytes, CoreType, Cpu, CpuId, CpuSet, Machine, NodeId};

use crate::Tree;

const CPUS: &str = "/sys/devices/system/cpu";
const NODES: &str = "/sys/devices/system/node";

/// One socket with these cores, all of which the kernel calls core 0.
fn socket(cores: &[&str]) -> Tree {
    let (tree, online) = (Tree::new(), cores.join(","));
    tree.file(&format!("{CPUS}/online"), &online);
    for core in cores {
        for cpu in core.parse::<CpuSet>().unwrap().iter() {
            let file = |name| format!("{CPUS}/cpu{cpu}/topology/{name}");
            tree.file(&file("thread_siblings_list"), core).file(&file("core_id"), 0);
            tree.file(&file("core_siblings_list"), &online).file(&file("physical_package_id"), -1);
        }
    }
    tree
}

fn read(tree: &Tree) -> Machine {
    read_machine(&tree.root()).unwrap()
}

/// The sets of CPUs that have the same `id`.
fn groups<K: Ord>(machine: &Machine, id: impl Fn(&Cpu) -> Option<K>) -> BTreeSet<CpuSet> {
    let mut groups = BTreeMap::<K, CpuSet>::new();
    for (id, cpu) in machine.cpus.iter().filter_map(|cpu| Some((id(cpu)?, cpu.id))) {
        groups.entry(id).or_default().insert(cpu);
    }
    groups.into_values().collect()
}

fn core_types(machine: &Machine) -> Vec<String> {
    let of_rank = |rank| machine.cpus_where(|cpu| cpu.core_type == Some(CoreType(rank)));
    (0..16).map(of_rank).take_while(|cpus| !cpus.is_empty()).map(|cpus| cpus.to_string()).collect()
}

#[test]
fn cores_come_from_sibling_masks_with_eight_threads_or_some_offline() {
    let tree = socket(&["0-7", "8-11,13", "64"]);
    tree.file(&format!("{CPUS}/present"), "0-15,64").file(&format!("{CPUS}/isolated"), "8-9");
    let machine = read(&tree);
    assert_eq!(format!("{:?}", machine.cores()), "[[0-7], [8-11,13], [64]]");
    assert_eq!(machine.cpus_where(|cpu| !cpu.online && cpu.core.is_none()).to_string(), "12,14-15");
    assert_eq!(machine.cpus_where(|cpu| cpu.isolated).to_string(), "8-9");
    assert!(core_types(&machine).is_empty() && machine.numa.is_empty());
}

#[test]
fn a_node_may_lack_memory_or_cpus() {
    let tree = socket(&["0", "32"]);
    tree.file(&format!("{NODES}/node2/cpumap"), "00000001,00000001")
        .file(&format!("{NODES}/node2/meminfo"), "\nNode 2 MemTotal:  0 kB")
        .file(&format!("{NODES}/node2/distance"), "10 17")
        .file(&format!("{NODES}/node10/cpulist"), "")
        .file(&format!("{NODES}/node10/meminfo"), "Node 10 MemTotal: 8192 kB")
        .file(&format!("{NODES}/node10/hugepages/hugepages-2048kB/nr_hugepages"), 2);
    let machine = read(&tree);
    assert_eq!(machine.nodes_of(&machine.usable_cpus()).to_string(), "2");
    assert_eq!(
        (machine.memory_nodes().to_string(), machine.memory()),
        ("10".into(), Bytes(8 << 20))
    );
    assert_eq!(machine.numa[0].distances, Some(vec![10, 17]));
    assert_eq!(machine.hugepages()[&Bytes(2 << 20)], Bytes(4 << 20));
}

#[test]
fn a_kernel_without_numa_has_one_node_for_its_huge_pages() {
    let tree = socket(&["0-1"]);
    tree.file("/proc/meminfo", "MemTotal: 8192 kB")
        .file("/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", 1);
    let machine = read(&tree);
    assert!(machine.cpus.iter().all(|cpu| cpu.numa == Some(NodeId(0))));
    assert_eq!(machine.hugepages()[&Bytes(2 << 20)], Bytes(2 << 20));
}

#[test]
fn favoured_cores_are_not_a_type_of_their_own() {
    let cases: [([u32; 3], &[&str]); 2] =
        [([1024, 1005, 990], &[]), ([600, 1024, 1005], &["1-2", "0"])];
    for (capacities, expected) in cases {
        let tree = socket(&["0", "1", "2"]);
        for (cpu, capacity) in capacities.iter().enumerate() {
            tree.file(&format!("{CPUS}/cpu{cpu}/cpu_capacity"), capacity);
        }
        assert_eq!(core_types(&read(&tree)), expected);
        tree.file("/sys/devices/cpu_core/cpus", 2).file("/sys/devices/cpu_atom/cpus", "0-1");
        assert_eq!(core_types(&read(&tree)), ["2", "0-1"], "the kernel's own word comes first");
    }
}

#[test]
fn a_damaged_file_is_named() {
    for (file, text) in
        [("online", "all"), ("online", ""), ("cpu0/topology/thread_siblings_list", "x")]
    {
        let tree = socket(&["0"]);
        tree.file(&format!("{CPUS}/{file}"), text);
        assert!(read_machine(&tree.root()).unwrap_err().path.ends_with(file));
    }
}

#[test]
#[ignore = "needs ../shared"]
fn real_machines_agree_with_lscpu() {
    let folder = PathBuf::from(std::env::var_os("CPUHERD_SHARED").unwrap()).join("field/machines");
    let names =
        folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names: Vec<_> =
        names.filter_map(|name| Some(name.strip_suffix(".tar.gz")?.to_owned())).collect();
    assert!(names.len() >= 12);
    for name in names {
        let (tree, archive) = (Tree::new(), folder.join(format!("{name}.tar.gz")));
        let tar =
            Command::new("tar").arg("-xzf").arg(archive).arg("-C").arg(tree.0.path()).status();
        assert!(tar.unwrap().success());
        let machine = read(&tree);
        compare(&name, &machine, &folder.join(format!("{name}.lscpu.csv")));
        let (types, isolated): (&[&str], _) = match name.as_str() {
            "core-i7-1370p-hybrid" => (&["0-11", "12-19"], ""),
            "arm64-four-core-types" => (&["7", "3-6", "0-2"], ""),
            "x86-snc-cpuless-isolcpus" => (&[], "4-7,60-63"),
            _ => (&[], ""),
        };
        assert_eq!(core_types(&machine), types, "{name}");
        assert_eq!(machine.cpus_where(|cpu| cpu.isolated).to_string(), isolated, "{name}");
    }
}

fn compare(name: &str, machine: &Machine, table: &Path) {
    let table = std::fs::read_to_string(table).unwrap();
    let mut rows =
        table.lines().map(|line| line.trim_start_matches("# ").split(',').collect::<Vec<_>>());
    let header = rows.next().unwrap();
    let online: BTreeMap<_, _> = rows
        .filter(|row| row.last() == Some(&"Y"))
        .map(|row| (CpuId(row[0].parse().unwrap()), row))
        .collect();
    let cell = |cpu: &Cpu, column: &str| {
        online.get(&cpu.id)?[header.iter().position(|name| *name == column)?].parse::<u32>().ok()
    };
    assert_eq!(machine.usable_cpus(), online.keys().copied().collect(), "{name}");
    for cpu in machine.cpus.iter().filter(|cpu| cpu.online) {
        assert_eq!(cpu.numa.map(|node| node.0), cell(cpu, "Node"), "{name}: CPU {}", cpu.id);
    }
    assert_eq!(groups(machine, |cpu| cpu.l3), groups(machine, |cpu| cell(cpu, "L3")), "{name}");
    let cores = groups(machine, |cpu| cpu.socket.zip(cpu.core));
    let sockets = groups(machine, |cpu| cpu.socket);
    if name == "arm64-four-core-types" {
        // lscpu restarts its numbers at each type of core, so these counts are from the masks.
        assert_eq!((cores.len(), sockets.len()), (8, 3));
    } else {
        assert_eq!(cores, groups(machine, |cpu| cell(cpu, "Core")), "{name}");
        assert_eq!(sockets, groups(machine, |cpu| cell(cpu, "Socket")), "{name}");
    }
}
